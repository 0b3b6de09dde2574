//! A lease, from its request to its end.

mod booking;
mod reservation;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use booking::{Booking, Nomination, Shares};
pub use reservation::Reservation;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::inventory::nodes_clash;
use crate::request::subjects;
use crate::words::words;
use crate::{
    Amount, CardShare, Choice, Device, DeviceId, DeviceNode, DeviceNumber, Exit, Holdings,
    Inventory, Portion, Request, Scope, Steps, WHOLE, WarningSignal, Workload,
};

/// Rises with each request and is never used again, so it also serves as a place in the queue.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct LeaseId(pub u64);

impl fmt::Display for LeaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Time since boot. Unlike the wall clock it never jumps, and it is valid across daemon restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uptime(pub Duration);

impl Uptime {
    pub fn after(self, delay: Duration) -> Self {
        Self(self.0.saturating_add(delay))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For deadlines.
    pub uptime: Uptime,
    /// For the dates of leases. It never steps.
    pub time: SystemTime,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub name: String,
}

words! {
    LeaseState {
        Waiting = "waiting",
        /// It is a reservation for a later period.
        Booked = "booked",
        /// It has its devices, which their plugin is getting ready.
        Preparing = "preparing",
        Active = "active",
        /// It is over, but keeps its devices until its last process is gone.
        Releasing = "releasing",
    }
}

words! {
    /// How far the kernel keeps a job to its own devices.
    Isolation {
        /// Even a process that leaves the job's cgroup is denied.
        Fenced = "fenced",
        /// For processes that stay in the job's cgroup.
        Confined = "confined",
        /// Not at all.
        Advisory = "advisory",
    }
}

words! {
    /// Why a lease ended.
    Outcome {
        /// Its job's process ended, or its waiter went away.
        Exited = "exited",
        /// Somebody released it, or the lease around it ended.
        Released = "released",
        /// Its submitted job was held, or had no runner, and went back to waiting without a lease.
        Withdrawn = "withdrawn",
        /// No process entered it, or asked after it, in time.
        Expired = "expired",
        /// It waited as long as it was asked to.
        TimedOut = "timed-out",
        /// Its process was moved out of its cgroup before it became the command.
        Moved = "moved",
        /// One of its devices became unhealthy.
        Evicted = "evicted",
        /// It ran for as long as its time limit.
        OutOfTime = "out-of-time",
        /// It had agreed to give way, and its devices were needed.
        Preempted = "preempted",
        /// It was booked, and its user did not use it or its devices never became free.
        Lapsed = "lapsed",
        /// It was reclaimed, because it did not use its devices.
        Idle = "idle",
        /// It used more of a shared device's memory than it had booked.
        Overran = "overran",
        /// Its devices could not be prepared, or the kernel would not take its grant.
        Failed = "failed",
        Reboot = "reboot",
    }
}

/// How a lease ended. As text, it follows "it".
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Ending {
    pub outcome: Outcome,
    /// What went wrong, or who ended it.
    pub detail: Option<String>,
    /// The code with which its job's first process exited. Null, like `signal`, if that is unknown.
    pub exit_code: Option<u8>,
    /// The signal that killed that process.
    pub signal: Option<u8>,
    /// True if the process that asked for it went away before it started.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub abandoned: bool,
}

/// A device as it was when granted. The inventory may change under a lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub id: DeviceId,
    pub resource: String,
    pub class: String,
    /// In thousandths.
    pub share: u32,
    /// The bytes that a share stands for, if the device's size is known. `None` for a whole one.
    pub memory: Option<u64>,
    pub parent: Option<DeviceId>,
    pub card_share: Option<CardShare>,
    /// Without control nodes.
    pub nodes: Vec<DeviceNode>,
    pub steps: Steps,
}

impl Allocation {
    fn of(inventory: &Inventory, at: usize, part: Option<Portion>) -> Self {
        let device = &inventory.devices()[at];
        let nodes = device.nodes.iter().filter(|node| node.scope != Scope::Control);
        Self {
            id: device.id.clone(),
            resource: device.resource.clone(),
            class: device.class.clone(),
            share: part.and_then(|part| inventory.share_for(at, part)).unwrap_or(WHOLE),
            memory: part.and_then(|part| part.memory_on(device)),
            parent: device.parent.clone(),
            card_share: inventory.card_share(at),
            nodes: nodes.cloned().collect(),
            steps: device.steps,
        }
    }

