//! Who holds which device, and who is next.
//!
//! The ledger only answers questions and keeps indexes. [`State`](crate::State) changes its leases.

mod accounts;
mod admission;
mod bookings;
mod calendar;
mod capacity;
mod commitments;
mod estimates;
mod facts;
mod index;
mod later;
mod lines;
mod nominations;
mod positions;
mod precedence;
mod preemption;
mod renumbering;
mod repartitioning;
mod round;
mod site_rules;
mod spare;
mod stopped;
mod table;
#[cfg(test)]
mod tests;
mod turns;
mod victims;
mod wait_reasons;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

pub use bookings::BookingDenied;
pub use calendar::Conflict;
pub use commitments::Limited;
pub use estimates::{Estimate, EstimateContext, NoEstimate};
pub use later::LaterJobs;
pub use lines::AccountId;
use lines::{Lines, Requirements};
pub use positions::QueuePosition;
pub use precedence::Order;
use repartitioning::Repartitioning;
pub use repartitioning::{Claimed, Repartition};
pub use site_rules::Applicant;
pub use spare::Spare;
use table::LeaseTable;
pub use turns::Place;
pub(crate) use turns::{Action, MoveCause};
pub use wait_reasons::{Competitor, Obstacle, WaitReason, WaitReasons};

use crate::{
    Availability, Device, FactsWanted, Inventory, Lease, LeaseId, LeaseState, Maintenance,
    MaintenanceWindow, Manager, Outcome, PastUse, Queues, Uptime, WallClock,
};

/// Where a request draws its devices from: the node, or the lease whose job made it.
type Pool = Option<LeaseId>;

/// A lease that overlaps a device, or a waiter that has been nominated for it.
#[derive(Clone, Debug)]
struct Holder {
    lease: LeaseId,
    pool: Pool,
    manager: Option<Manager>,
    share: u32,
    /// When the lease reaches its time limit. `None` without a limit, or if the lease is over.
    until: Option<SystemTime>,
    tenure: Tenure,
}

/// How firmly a holder has its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Tenure {
    Firm,
    Preemptible,
    /// It is over, and its teardown is under way.
    Ending,
    /// It does not have the device yet.
    Nominated,
}

#[derive(Debug, Default)]
pub struct Ledger {
    inventory: Arc<Inventory>,
    /// By device position. It applies only to the node's pool, since a running job may share out
    /// what it has.
    availability: Vec<Availability>,
    /// While this is set, requests for the node's devices wait.
    paused: bool,
    maintenance: Option<Maintenance>,
    window: Option<MaintenanceWindow>,
    clock: WallClock,
    leases: LeaseTable,
    queues: Queues,
    /// The facts that each ordering policy wants, if it wants any.
    informed_orderings: BTreeMap<String, FactsWanted>,
    /// By device position.
    holders: Vec<Vec<Holder>>,
    lines: BTreeMap<Pool, Lines>,
    /// The leases that have devices from the node.
    granted: BTreeMap<AccountId, BTreeSet<LeaseId>>,
    /// The leases that have devices, inner ones included.
    holding: BTreeSet<LeaseId>,
    not_waiting: BTreeSet<LeaseId>,
    reservations: BTreeSet<LeaseId>,
    external: BTreeSet<LeaseId>,
    /// The reservations that have yet to begin.
    booked: BTreeSet<LeaseId>,
    /// The waiters that have a nomination. They are in no line.
    nominated: BTreeSet<LeaseId>,
    /// The preemptible leases that have devices and are not over.
    preemptible: BTreeSet<LeaseId>,
    past: BTreeMap<AccountId, PastUse>,
    /// For the oldest waiter of an account: when a later request was first granted before it.
    passed_over: BTreeMap<LeaseId, SystemTime>,
    /// Leases that are over, and whose devices a process outside them still uses.
    lingering: BTreeSet<LeaseId>,
    /// Waiters whose process is stopped.
    stopped: BTreeSet<LeaseId>,
    /// Pairs of an outer lease and one within it.
    nested: BTreeSet<(LeaseId, LeaseId)>,
    deadlines: BTreeSet<(Uptime, LeaseId)>,
    by_user: BTreeMap<u32, usize>,
    /// The uid, key and id of each lease that has a key.
    keys: BTreeSet<(u32, String, LeaseId)>,
    repartitioning: Repartitioning,
    revision: u64,
}

