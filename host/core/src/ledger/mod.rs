//! Who holds which device, and who is next.
//!
//! The ledger only proposes: the caller turns an [`Offer`] into a changed [`Lease`], records
//! that, and then [puts](Ledger::put) it here. So a change that could not be recorded never
//! happened.

mod queue;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{Device, Impossible, Inventory, Lease, LeaseId, LeaseState, Outcome, Request, Uptime};
pub use queue::Place;

/// Where a request draws its devices from: the node, or the lease whose job made it.
type Pool = Option<LeaseId>;

/// Whether a device may go to a new lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fitness {
    Fit,
    /// Only if the others are too few.
    Doubtful,
    /// Not yet: its first health check is under way.
    Unchecked,
    /// Not while a process without a lease computes on it. With who that is, to follow "it is".
    Occupied(String),
    /// With why not, to follow "it is".
    Out(String),
}

#[derive(Debug, Default)]
pub struct Ledger {
    inventory: Arc<Inventory>,
    /// For each device. It binds the node's pool alone: a running job may share out what it has.
    fitness: Vec<Fitness>,
    /// While this is set, requests for the node's devices wait.
    paused: bool,
    leases: BTreeMap<LeaseId, Lease>,
    /// For each device, the leases that overlap it, each with its pool.
    holders: Vec<Vec<(LeaseId, Pool)>>,
    /// Equal requests wait in one line, so that finding the next does not depend on how many wait.
    lines: BTreeMap<Pool, BTreeMap<Request, BTreeSet<LeaseId>>>,
    /// Pairs of an outer lease and one within it.
    nested: BTreeSet<(LeaseId, LeaseId)>,
    deadlines: BTreeSet<(Uptime, LeaseId)>,
    by_user: BTreeMap<u32, usize>,
}

impl Ledger {
    pub fn inventory(&self) -> &Arc<Inventory> {
        &self.inventory
    }

    /// Leases keep what they hold, and whatever overlaps it in the new inventory.
    pub fn set_inventory(&mut self, inventory: Arc<Inventory>) {
        self.holders = vec![Vec::new(); inventory.devices().len()];
        let fitness = |device: &Device| match &device.withheld {
            Some(why) => Fitness::Out(format!("withheld ({why})")),
            None => Fitness::Fit,
        };
        self.fitness = inventory.devices().iter().map(fitness).collect();
        self.inventory = inventory;
        for lease in self.leases.values() {
            mark(&mut self.holders, &self.inventory, lease);
        }
    }

    /// One for each device of the inventory. True if that is a change.
    pub fn set_fitness(&mut self, fitness: Vec<Fitness>) -> bool {
        std::mem::replace(&mut self.fitness, fitness) != self.fitness
    }

    /// Why the device at a position cannot be leased, to follow "it is".
    pub fn out(&self, position: usize) -> Option<&str> {
        match &self.fitness[position] {
            Fitness::Out(why) => Some(why),
            _ => None,
        }
    }

    /// Who uses the device at a position without a lease, to follow "it is".
    pub fn occupied(&self, position: usize) -> Option<&str> {
        match &self.fitness[position] {
            Fitness::Occupied(by) => Some(by),
            _ => None,
        }
    }

    pub fn awaits_checks(&self) -> bool {
        !self.paused && self.fitness.contains(&Fitness::Unchecked)
    }

    pub fn pause(&mut self, paused: bool) {
        self.paused = paused;
    }

    pub fn get(&self, id: LeaseId) -> Option<&Lease> {
        self.leases.get(&id)
    }

