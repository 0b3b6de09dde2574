//! Makes a container, which its runtime is about to start, the job of a lease.
//!
//! From then on it is watched like any job, so nothing depends on hearing that it has stopped.

use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use hostler_api::{Code, NewContainer, Refusal, RequestSpec, short_id};
use hostler_core::{
    Applicant, ApplicationKind, DeviceId, Input, Lease, LeaseId, LeaseKind, LeaseState, Rejection,
    Request, Workload,
};
use hostler_engine::accounts::Account;
use hostler_engine::admission::spec::{self, MAX_NAME};
use hostler_engine::admission::{self, authorize, enclosing, handover, require_room};
use hostler_engine::error::failed_on;
use hostler_engine::runtime::off_thread;
use hostler_engine::{Engine, NodeState};
use hostler_linux::{Caller, Job, ProcessId};
use tokio::sync::watch;

use crate::config::{Config, NAME};

/// How long a container waits for leases that are over to give up its devices.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);
const LEASE_DEVICE_FLAG: &str = r#"--device "$HOSTLER_CDI_DEVICE""#;

/// The configuration may change while the container is being confined.
type CurrentConfig = watch::Receiver<Option<Config>>;

pub async fn lease(
    engine: &Arc<Engine>,
    config: CurrentConfig,
    account: Account,
    socket: Arc<OwnedFd>,
    new: NewContainer,
) -> Result<LeaseId, Refusal> {
    check(&new)?;
    require_offered(&engine.state(), &config, [])?;
    let account = admission::introduce(engine, account).await?;
    let spec = RequestSpec { devices: new.devices.clone(), ..RequestSpec::default() };
    let request = match new.lease {
        Some(_) => Request::default(),
        None => spec::resolve(engine, &spec).await?,
    };
    let caller = identify(engine, &account, socket, &new).await?;
    let process = caller.process().id();
    if let Some(lease) = lease_of(&engine.state(), process) {
        return repeat_request(lease, &new, &request);
    }
    require_enclosing_lease(&engine.state(), &account, &caller, new.lease)?;
    if new.lease.is_none() {
        // If the devices are still held after these waits, the refusal names the holder.
        let draft = spec::draft(&engine.state(), &account, &spec, &request, None, None).ok();
        handover::wait(engine, draft, HANDOVER_TIMEOUT).await;
        admission::await_checks(engine, &request).await;
        admission::recount_for(engine, &request).await;
    }
    let workload = Workload {
        application: new.name,
        container: Some(short_id(&new.id).into()),
        ..Workload::unnamed(NAME)
    };
    let id = engine.state().next_id();
    let submission = move |state: &NodeState| {
        require_room(state, &account)?;
        if let Some(other) = lease_of(state, process) {
            return Err(Refusal::new(Code::Conflict, format!("it already has lease {}", other.id)));
        }
        let mut lease = match new.lease {
            Some(outer) => inner_lease(state, &account, outer, id)?,
            None => {
                require_offered(state, &config, &request.devices)?;
                own_lease(state, &account, &spec, &request, id)?
            }
        };
        lease.terms.workload = Some(workload.clone());
        lease.kind = LeaseKind::Job { attached: true, container: true };
        Ok(Input::Submit { lease, wait: false })
    };
    // This early check avoids making a cgroup for a refusal. It runs again after confinement.
    submission(&engine.state())?;
    admission::confine(engine, id, caller, submission).await.map(|()| id)
}

fn check(new: &NewContainer) -> Result<(), Refusal> {
    let why = match (new.lease, new.devices.is_empty()) {
        _ if !new.name.iter().chain([&new.id]).all(|it| spec::is_line(it)) => {
            format!("a container's id or name is one line of 1 to {MAX_NAME} bytes")
        }
        (None, true) => "a container names devices or a lease".into(),
        (Some(id), false) => {
            format!("a container gets the devices of lease {id} or devices of its own, not both")
        }
        _ => return Ok(()),
    };
    Err(Refusal::new(Code::Invalid, why))
}

async fn identify(
    engine: &Engine,
    account: &Account,
    socket: Arc<OwnedFd>,
    new: &NewContainer,
) -> Result<Caller, Refusal> {
    let (isolator, uid, id, pid) =
        (engine.isolator.clone(), account.user.uid, new.id.clone(), new.pid);
    let caller = off_thread(move || isolator.container(socket.as_fd(), uid, &id, pid)).await;
    caller.map_err(|error| match error.cause.kind() {
        ErrorKind::PermissionDenied => Refusal::new(Code::Forbidden, error),
        ErrorKind::NotFound => Refusal::new(Code::NotFound, error),
        _ => failed_on(Some(pid), error),
    })
}

/// Finds the lease of the container that has this first process.
fn lease_of(state: &NodeState, process: ProcessId) -> Option<&Lease> {
    let own = state.isolation.jobs().filter(|(_, job)| job.record().process == process);
    own.filter_map(|(id, _)| state.ledger().get(id)).find(|lease| lease.is_container())
}

