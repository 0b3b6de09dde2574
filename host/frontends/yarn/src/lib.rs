//! YARN's containers: what their NodeManager may offer, and a lease for each launch.
//!
//! The NodeManager asks for the lease, since only it knows what the container was allocated. The
//! container's own process then enters it, from inside YARN's cgroups, and is a job like any other.
//! A container of the Docker runtime is entered by a hook instead.

mod config;
mod docker;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub use config::Config;
use hostler_api::{
    Code, NewYarnLease, Refusal, RequestSpec, TOPO_POLICY, YarnOffer, with_topo_policy,
};
use hostler_cdi::SpecWriter;
use hostler_core::{
    Amount, Input, Lease, LeaseId, LeaseKind, LeaseState, Manager, Outcome, Terms, User, Workload,
};
use hostler_engine::accounts::Account;
use hostler_engine::admission::spec::{self, MAX_NAME};
use hostler_engine::runtime::{lock, off_thread};
use hostler_engine::{Engine, Error, NodeState, clock};
use hostler_linux::{FenceRule, boot};
use tokio::sync::watch;

pub const MANAGER: Manager = Manager { name: "yarn", title: "YARN" };

/// The variable in which a container names the image for its FPGAs.
const FPGA_IMAGE: &str = "REQUESTED_FPGA_IP_ID";
/// A shorter key could be guessed.
const MIN_KEY_LENGTH: usize = 16;

pub struct Yarn {
    engine: Arc<Engine>,
    config: watch::Sender<Option<Config>>,
    pub specs: Arc<SpecWriter<docker::Specs>>,
    /// When each lease was first seen releasing.
    releasing_since: Mutex<HashMap<LeaseId, Instant>>,
}

impl Yarn {
    pub fn new(engine: &Arc<Engine>) -> Result<Arc<Self>, Error> {
        let config = watch::Sender::new(None);
        Ok(Arc::new(Self {
            engine: engine.clone(),
            specs: SpecWriter::new(engine, docker::Specs::new(engine, config.subscribe()))?,
            config,
            releasing_since: Mutex::default(),
        }))
    }

    pub fn start_tasks(self: &Arc<Self>) {
        tokio::spawn(self.clone().refuse_waiters());
        tokio::spawn(self.specs.clone().run());
    }

    /// `None` turns the front end off.
    pub fn configure(&self, config: Option<Config>) {
        self.config.send_replace(config);
    }

    /// The table `[yarn]`, for an account that may speak for the NodeManager.
    pub fn config_for(&self, account: &Account) -> Result<Config, Refusal> {
        let Some(config) = self.config.borrow().clone() else {
            let why = "the daemon does not serve YARN: add a [yarn] table to its configuration";
            return Err(Refusal::new(Code::Conflict, why));
        };
        let User { uid, name } = &account.user;
        if account.admin || config.users.iter().any(|it| it == name || *it == uid.to_string()) {
            return Ok(config);
        }
        let why =
            format!("{name} may not speak for the NodeManager: only yarn.users and admins may");
        Err(Refusal::new(Code::Forbidden, why))
    }