    /// The position of each device that this takes a part of, with that part. It may repeat them.
    pub(crate) fn parts<'a>(
        &'a self,
        inventory: &'a Inventory,
    ) -> impl Iterator<Item = (usize, u32)> {
        let named =
            [&self.id].into_iter().chain(&self.parent).filter_map(|id| inventory.position(id));
        let own_parts = inventory.overlaps().parts_of(&self.id).iter().copied();
        let near = named.chain(own_parts).chain(inventory.overlaps().near(&self.nodes));
        near.filter_map(|at| Some((at, self.part_of(&inventory.devices()[at])?)))
    }

    /// The thousandths that this takes of `device`, if they are the same hardware. After a rename
    /// or a repartition a share could be anywhere on the hardware, so it takes all of it.
    pub(crate) fn part_of(&self, device: &Device) -> Option<u32> {
        let overlaps = || {
            device.parent.as_ref() == Some(&self.id)
                || self.parent.as_ref() == Some(&device.id)
                || nodes_clash(&self.nodes, &device.nodes)
        };
        if self.id == device.id { Some(self.share) } else { overlaps().then_some(WHOLE) }
    }
}

impl Holdings {
    pub fn add_allocations(&mut self, devices: &[Allocation]) {
        for held in devices {
            self.add(&held.resource, &held.class, Amount(held.share.into()));
            if let Some(card) = &held.card_share {
                self.add_split(&card.resource, &card.class, card.for_part(held.share));
            }
        }
    }
}

/// Who uses a lease's devices, which decides how the lease is enforced and ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeaseKind {
    /// One process tree, which Hostler confines and ends.
    Job {
        /// Whether its first process has entered the lease.
        attached: bool,
        /// Whether that is a container's first process.
        container: bool,
    },
    /// All processes of one user. The fence opens the devices to that user.
    Reservation(Reservation),
    /// Processes that a cluster manager starts and ends, on devices that it has chosen.
    External(Claim),
}

/// A cluster manager's side of an external lease.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// The manager's own ids for what it holds, which tell the replicas of a device apart.
    pub units: BTreeSet<String>,
    /// Whether the workload's cgroup has a device filter that its processes cannot lift.
    pub confined: bool,
    /// Whether its processes run as the lease's user, by which the fence then knows them.
    pub as_user: bool,
}

/// The conditions of a lease, beside which devices it wants.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub queue: String,
    /// How long it may last from its grant.
    pub time: Option<Duration>,
    /// The policy that chooses its devices, if not its queue's.
    pub placement: Option<String>,
    /// Set if another system starts its processes.
    pub workload: Option<Workload>,
    /// The name of its job, which everybody may see.
    pub name: Option<String>,
    /// Its job's command line. It may hold secrets, so only its user and admins may see it.
    pub command: Vec<String>,
    /// The submitted job that it is an attempt of.
    pub job: Option<LeaseId>,
    /// Orders it among its user's waiters in the same queue. The highest goes first.
    pub priority: i32,
    /// Whether an admin has put it before all other waiters.
    pub front: bool,
    /// Its place in the queue, if it has traded places with another of its user's waiters.
    pub place: Option<LeaseId>,
    /// Whether it may be ended for another lease. Its queue can make it so when it is granted.
    pub preemptible: bool,
    /// How many earlier attempts of its job were preempted.
    pub preemptions: u32,
    pub signal: Option<WarningSignal>,
    /// Its user's groups when it was asked for. All are looked up only if a policy may want them.
    pub groups: Arc<[String]>,
    /// What the admission plugins have changed, and why, in sentences for its user.
    pub admission: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub devices: Vec<Allocation>,
    /// Why these devices.
    pub reason: String,
    pub time: SystemTime,
    /// True until the plugins have prepared the devices.
    pub preparing: bool,
    /// When its time limit ends it or, once it is preempted, when its grace time is over.
    pub ends: Option<Uptime>,
    /// It was backfilled: its time limit ends before an earlier request could start.
    pub backfilled: bool,
    /// The earlier waiters that it passed because it is preemptible. Each of them may preempt it.
    pub lent_by: Vec<LeaseId>,
    /// Whether its job has had the signal that comes before its time limit.
    pub warned: bool,
}