    /// Oldest first.
    pub fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.leases.values()
    }

    /// How many leases a user has, in any state.
    pub fn count_for(&self, uid: u32) -> usize {
        self.by_user.get(&uid).copied().unwrap_or(0)
    }

    /// The lease that has a device from the node.
    pub fn holder(&self, position: usize) -> Option<LeaseId> {
        self.holders_in(None, position).next()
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

    /// Refuses a request that could not be met even with every device free.
    pub fn admit(&self, request: &Request, within: Pool) -> Result<(), Impossible> {
        if let Some(outer) = within.filter(|&id| self.state(id) != Some(LeaseState::Active)) {
            let cause = format!("it comes from within lease {outer}, which is not active");
            return Err(Impossible { request: request.clone(), cause });
        }
        if request.offer(&self.inventory, |at| self.usable(within, at)).is_some() {
            return Ok(());
        }
        let devices = self.inventory.devices().iter().enumerate();
        let pool = devices.filter(|(_, device)| self.in_pool(within, device));
        let pool = Vec::from_iter(
            pool.map(|(at, device)| (device, self.out(at).filter(|_| !self.usable(within, at)))),
        );
        let owner = match within {
            Some(outer) => format!("lease {outer}, which this runs in,"),
            None => "this node".to_owned(),
        };
        Err(Impossible::explain(request, &self.inventory, &pool, &owner))
    }

    /// Adds a lease, or replaces the one with its id.
    pub fn put(&mut self, lease: Lease) {
        self.remove(lease.id);
        mark(&mut self.holders, &self.inventory, &lease);
        if lease.state() == LeaseState::Waiting {
            let lines = self.lines.entry(lease.within).or_default();
            lines.entry(lease.request.clone()).or_default().insert(lease.id);
        }
        self.nested.extend(lease.within.map(|outer| (outer, lease.id)));
        self.deadlines.extend(lease.deadline().map(|(time, _)| (time, lease.id)));
        *self.by_user.entry(lease.user.uid).or_default() += 1;
        self.leases.insert(lease.id, lease);
    }

    /// Frees a lease's devices. Its processes, and every lease within it, must be gone.
    pub fn remove(&mut self, id: LeaseId) -> Option<Lease> {
        let lease = self.leases.remove(&id)?;
        if lease.grant.is_some() {
            self.holders.iter_mut().for_each(|holders| holders.retain(|&(held, _)| held != id));
        }
        if lease.state() == LeaseState::Waiting {
            self.leave_line(&lease);
        }
        self.by_user.entry(lease.user.uid).and_modify(|count| *count -= 1);
        if let Some(outer) = lease.within {
            self.nested.remove(&(outer, id));
        }
        if let Some((time, _)) = lease.deadline() {
            self.deadlines.remove(&(time, id));
        }
        Some(lease)
    }

    fn leave_line(&mut self, lease: &Lease) {
        let Some(lines) = self.lines.get_mut(&lease.within) else { return };
        if lines
            .get_mut(&lease.request)
            .is_some_and(|line| line.remove(&lease.id) && line.is_empty())
        {
            lines.remove(&lease.request);
        }
        if lines.is_empty() {
            self.lines.remove(&lease.within);
        }
    }

    /// The lease that time will end first: when, and how.
    pub fn next_deadline(&self) -> Option<(Uptime, LeaseId, Outcome)> {
        let &(time, id) = self.deadlines.first()?;
        Some((time, id, self.get(id)?.deadline()?.1))
    }

    fn state(&self, id: LeaseId) -> Option<LeaseState> {
        self.get(id).map(Lease::state)
    }

    fn in_pool(&self, pool: Pool, device: &Device) -> bool {
        let Some(outer) = pool else { return true };
        let outer = self.get(outer).filter(|outer| outer.state() == LeaseState::Active);
        outer.is_some_and(|outer| outer.devices().iter().any(|held| held.id == device.id))
    }

    /// Whether a device could go to a request in this pool, now or once it is free.
    fn usable(&self, pool: Pool, position: usize) -> bool {
        let device = &self.inventory.devices()[position];
        device.withheld.is_none()
            && self.in_pool(pool, device)
            && (pool.is_some() || self.out(position).is_none())
    }

    fn holders_in(&self, pool: Pool, position: usize) -> impl Iterator<Item = LeaseId> {
        self.holders[position].iter().filter(move |(_, from)| *from == pool).map(|&(id, _)| id)
    }
}

fn mark(holders: &mut [Vec<(LeaseId, Pool)>], inventory: &Inventory, lease: &Lease) {
    if lease.devices().is_empty() {
        return;
    }
    for (device, holders) in inventory.devices().iter().zip(holders) {
        if lease.devices().iter().any(|held| held.overlaps(device)) {
            holders.push((lease.id, lease.within));
        }
    }
}
