//! Turns what a caller asks for into a lease, and the caller into that lease's job.

mod booking;
mod dry_run;
pub mod handover;
mod options;
mod recount;
mod site_rules;
pub mod spec;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

pub use booking::{NewBooking, book};
pub use dry_run::place;
use hostler_core::{
    Applicant, ApplicationKind, Code, Input, Lease, LeaseId, LeaseKind, Refusal, Rejection,
    Request, RequestSpec, Reservation, User, shortened_command,
};
use hostler_linux::{Caller, Process, boot};
pub use recount::recount_for;
pub use site_rules::{extend, introduce};
use tokio::time::{sleep, timeout};

use crate::accounts::Account;
use crate::error::{failed, failed_on};
use crate::runtime::off_thread;
use crate::throttle::long_poll;
use crate::{Engine, NodeState, steps};

const ATTACHED: LeaseKind = LeaseKind::Job { attached: true, container: false };
/// How long a request waits for the first health check of new devices.
const FIRST_CHECK_TIMEOUT: Duration = Duration::from_millis(500);
/// The same, for a request that cannot be met without those devices.
const NEEDED_CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// A request for a lease.
pub struct Submission {
    pub spec: RequestSpec,
    /// The lease's time limit.
    pub time: Option<Duration>,
    /// How long the request may queue. `Duration::MAX` means no limit.
    pub wait: Option<Duration>,
    /// Whether the calling process becomes the job. A waiting reservation ends with that process.
    pub enter: bool,
    pub reserve: bool,
    /// If the user has a live lease with this key, that is the answer.
    pub key: Option<String>,
    pub name: Option<String>,
    pub command: Vec<String>,
}

/// Grants or queues a new lease. `socket` is the caller's connection.
pub async fn submit(
    engine: &Arc<Engine>,
    account: Account,
    socket: Arc<OwnedFd>,
    new: Submission,
) -> Result<LeaseId, Refusal> {
    let Submission { spec, time, wait, enter, reserve, key, name, command } = new;
    spec::check_names(name.as_deref(), key.as_deref())?;
    if reserve {
        spec::check_reservation(&spec)?;
    }
    let account = introduce(engine, account).await?;
    let user = &account.user;
    let request = spec::resolve(engine, &spec).await?;
    let caller = if enter || reserve { Some(identify(engine, socket).await?) } else { None };
    let draft = |state: &NodeState| {
        let within = caller.as_ref().and_then(|caller| enclosing(state, caller, user));
        let mut lease = spec::draft(state, &account, &spec, &request, time, within)?;
        lease.terms.name.clone_from(&name);
        if reserve {
            lease.terms.time.get_or_insert(Reservation::USUAL_TIME);
        }
        let kind = if reserve { ApplicationKind::Reservation } else { ApplicationKind::Job };
        state.judge(&mut lease, Applicant::new(kind, account.admin)).map(|()| lease)
    };
    let command = shortened_command(command);
    // Most requests can be granted at once. Only the others need the checks and waits below.
    if caller.is_none() && wait.is_none() && !engine.state().ledger().awaits_checks() {
        recount_for(engine, &request).await;
        let mut state = engine.state();
        let is_repeated =
            key.as_ref().is_some_and(|it| state.ledger().keyed(user.uid, it).is_some());
        if !is_repeated && require_room(&state, &account).is_ok() {
            let mut lease = Lease { key: key.clone(), ..draft(&state)? };
            lease.terms.command.clone_from(&command);
            let id = lease.id;
            match state.handle(Input::Submit { lease, wait: false }) {
                Err(Refusal { code: Code::Busy, .. }) => {}
                handled => return handled.map(|()| id),
            }
        }
    }
    match wait.filter(|&limit| limit >= handover::SHORT_WAIT) {
        None => {
            let lease = draft(&engine.state()).ok();
            handover::wait(engine, lease, handover::LONGEST).await;
            await_checks(engine, &request).await;
        }
        // A short wait here avoids reporting a queue that would soon be gone. A plugin that checks
        // every device may first have to be compiled.
        Some(limit) if depends_on_checks(engine, &request) => {
            long_poll(engine.check_now(limit.min(NEEDED_CHECK_TIMEOUT / 2))).await;
        }
        Some(_) => {}
    }
    handover::wait_for_room(engine, &account).await;
    recount_for(engine, &request).await;

    let (uid, own_key) = (user.uid, key.clone());
    let lease_with_key = move |state: &NodeState| state.ledger().keyed(uid, own_key.as_ref()?);
    let wait_deadline =
        wait.filter(|&limit| limit < Duration::MAX).map(|it| boot::uptime().after(it));
    let wait = wait.is_some();
    let (lease, caller) = {
        let mut state = engine.state();
        if let Some(id) = lease_with_key(&state) {
            return Ok(id);
        }
        require_room(&state, &account)?;
        let mut lease = Lease { key, wait_deadline, ..draft(&state)? };
        lease.terms.command = command;
        match caller {
            Some(caller) if reserve => {
                require_outside(&state, &caller, user, "reserve devices")?;
                let requester = enter.then(|| caller.process().id()).map(|id| (id.pid, id.started));
                lease.kind =
                    LeaseKind::Reservation(Reservation { requester, ..Reservation::default() });
                let id = lease.id;
                return state.handle(Input::Submit { lease, wait }).map(|()| id);
            }
            // Checking now saves making a cgroup for a refusal. The final check follows the move.
            Some(caller) => (state.check(&lease, wait).map(|_| lease)?, caller),
            None => {
                let id = lease.id;
                return state.handle(Input::Submit { lease, wait }).map(|()| id);
            }
        }
    };
    let (id, find_duplicate) = (lease.id, lease_with_key.clone());
    // The user may have sent other requests during the move, even with this key.
    let input = move |state: &NodeState| {
        if let Some(other) = find_duplicate(state) {
            return Err(Refusal::new(Code::Conflict, format!("lease {other} has this key")));
        }
        require_room(state, &account)?;
        Ok(Input::Submit { lease: Lease { kind: ATTACHED, ..lease }, wait })
    };
    let joined = confine(engine, id, caller, input).await;
    joined.map(|()| id).or_else(|refusal| lease_with_key(&engine.state()).ok_or(refusal))
}