    pub fn offer(&self, config: &Config, types: &[&str]) -> YarnOffer {
        // On a full node such a fence denies every device too, but only until the leases end.
        let is_lenient = |fence: &hostler_linux::Fence| fence.rule() != Some(FenceRule::Enforce);
        let denies_only_leased = self.engine.fence.current().as_ref().is_some_and(is_lenient);
        let mut state = self.engine.state();
        docker::renew_unstarted(&mut state);
        let ledger = state.ledger();
        let mut releasing_since = lock(&self.releasing_since);
        let releasing = ledger.leases().filter(|lease| lease.state() == LeaseState::Releasing);
        let since = |id| releasing_since.get(&id).copied().unwrap_or_else(Instant::now);
        *releasing_since = releasing.map(|lease| (lease.id, since(lease.id))).collect();
        // YARN counts its own containers, and one more can wait for those that are ending. It knows
        // nothing of a lease from before the device was its own, or of one that will not end.
        let accounted_for = |id: LeaseId| {
            let stuck = releasing_since.get(&id).is_some_and(|since| since.elapsed() > config.wait);
            let lease = ledger.get(id);
            !stuck && lease.is_some_and(|it| it.within.is_some() || container_of(it).is_some())
        };
        let usable = |at: usize| {
            ledger.inventory().owner(at) == Some(MANAGER)
                && ledger.maintenance().is_none()
                && !ledger.availability(at).is_out()
                && !ledger.is_detained(at)
                && ledger.holders(at).all(accounted_for)
        };

        let devices = ledger.inventory().devices();
        let mut resources = BTreeMap::from_iter(types.iter().map(|&kind| (kind.to_owned(), 0)));
        let counted = devices.iter().enumerate().filter(|&(at, _)| usable(at));
        for kind in counted.filter_map(|(_, device)| config.type_of(device, types)) {
            *resources.entry(kind.into()).or_default() += 1;
        }
        let live = ledger.leases().filter(|lease| lease.outcome.is_none());
        let denied = if denies_only_leased { &[] } else { devices };
        let nodes = denied.iter().flat_map(|device| &device.nodes);
        YarnOffer {
            resources,
            containers: live.filter_map(|it| Some((container_of(it)?.clone(), it.id))).collect(),
            nodes: nodes.filter(|it| it.guarded().is_some()).map(|it| it.path.clone()).collect(),
        }
    }

    /// Grants or queues a lease for one launch of a container.
    pub async fn request(
        &self,
        config: &Config,
        caller: &User,
        new: NewYarnLease,
    ) -> Result<LeaseId, Refusal> {
        check(&new)?;
        if new.docker {
            docker::check(config, &new.container)?;
        }
        let spec = with_topo_policy(spec_of(config, &new))?;
        let request = spec::resolve(&self.engine, &spec).await?;
        let name = new.user.clone();
        let local = off_thread(move || nix::unistd::User::from_name(&name).ok().flatten()).await;
        let user = User { uid: local.map_or(caller.uid, |it| it.uid.as_raw()), name: new.user };

        let mut state = self.engine.state();
        if let Some(earlier) = live_lease(&state, &new.container) {
            if earlier.key.as_ref() == Some(&new.key) {
                return Ok(earlier.id);
            }
            // This is a relaunch, and the earlier launch never entered its lease.
            let earlier = earlier.id;
            state.release(earlier, Outcome::Released)?;
        }
        let queue = state.ledger().queues().get(MANAGER.name);
        let terms = Terms {
            queue: queue.name.to_string(),
            placement: spec::placement(&state, false, &spec, queue)?,
            workload: Some(Workload {
                application: Some(new.application),
                container: Some(new.container),
                ..Workload::unnamed(MANAGER.name)
            }),
            ..Terms::default()
        };
        let id = state.next_id();
        let lease = Lease {
            kind: LeaseKind::Job { attached: false, container: new.docker },
            key: Some(new.key),
            wait_deadline: Some(boot::uptime().after(config.wait)),
            ..Lease::new(id, user, request, terms, clock::now())
        };
        let wait = is_worth_waiting(&state, &lease);
        state.handle(Input::Submit { lease, wait }).map(|()| id)
    }

    /// Fails a waiting container as soon as maintenance begins, or too few devices are left.
    async fn refuse_waiters(self: Arc<Self>) {
        let mut history = self.engine.state().journal.changes();
        let mut availability = self.engine.state().wakers.availability_changes();
        loop {
            if self.config.borrow().is_some() {
                let mut state = self.engine.state();
                while let Some(lease) = unsatisfiable_waiter(&state) {
                    let why = state.wait_reasons(&lease, &state.position_of(&lease)).to_string();
                    // If the store fails, `yarn.wait` still ends it.
                    if state.handle(Input::End(lease.id, Outcome::Failed, Some(why))).is_err() {
                        break;
                    }
                }
            }
            tokio::select! {
                _ = history.changed() => {}
                _ = availability.changed() => {}
            }
        }
    }
}