impl Grant {
    /// A grant that is usable at once, and has no time limit.
    pub fn of(devices: Vec<Allocation>, reason: String, time: SystemTime) -> Self {
        Self {
            devices,
            reason,
            time,
            preparing: false,
            ends: None,
            backfilled: false,
            lent_by: Vec::new(),
            warned: false,
        }
    }

    pub fn new(inventory: &Inventory, request: &Request, choice: Choice, time: SystemTime) -> Self {
        Self::on(inventory, request, choice.devices(), choice.reason.clone(), time)
    }

    /// A request's part of the devices at these positions.
    pub(crate) fn on(
        inventory: &Inventory,
        request: &Request,
        positions: &[usize],
        reason: String,
        time: SystemTime,
    ) -> Self {
        let all = inventory.devices();
        let is_subject = subjects(positions.iter().map(|&at| &all[at]));
        let held = |&at: &usize| {
            let part = if is_subject(&all[at]) { request.part } else { None };
            Allocation::of(inventory, at, part)
        };
        Self::of(positions.iter().map(held).collect(), reason, time)
    }

    pub(crate) fn shares(&self) -> Shares {
        self.devices.iter().map(|held| (held.id.clone(), held.share)).collect()
    }

    /// What a cluster manager has chosen: the thousandths of each device, by position.
    pub fn of_shares(
        inventory: &Inventory,
        shares: &BTreeMap<usize, u32>,
        reason: String,
        time: SystemTime,
    ) -> Self {
        let held = |(&at, &share): (&usize, &u32)| Allocation {
            share,
            ..Allocation::of(inventory, at, None)
        };
        Self::of(shares.iter().map(held).collect(), reason, time)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: LeaseId,
    pub kind: LeaseKind,
    pub user: User,
    pub request: Request,
    pub terms: Terms,
    /// The lease whose job asked for this one. It can have only that lease's devices.
    pub within: Option<LeaseId>,
    /// The client's own name for the request, so that one sent twice makes one lease.
    pub key: Option<String>,
    pub created: SystemTime,
    /// When it stops waiting.
    pub wait_deadline: Option<Uptime>,
    /// When the lease ends if it still has no process.
    pub expires: Option<Uptime>,
    /// Set while it waits for the jobs that it has preempted.
    pub nomination: Option<Nomination>,
    pub grant: Option<Grant>,
    /// Set once it is over.
    pub outcome: Option<Outcome>,
    /// What went wrong, if it failed or was evicted.
    pub detail: Option<String>,
    /// How its job's first process ended, if that is known.
    pub exit: Option<Exit>,
}

impl Lease {
    /// A job's lease that no process has entered yet, and that waits without a deadline.
    pub fn new(
        id: LeaseId,
        user: User,
        request: Request,
        terms: Terms,
        created: SystemTime,
    ) -> Self {
        Self {
            id,
            kind: LeaseKind::Job { attached: false, container: false },
            user,
            request,
            terms,
            within: None,
            key: None,
            created,
            wait_deadline: None,
            expires: None,
            nomination: None,
            grant: None,
            outcome: None,
            detail: None,
            exit: None,
        }
    }

    /// When the lease reaches its time limit, by the clock that dated its grant. That clock must
    /// never jump.
    pub fn until(&self) -> Option<SystemTime> {
        self.grant.as_ref()?.time.checked_add(self.terms.time?)
    }

    pub fn state(&self) -> LeaseState {
        match (&self.outcome, &self.grant) {
            (Some(_), _) => LeaseState::Releasing,
            (None, Some(grant)) if grant.preparing => LeaseState::Preparing,
            (None, Some(_)) => LeaseState::Active,
            (None, None) if self.booking().is_some() => LeaseState::Booked,
            (None, None) => LeaseState::Waiting,
        }
    }

    /// Orders requests by age. Every attempt of a submitted job is as old as the job.
    pub fn seniority(&self) -> LeaseId {
        self.terms.job.unwrap_or(self.id)
    }

    /// Makes this the next attempt of a job whose `last` lease was preempted.
    pub fn follow(&mut self, last: &Self) {
        (self.terms.job, self.terms.place) = (Some(last.seniority()), last.terms.place);
        self.terms.preemptions = last.terms.preemptions + 1;
    }