/// Makes the caller the job of a lease that has no process yet, or of a new one on a reservation.
/// A lease without a name gets this name and command line.
pub async fn enter(
    engine: &Arc<Engine>,
    account: &Account,
    socket: Arc<OwnedFd>,
    id: LeaseId,
    (name, command): (Option<String>, Vec<String>),
) -> Result<LeaseId, Refusal> {
    name.as_deref().map(spec::check_job_name).transpose()?;
    let caller = identify(engine, socket).await?;
    let command = shortened_command(command);
    let inner = {
        let mut state = engine.state();
        let reserved = state.lease(id)?.is_reservation();
        let is_caller = |&id: &LeaseId| {
            state.isolation.job(id).is_some_and(|job| job.record().process == caller.process().id())
        };
        let candidates = if reserved { Vec::from_iter(state.ledger().inner(id)) } else { vec![id] };
        if let Some(entered) = candidates.into_iter().find(is_caller) {
            return Ok(entered);
        }
        require_vacant(&state, id)?;
        require_outside(&state, &caller, &account.user, &format!("enter lease {id}"))?;
        if reserved {
            require_room(&state, account)?;
            Some(state.lease_on(id, state.next_id())?.id)
        } else {
            if name.is_some() && state.lease(id)?.terms.name.is_none() {
                let mut lease = state.lease(id)?.clone();
                (lease.terms.name, lease.terms.command) = (name.clone(), command.clone());
                state.handle(Input::Update(lease, None))?;
            }
            None
        }
    };
    let input = move |state: &NodeState| match inner {
        // The lease is built again, since the reservation may have ended during the move.
        Some(inner) => {
            let mut lease = Lease { kind: ATTACHED, ..state.lease_on(id, inner)? };
            (lease.terms.name, lease.terms.command) = (name, command);
            Ok(Input::Submit { lease, wait: false })
        }
        None => Ok(Input::Attach(id)),
    };
    let id = inner.unwrap_or(id);
    confine(engine, id, caller, input).await.map(|()| id)
}

/// Refuses a lease that has ended, or that a process has entered or is entering.
pub fn require_vacant(state: &NodeState, id: LeaseId) -> Result<(), Refusal> {
    state.leases.vacant(id)?;
    if state.isolation.entering.contains(&id) {
        return Err(Rejection::Entered(id).into());
    }
    Ok(())
}