pub fn container_of(lease: &Lease) -> Option<&String> {
    let is_yarns = |it: &&Workload| it.front_end == MANAGER.name && lease.within.is_none();
    lease.terms.workload.as_ref().filter(is_yarns)?.container.as_ref()
}

/// Refuses a container's lease, whose user could otherwise use its devices outside YARN's limits.
pub fn require_not_container(lease: &Lease) -> Result<(), Refusal> {
    let Some(container) = container_of(lease) else { return Ok(()) };
    Err(Refusal::new(Code::Forbidden, format!("only {container} may enter lease {}", lease.id)))
}

/// Whether enough devices are free or being given back. YARN shows a container as running while it
/// waits, and its application tries another node only once it has failed.
fn is_worth_waiting(state: &NodeState, lease: &Lease) -> bool {
    let ledger = state.ledger();
    // YARN gives out a container's devices only once it has ended that, or is about to.
    let leaves = |id| {
        ledger.get(id).is_none_or(|it| {
            it.outcome.is_some() || it.within.is_some() || container_of(it).is_some()
        })
    };
    let will_be_free = |at: usize| {
        let mut holders = ledger.holders(at).peekable();
        ledger.inventory().owner(at) == Some(MANAGER)
            && !ledger.availability(at).is_out()
            && (!ledger.is_detained(at) || (ledger.is_occupied(at) && holders.peek().is_some()))
            && holders.all(leaves)
    };
    let has_enough = |(key, &count): (&String, &u32)| {
        let devices = ledger.inventory().devices().iter().enumerate();
        devices.filter(|&(at, it)| it.answers_to(key) && will_be_free(at)).count() >= count as usize
    };
    ledger.maintenance().is_none() && lease.request.resources.iter().all(has_enough)
}

fn unsatisfiable_waiter(state: &NodeState) -> Option<Lease> {
    let mut waiters = state.ledger().leases().filter(|it| it.state() == LeaseState::Waiting);
    waiters.find(|it| container_of(it).is_some() && !is_worth_waiting(state, it)).cloned()
}

fn live_lease<'a>(state: &'a NodeState, container: &String) -> Option<&'a Lease> {
    state.ledger().leases().find(|it| it.outcome.is_none() && container_of(it) == Some(container))
}

fn check(new: &NewYarnLease) -> Result<(), Refusal> {
    let NewYarnLease { container, application, user, key, .. } = new;
    if ![container, application, user].iter().all(|it| spec::is_line(it)) {
        let why = format!("a container, application or user is one line of 1 to {MAX_NAME} bytes");
        return Err(Refusal::new(Code::Invalid, why));
    }
    if !(MIN_KEY_LENGTH..=MAX_NAME).contains(&key.len()) {
        let why = format!("a key has {MIN_KEY_LENGTH} to {MAX_NAME} bytes");
        return Err(Refusal::new(Code::Invalid, why));
    }
    Ok(())
}

fn spec_of(config: &Config, new: &NewYarnLease) -> RequestSpec {
    let mut counts = BTreeMap::<_, u32>::new();
    for (kind, &count) in new.resources.iter().filter(|(_, count)| **count > 0) {
        let sum = counts.entry(config.target(kind).to_owned()).or_default();
        *sum = sum.saturating_add(count);
    }
    // An application gives all of its containers the same variables, also those without devices.
    let forwarded = [
        (TOPO_POLICY, TOPO_POLICY, !counts.is_empty()),
        (FPGA_IMAGE, "image", counts.contains_key(config.target(Config::FPGA))),
    ];
    let options = forwarded.into_iter().filter_map(|(variable, option, applies)| {
        let value = new.variables.get(variable).map(|value| value.trim());
        Some((option.into(), value.filter(|value| applies && !value.is_empty())?.into()))
    });
    let options = options.collect();
    if counts.is_empty() {
        counts.insert("gpu".into(), 0);
    }
    let resources = counts.into_iter().map(|(key, count)| (key, Amount::of(count))).collect();
    RequestSpec { resources, options, ..RequestSpec::default() }
}