impl Ledger {
    /// A number that rises whenever the leases, the devices or the queues change.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn inventory(&self) -> &Arc<Inventory> {
        &self.inventory
    }

    /// Leases keep what they hold, and whatever overlaps it in the new inventory.
    pub fn set_inventory(&mut self, inventory: Arc<Inventory>) {
        let availability = |device: &Device| match &device.withheld {
            Some(why) => Availability::Withheld(why.clone()),
            None => Availability::Ready,
        };
        self.availability = inventory.devices().iter().map(availability).collect();
        self.inventory = inventory;
        self.reindex();
    }

    /// Takes one entry for each device of the inventory. Returns whether anything changed.
    pub fn set_availability(&mut self, availability: Vec<Availability>) -> bool {
        let before = std::mem::replace(&mut self.availability, availability);
        let out = Availability::is_out;
        if !before.iter().map(out).eq(self.availability.iter().map(out)) {
            self.reindex();
        }
        let changed = before != self.availability;
        self.revision += u64::from(changed);
        changed
    }

    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    /// No lease loses what it holds, even beyond a new limit.
    pub fn set_queues(&mut self, queues: Queues) {
        self.queues = queues;
        self.reindex();
    }

    pub fn availability(&self, position: usize) -> &Availability {
        &self.availability[position]
    }

    /// The thousandths of each device that the node can grant now.
    pub fn available(&self) -> Vec<u32> {
        self.room(None)
    }

    pub fn awaits_checks(&self) -> bool {
        let is_pending = |it| matches!(it, &Availability::Checking | &Availability::Cleaning);
        !self.paused && self.availability.iter().any(is_pending)
    }

    pub fn is_occupied(&self, position: usize) -> bool {
        matches!(self.availability[position], Availability::Occupied(_))
    }

    /// Whether something that may never end has the device: a process without a lease, or a reset,
    /// which may be waiting for one.
    pub fn is_detained(&self, position: usize) -> bool {
        matches!(
            self.availability[position],
            Availability::Occupied(_) | Availability::Resetting(_)
        )
    }

    pub fn maintenance(&self) -> Option<&Maintenance> {
        self.maintenance.as_ref()
    }

    pub fn maintenance_window(&self) -> Option<&MaintenanceWindow> {
        self.window.as_ref()
    }

    /// From now on, no user's lease starts that would last into this window.
    pub fn set_maintenance_window(&mut self, window: Option<MaintenanceWindow>) {
        self.window = window;
        self.revision += 1;
    }

    pub fn clock(&self) -> &WallClock {
        &self.clock
    }

    pub fn set_clock(&mut self, clock: WallClock) {
        self.clock = clock;
        self.revision += 1;
    }

    /// Stops granting the node's devices until [`resume`](Self::resume).
    pub fn pause(&mut self, maintenance: Option<Maintenance>) {
        (self.paused, self.maintenance) = (true, maintenance);
        self.revision += 1;
    }

    /// Grants again, unless the node is in maintenance.
    pub fn resume(&mut self) {
        self.paused = self.maintenance.is_some();
        self.revision += 1;
    }

    pub fn get(&self, id: LeaseId) -> Option<&Lease> {
        self.leases.get(id)
    }

    /// Oldest first.
    pub fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.leases.iter().map(Arc::as_ref)
    }

    pub fn lease_count(&self) -> usize {
        self.leases.len()
    }

    /// The leases in every other state than `waiting`, oldest first.
    pub fn not_waiting(&self) -> impl Iterator<Item = &Lease> {
        self.not_waiting.iter().filter_map(|&id| self.get(id))
    }

    /// The leases that have devices, inner ones included.
    pub fn holding(&self) -> impl Iterator<Item = &Lease> {
        self.holding.iter().filter_map(|&id| self.get(id))
    }

    pub fn reservations(&self) -> impl Iterator<Item = &Lease> {
        self.reservations.iter().filter_map(|&id| self.get(id))
    }

    /// The reservations that have yet to begin, oldest first.
    pub fn bookings(&self) -> impl Iterator<Item = &Lease> {
        self.booked.iter().filter_map(|&id| self.get(id))
    }

    pub fn external_leases(&self) -> impl Iterator<Item = &Lease> {
        self.external.iter().filter_map(|&id| self.get(id))
    }

    /// These leases, and then every lease within them that is `wanted`, outermost first.
    pub fn with_inner(
        &self,
        mut ids: Vec<LeaseId>,
        wanted: impl Fn(&Lease) -> bool,
    ) -> Vec<LeaseId> {
        let mut next = 0;
        while let Some(&outer) = ids.get(next) {
            ids.extend(self.inner(outer).filter(|&id| self.get(id).is_some_and(&wanted)));
            next += 1;
        }
        ids
    }

    /// How many leases a user has, in any state.
    pub fn count_for(&self, uid: u32) -> usize {
        self.by_user.get(&uid).copied().unwrap_or(0)
    }

    /// The lease that a user asked for with this key.
    pub fn keyed(&self, uid: u32, key: &str) -> Option<LeaseId> {
        let [first, last] = [0, u64::MAX].map(|id| (uid, key.to_owned(), LeaseId(id)));
        self.keys.range(first..=last).next().map(|&(.., id)| id)
    }

    pub fn has_waiters(&self) -> bool {
        !self.lines.is_empty() || !self.nominated.is_empty()
    }

    /// Whether a waiter could use any of a lease's devices, or is under a limit together with it.
    pub(crate) fn is_awaited(&self, lease: &Lease) -> bool {
        let held = lease.devices().iter().filter_map(|held| self.inventory.position(&held.id));
        let (held, theirs) = (BTreeSet::from_iter(held), self.account(lease));
        let mut accounts = self.lines.get(&lease.within).into_iter().flat_map(Lines::accounts);
        accounts.any(|(account, waiters)| {
            let [own, queues] = self.shared_limits(account, &theirs);
            (lease.within.is_none() && (own || queues))
                || waiters.lines().any(|(requirements, _)| !requirements.usable.is_disjoint(&held))
        })
    }

    /// Whether two accounts share a per-user limit, and whether they share a queue's maximum.
    fn shared_limits(&self, one: &AccountId, other: &AccountId) -> [bool; 2] {
        let queue = self.queues.get(&one.queue);
        [
            one == other && !queue.per_user.is_empty(),
            one.queue == other.queue && !queue.maximum.is_empty(),
        ]
    }

    /// Records whether an outside process still uses the devices of a lease that is over. Returns
    /// whether that is a change.
    pub fn set_lingering(&mut self, id: LeaseId, lingers: bool) -> bool {
        let changed = if lingers { self.lingering.insert(id) } else { self.lingering.remove(&id) };
        self.revision += u64::from(changed);
        changed
    }

    /// The thousandths of a device that the node has leased.
    pub fn booked(&self, position: usize) -> u32 {
        self.present_holders(None, position).map(|it| it.share).sum()
    }

    /// The leases that have a device, or a share of it, from the node.
    pub fn holders(&self, position: usize) -> impl Iterator<Item = LeaseId> {
        self.holders_in(None, position)
    }

    /// The leases that the job of `outer` has asked for.
    pub fn inner(&self, outer: LeaseId) -> impl Iterator<Item = LeaseId> {
        let pairs = self.nested.range((outer, LeaseId(0))..=(outer, LeaseId(u64::MAX)));
        pairs.map(|&(_, inner)| inner)
    }

    /// When and how time alone ends each lease, soonest first.
    pub fn deadlines(&self) -> impl Iterator<Item = (Uptime, LeaseId, Outcome)> {
        self.deadlines
            .iter()
            .filter_map(|&(time, id)| Some((time, id, self.get(id)?.deadline()?.1)))
    }

    pub fn state(&self, id: LeaseId) -> Option<LeaseState> {
        self.get(id).map(Lease::state)
    }
}
