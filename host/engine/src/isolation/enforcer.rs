//! The jobs, and what the kernel lets each job and each user open.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use hostler_core::{DeviceId, DeviceNumber, Inventory, Lease, LeaseId, LeaseState, Ledger, Scope};
use hostler_linux::{Access, Isolator, Job, Result, seats};

use crate::store::Store;

pub struct Enforcer {
    pub(crate) isolator: Arc<Isolator>,
    /// The nodes that the kernel has been told need a lease.
    pub(crate) guarded: Arc<BTreeSet<DeviceNumber>>,
    pub(crate) jobs: HashMap<LeaseId, Arc<Job>>,
    /// The leases whose job is being confined.
    pub(crate) entering: HashSet<LeaseId>,
    /// The users who are logged in at the machine's own screens.
    pub(crate) console_users: BTreeSet<u32>,
    /// The devices that drive those screens.
    pub(crate) displays: BTreeSet<DeviceId>,
}

impl Enforcer {
    pub(crate) fn new(
        isolator: Arc<Isolator>,
        guarded: BTreeSet<DeviceNumber>,
        jobs: HashMap<LeaseId, Arc<Job>>,
    ) -> Self {
        Self {
            isolator,
            guarded: Arc::new(guarded),
            jobs,
            entering: HashSet::new(),
            console_users: seats::users(),
            displays: BTreeSet::new(),
        }
    }

    /// The nodes that need a lease, with those that have vanished or are not yet found again.
    pub fn guarded(&self) -> &BTreeSet<DeviceNumber> {
        &self.guarded
    }

    pub fn job(&self, id: LeaseId) -> Option<&Arc<Job>> {
        self.jobs.get(&id)
    }

    pub fn jobs(&self) -> impl Iterator<Item = (LeaseId, &Arc<Job>)> {
        self.jobs.iter().map(|(&id, job)| (id, job))
    }

    /// The process that waits for a lease, if it has one.
    pub(crate) fn waiting_process(&self, lease: &Lease) -> Option<i32> {
        if lease.state() != LeaseState::Waiting {
            return None;
        }
        let requester = || Some(lease.reservation()?.requester?.0);
        self.job(lease.id).map(|job| job.record().process.pid).or_else(requester)
    }

    /// Lets a lease's job, if it has one, open that lease's devices and no other guarded node.
    pub(crate) fn allow(&self, lease: &Lease) -> Result<()> {
        self.job(lease.id).map_or(Ok(()), |job| job.allow(&self.guarded, &lease.allowed()))
    }

    /// Denies the `found` nodes to every job that has not leased them.
    ///
    /// A node stays guarded when it vanishes. It may come back with its driver before it is found
    /// again, and running jobs must not get at it in between.
    pub(crate) fn guard(
        &mut self,
        inventory: &Inventory,
        found: impl Iterator<Item = DeviceNumber>,
        ledger: &Ledger,
        store: &Store,
    ) -> Result<()> {
        let mut guarded = (*self.guarded).clone();
        // A node can become everybody's, as when a monitor is plugged into its card.
        let nodes = inventory.devices().iter().flat_map(|device| &device.nodes);
        for number in nodes.filter(|it| it.scope == Scope::Control).filter_map(|it| it.number) {
            guarded.remove(&number);
        }
        guarded.extend(found);
        self.isolator.guard(&guarded)?;
        if guarded != *self.guarded
            && let Err(error) = store.set_guarded(&guarded)
        {
            tracing::error!("{error}");
        }
        self.guarded = Arc::new(guarded);
        for (id, job) in &self.jobs {
            let allowed = ledger.get(*id).map(Lease::allowed).unwrap_or_default();
            // A running job is not ended for this: it keeps the filter that it has.
            if let Err(error) = job.allow(&self.guarded, &allowed) {
                tracing::error!(lease = id.0, "{error}");
            }
        }
        Ok(())
    }

    /// Makes the fence agree with the ledger, with `changed` as it will be.
    pub(crate) fn update_fence(&self, ledger: &Ledger, changed: Option<&Lease>) -> Result<()> {
        let others = ledger.holding().filter(|it| changed.is_none_or(|new| new.id != it.id));
        let mut access = Access::default();
        for lease in others.chain(changed) {
            add_lease(&mut access, lease);
            let screens = lease.devices().iter().filter(|held| self.displays.contains(&held.id));
            for node in screens.flat_map(|held| &held.nodes).filter_map(|node| node.guarded()) {
                self.console_users.iter().for_each(|&uid| access.admit(uid, node, None));
            }
        }
        self.isolator.open_fence(access)
    }
}

fn add_lease(access: &mut Access, lease: &Lease) {
    let reserves = lease.is_reservation() && lease.state() == LeaseState::Active;
    // Only the daemon can end a job, so a job's devices stay closed past its time limit.
    let until = if reserves { lease.grant.as_ref().and_then(|grant| grant.ends) } else { None };
    // The users of free devices need the shared nodes too.
    let own = lease.nodes().filter(|node| node.scope == Scope::Exclusive);
    let own = own.filter_map(|node| node.number);
    if lease.claim().is_some_and(|claim| !claim.as_user) {
        return own.for_each(|node| access.keep_for_pods(node));
    }
    own.for_each(|node| access.close(node, until));
    for node in lease.allowed() {
        if reserves {
            access.reserve(lease.user.uid, node, until);
        } else if !lease.is_reservation() {
            access.admit(lease.user.uid, node, None);
        }
    }
}