/// Moves the caller into a cgroup for lease `id`, and then gives the state machine the `input` with
/// which that job joins the lease. If that is refused, the caller is moved back.
pub async fn confine(
    engine: &Arc<Engine>,
    id: LeaseId,
    caller: Caller,
    input: impl FnOnce(&NodeState) -> Result<Input, Refusal> + Send + 'static,
) -> Result<(), Refusal> {
    // This precedes the first await, so that no other request takes the id or enters the lease. The
    // job is stored before its cgroup is made, so that a crash leaks no cgroup.
    let guarded = {
        let mut state = engine.state();
        state.journal.store().plan_job(id, &engine.isolator.plan(&caller, id)).map_err(failed)?;
        state.leases.reserve_id(id);
        state.isolation.entering.insert(id);
        state.isolation.guarded.clone()
    };
    let engine = engine.clone();
    // The move has its own task, so that it finishes even if the caller hangs up.
    let task = tokio::spawn(async move {
        let (isolator, pid) = (engine.isolator.clone(), caller.process().id().pid);
        let confined = off_thread(move || isolator.confine(caller, id, &guarded)).await;
        let refusal = match confined.map(Arc::new) {
            Ok(job) => {
                let input = input(&engine.state());
                let joined =
                    input.and_then(|it| engine.state().handle_joining(it, Some(job.clone())));
                let Err(refusal) = joined else { return Ok(()) };
                steps::unconfine(id, &job).await;
                refusal
            }
            Err(error) => failed_on(Some(pid), error),
        };
        let mut state = engine.state();
        state.isolation.entering.remove(&id);
        // If this fails, the next start finds nothing behind the row and drops it.
        let _ = state.journal.store().drop_job(id).map_err(failed);
        Err(refusal)
    });
    task.await.map_err(failed)?
}

/// Waits for the first check of new devices, so that a request is not refused for lack of it. A
/// request that the other devices could meet waits only briefly.
pub async fn await_checks(engine: &Engine, request: &Request) {
    if engine.state().ledger().awaits_checks() {
        let _ = long_poll(timeout(NEEDED_CHECK_TIMEOUT, first_checks(engine, request))).await;
    }
}

async fn first_checks(engine: &Engine, request: &Request) {
    engine.check_now(FIRST_CHECK_TIMEOUT).await;
    while depends_on_checks(engine, request) {
        sleep(FIRST_CHECK_TIMEOUT / 10).await;
    }
}

fn depends_on_checks(engine: &Engine, request: &Request) -> bool {
    let state = engine.state();
    state.ledger().awaits_checks() && state.ledger().eligible_among(request, None).is_none()
}

pub fn require_room(state: &NodeState, account: &Account) -> Result<(), Refusal> {
    let Account { user, admin, .. } = account;
    let limit = state.settings.leases.per_user;
    if !admin && state.ledger().count_for(user.uid) >= limit {
        let why = format!("{} has {limit} leases, which is the limit (leases.per-user)", user.name);
        return Err(Refusal::new(Code::TooMany, why));
    }
    Ok(())
}

pub fn authorize(account: &Account, lease: &Lease) -> Result<(), Refusal> {
    if account.admin || account.user.uid == lease.user.uid {
        return Ok(());
    }
    let (id, owner) = (lease.id, &lease.user.name);
    Err(Refusal::new(
        Code::Forbidden,
        format!("lease {id} belongs to {owner}; only they or an admin may act on it"),
    ))
}

/// Refuses a caller that runs in a lease.
pub fn require_outside(
    state: &NodeState,
    caller: &Caller,
    user: &User,
    action: &str,
) -> Result<(), Refusal> {
    let Some(outer) = enclosing(state, caller, user) else { return Ok(()) };
    let why = format!(
        "cannot {action} from within lease {outer}: a job can use only the devices of its own lease"
    );
    Err(Refusal::new(Code::Conflict, why))
}

pub async fn identify(engine: &Engine, socket: Arc<OwnedFd>) -> Result<Caller, Refusal> {
    let (isolator, pid) = (engine.isolator.clone(), Process::peer_pid(socket.as_fd()));
    off_thread(move || isolator.caller(socket.as_fd())).await.map_err(|error| failed_on(pid, error))
}

/// The innermost lease that the caller runs in.
pub fn enclosing(state: &NodeState, caller: &Caller, user: &User) -> Option<LeaseId> {
    let genuine = |&&(id, cgroup): &&(LeaseId, Option<u64>)| {
        // A mark in the environment proves nothing, so it counts only for the lease's own user.
        let own = || state.ledger().get(id).is_some_and(|lease| lease.user.uid == user.uid);
        state.isolation.job(id).is_some_and(|job| job.cgroup_id() == cgroup)
            && (cgroup.is_some() || own())
    };
    caller.enclosing.iter().find(genuine).map(|&(id, _)| id)
}