fn repeat_request(
    lease: &Lease,
    new: &NewContainer,
    request: &Request,
) -> Result<LeaseId, Refusal> {
    let has = |id: &DeviceId| lease.request.devices.contains(id);
    match lease.outcome {
        Some(_) => Err(Rejection::Ended(lease.id, lease.ending()).into()),
        None if lease.within == new.lease && request.devices.iter().all(has) => Ok(lease.id),
        None => {
            let why = format!("the container already has lease {}, of other devices", lease.id);
            Err(Refusal::new(Code::Conflict, why))
        }
    }
}

/// A container that stays in a job's cgroup can open nothing but that job's devices. And only such a
/// container may use a lease that a front end made, since any other would escape that job's limits.
fn require_enclosing_lease(
    state: &NodeState,
    account: &Account,
    caller: &Caller,
    named: Option<LeaseId>,
) -> Result<(), Refusal> {
    let around = enclosing(state, caller, &account.user);
    let outside = named.filter(|&id| Some(id) != around).and_then(|id| state.ledger().get(id));
    if let Some((id, workload)) = outside.and_then(|it| Some((it.id, it.terms.workload.as_ref()?)))
    {
        let why = format!("lease {id} is for {workload}, and the container does not run within it");
        return Err(Refusal::new(Code::Forbidden, why));
    }
    let Some(id) = around.filter(|&id| Some(id) != named) else { return Ok(()) };
    let why = format!(
        "the container runs within lease {id}, and can have only its devices: use {LEASE_DEVICE_FLAG}"
    );
    Err(Refusal::new(Code::Conflict, why))
}

/// Fails if the front end is off, or does not offer one of these devices.
fn require_offered<'a>(
    state: &NodeState,
    config: &CurrentConfig,
    devices: impl IntoIterator<Item = &'a DeviceId>,
) -> Result<(), Refusal> {
    let Some(selection) = config.borrow().as_ref().map(Config::selection) else {
        let why = "containers get no devices on this node: its configuration has no [containers]";
        return Err(Refusal::new(Code::Impossible, why));
    };
    let inventory = state.ledger().inventory();
    let offered = selection.positions(inventory);
    for at in devices.into_iter().filter_map(|id| inventory.position(id)) {
        let why = match inventory.owner(at) {
            Some(owner) => format!("it is kept for {}", owner.title),
            None if !offered.contains(&at) => {
                "the configuration's [containers] leaves it out".into()
            }
            None => continue,
        };
        let label = inventory.devices()[at].label();
        let why = format!("a container cannot have {label}: {why}");
        return Err(Refusal::new(Code::Impossible, why));
    }
    Ok(())
}

/// Makes a lease of named devices, if they are available now.
fn own_lease(
    state: &NodeState,
    account: &Account,
    spec: &RequestSpec,
    request: &Request,
    id: LeaseId,
) -> Result<Lease, Refusal> {
    let mut lease = Lease { id, ..spec::draft(state, account, spec, request, None, None)? };
    state.judge(&mut lease, Applicant::new(ApplicationKind::Container, account.admin))?;
    let Err(mut refusal) = state.check(&lease, false) else { return Ok(lease) };
    // A container engine that runs as root does not say whose container it starts.
    let may_be_own = |holder: &&Lease| {
        (account.user.uid == 0 || holder.user.uid == account.user.uid)
            && holder.terms.workload.is_none()
            && holder.state() == LeaseState::Active
    };
    if let Some(holder) = holders(state, request).find(may_be_own) {
        refusal.error += &format!("; if lease {} is yours, use {LEASE_DEVICE_FLAG}", holder.id);
    }
    Err(refusal)
}

/// Makes a lease of all the devices of a job or a reservation, whether or not they are offered.
fn inner_lease(
    state: &NodeState,
    account: &Account,
    outer: LeaseId,
    id: LeaseId,
) -> Result<Lease, Refusal> {
    let around = state.lease(outer)?;
    authorize(account, around)?;
    // Nothing would end the container when such a lease expires.
    if !around.is_reservation() && !around.has_job() {
        let why = format!("lease {outer} is neither a job's nor a reservation");
        return Err(Refusal::new(Code::Conflict, why));
    }
    state.lease_on(outer, id)
}

fn holders<'a>(state: &'a NodeState, request: &'a Request) -> impl Iterator<Item = &'a Lease> {
    let ledger = state.ledger();
    let positions = request.devices.iter().filter_map(|id| ledger.inventory().position(id));
    positions.flat_map(|at| ledger.holders(at)).filter_map(|id| ledger.get(id))
}

/// Warns of a container that is only partly confined.
pub fn warning(lease: &Lease, job: &Job) -> Option<String> {
    (lease.is_container() && !job.borrows_cgroup()).then(|| {
        "this container has no cgroup of its own, so what `exec` starts in it is outside the lease"
            .into()
    })
}