    /// When its job is to get the signal that comes before its time limit, unless it has had that.
    pub fn warning_due(&self) -> Option<Uptime> {
        let grant = self.grant.as_ref().filter(|grant| !grant.warned)?;
        let (grace, time) = (self.terms.signal?.grace, self.terms.time?);
        // The queue's limit may have been lowered while it waited.
        let ahead = if grace < time { grace } else { time / 2 };
        Some(Uptime(grant.ends?.0.saturating_sub(ahead)))
    }

    pub fn devices(&self) -> &[Allocation] {
        self.grant.as_ref().map_or(&[], |grant| &grant.devices)
    }

    /// The thousandths that it holds of a class or a resource.
    pub(crate) fn amount_of(&self, key: &str) -> u64 {
        let amount = |held: &Allocation| match &held.card_share {
            _ if held.class == key || held.resource == key => held.share.into(),
            Some(card) if card.class == key || card.resource == key => card.for_part(held.share).0,
            _ => 0,
        };
        self.devices().iter().map(amount).sum()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &DeviceNode> {
        self.devices().iter().flat_map(|held| &held.nodes)
    }

    /// The guarded nodes of its devices.
    pub fn numbers(&self) -> BTreeSet<DeviceNumber> {
        self.nodes().filter_map(DeviceNode::guarded).collect()
    }

    /// The guarded nodes that its job may open: none while they are being prepared.
    pub fn allowed(&self) -> BTreeSet<DeviceNumber> {
        if self.was_usable() { self.numbers() } else { BTreeSet::new() }
    }

    /// Whether it has devices that are ready for use, or had when it ended.
    pub fn was_usable(&self) -> bool {
        self.grant.as_ref().is_some_and(|grant| !grant.preparing)
    }

    pub fn has_job(&self) -> bool {
        matches!(self.kind, LeaseKind::Job { attached: true, .. })
    }

    pub fn is_container(&self) -> bool {
        matches!(self.kind, LeaseKind::Job { container: true, .. })
    }

    pub fn is_external(&self) -> bool {
        self.claim().is_some()
    }

    pub fn claim(&self) -> Option<&Claim> {
        if let LeaseKind::External(claim) = &self.kind { Some(claim) } else { None }
    }

    /// Who has it, in a sentence. A pod has no user.
    pub fn holder(&self) -> String {
        match &self.terms.workload {
            Some(workload) if self.claim().is_some_and(|it| !it.as_user) => workload.to_string(),
            _ => self.user.name.clone(),
        }
    }

    /// Like `lease 5 (alice)`.
    pub fn label(&self) -> String {
        format!("lease {} ({})", self.id, self.holder())
    }

    pub fn ending(&self) -> Ending {
        let outcome = self.outcome.unwrap_or(Outcome::Exited);
        Ending {
            outcome,
            detail: self.detail.clone(),
            exit_code: self.exit.and_then(Exit::code),
            signal: self.exit.and_then(Exit::signal),
            abandoned: outcome == Outcome::Exited && !self.was_usable(),
        }
    }

    /// When time alone ends it, and how.
    pub(crate) fn deadline(&self) -> Option<(Uptime, Outcome)> {
        let needs_process = match &self.kind {
            // A submitted job gets its process only after the grant.
            LeaseKind::Job { .. } if self.terms.job.is_some() && self.grant.is_none() => false,
            LeaseKind::Job { attached, .. } => !attached,
            // A reservation needs a process only while it waits.
            LeaseKind::Reservation(it) => it.requester.is_none() && self.grant.is_none(),
            LeaseKind::External(_) => false,
        };
        let expiry = (if needs_process { self.expires } else { None }, Outcome::Expired);
        let limit = (self.grant.as_ref().and_then(|grant| grant.ends), Outcome::OutOfTime);
        let deadlines: &[_] = match self.state() {
            LeaseState::Waiting => &[(self.wait_deadline, Outcome::TimedOut), expiry],
            LeaseState::Preparing => &[limit],
            LeaseState::Active => &[expiry, limit],
            LeaseState::Booked | LeaseState::Releasing => &[],
        };
        let deadlines = deadlines.iter().filter_map(|&(time, outcome)| Some((time?, outcome)));
        deadlines.min_by_key(|&(time, _)| time)
    }
}
