//! Which card to split or join next, and for which waiter.
//!
//! The ledger changes no card. Its waiters hold back the devices that are in the way of a change,
//! and the engine asks for the next change from outside the path of a lease.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use super::round::Round;
use super::{Ledger, Order, WaitReason};
use crate::alternatives::Alternative;
use crate::partitions::{Change, OnDemand, Slots, Step};
use crate::{DeviceId, Lease, LeaseId, Portion, Request, and_list, size};

/// What a waiter needs done to a card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repartition {
    pub waiter: LeaseId,
    pub card: DeviceId,
    pub steps: Vec<Step>,
    pub claimed: Claimed,
}

/// What earlier waiters held back when it was a waiter's turn.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claimed {
    pub(super) devices: BTreeSet<DeviceId>,
    /// By card. Free slots are no devices, so a round cannot hold them back.
    slots: BTreeMap<DeviceId, Slots>,
}

impl Claimed {
    fn allows(&self, change: &Change) -> bool {
        self.slots.get(&change.device.id).is_none_or(|slots| slots & change.slots == 0)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Repartitioning {
    cards: Vec<OnDemand>,
    /// The changes that can be made once the devices in their way are free, the best first.
    pub ready: Vec<Arc<Change>>,
    /// Those and the ones that have to wait, as if nothing were in their way.
    pub possible: Vec<Arc<Change>>,
    /// The waiters for which a card has been changed. They go first, so that they get the result.
    pub served: BTreeMap<LeaseId, Claimed>,
}

impl Ledger {
    /// Sets the cards that may be changed for requests. Returns whether that is a change.
    pub fn set_on_demand(&mut self, cards: Vec<OnDemand>) -> bool {
        let changed = self.repartitioning.cards != cards;
        if changed {
            self.repartitioning.cards = cards;
            self.reindex();
        }
        changed
    }

    /// Sets the waiters for which a card has been changed. Returns whether that is a change.
    pub fn set_repartitioned_for(&mut self, waiters: BTreeMap<LeaseId, Claimed>) -> bool {
        let changed = self.repartitioning.served != waiters;
        self.revision += u64::from(changed);
        self.repartitioning.served = waiters;
        changed
    }

    pub(super) fn list_changes(&mut self) {
        let (mut ready, mut possible) = (Vec::new(), Vec::new());
        for card in &self.repartitioning.cards {
            let at = self.inventory.position(&card.id);
            let is_usable = at.is_some_and(|at| self.capacity_of(None, at) > 0);
            for change in card.changes(&self.inventory, is_usable) {
                possible.push(Arc::new(Change { in_the_way: Vec::new(), ..change.clone() }));
                if change.is_current && card.pause_of(&change).is_none() {
                    ready.push(Arc::new(change));
                }
            }
        }
        ready.sort_by(|one, other| one.cost.cmp(&other.cost));
        possible.sort_by(|one, other| one.cost.cmp(&other.cost));
        (self.repartitioning.ready, self.repartitioning.possible) = (ready, possible);
    }

    /// The ways to meet a user's request for the node's devices with the help of these changes.
    pub(super) fn alternatives_with(
        &self,
        request: &Request,
        changes: &[Arc<Change>],
    ) -> Vec<Alternative> {
        if !request.could_use(changes) {
            return Vec::new();
        }
        let capacity = |at| self.capacity_for(None, None, at);
        let found = request.search_with_changes(&self.inventory, &capacity, changes);
        found.into_iter().flatten().filter(Alternative::needs_change).collect()
    }

    /// The change for the first waiter that lacks nothing else, and takes nothing that an earlier
    /// waiter needs.
    pub fn next_repartition(&self, now: SystemTime, order: Order<'_>) -> Option<Repartition> {
        if self.paused || self.repartitioning.ready.is_empty() {
            return None;
        }
        let room = self.room(None);
        let candidates = self.candidates(None, None, &room);
        if !candidates.iter().any(|it| it.fits && it.requirements.needs_change()) {
            return None;
        }
        let mut round = Round::new(self, None, candidates, room, now, order);
        let mut claimed = Claimed::default();
        while let Some(candidate) = round.next() {
            let waiter = candidate.lease.id;
            let at_first = self.repartitioning.served.get(&waiter);
            let is_allowed =
                |it: &Change| claimed.allows(it) && at_first.is_none_or(|c| c.allows(it));
            if let Some(change) = round.change_for(&candidate, is_allowed) {
                let (card, steps) = (change.device.id.clone(), change.steps.clone());
                claimed.devices = round.held_back_devices();
                let claimed = at_first.cloned().unwrap_or(claimed);
                return Some(Repartition { waiter, card, steps, claimed });
            }
            if round.hold_back(&candidate) {
                let alternatives = candidate.requirements.alternatives.iter();
                for change in alternatives.flat_map(Alternative::changes) {
                    *claimed.slots.entry(change.device.id.clone()).or_default() |= change.slots;
                }
            }
        }
        None
    }

    /// Turns a request for an amount of memory that no share can meet into one for the smallest
    /// part that has as much.
    pub fn with_part_for_memory(&self, request: &Request) -> Option<Request> {
        let Some(Portion::Memory(bytes)) = request.part else { return None };
        let cards = &self.repartitioning.cards;
        if cards.is_empty() || self.admit(request, None, None).is_ok() {
            return None;
        }
        let mut ways = Vec::new();
        for OnDemand { id, card, .. } in cards {
            let Some(whole) = self.inventory.get(id) else { continue };
            let Some((key, _)) = request.counts().find(|(key, _)| whole.answers_to(key)) else {
                continue;
            };
            let suffices = |memory: Option<u64>| memory.is_some_and(|it| size::suffices(it, bytes));
            let profiles = card.profiles.iter().filter(|it| it.resource != whole.resource);
            ways.extend(
                profiles.filter(|it| !it.special && suffices(it.memory)).map(|it| (key, it)),
            );
        }
        ways.sort_by_key(|(_, profile)| (profile.memory, profile.size, Reverse(profile.most)));
        ways.into_iter().find_map(|(key, profile)| {
            let mut for_part = Request { part: None, ..request.clone() };
            let count = for_part.resources.remove(key)?;
            let total = for_part.resources.entry(profile.resource.clone()).or_default();
            *total = total.saturating_add(count);
            self.admit(&for_part, None, None).is_ok().then_some(for_part)
        })
    }

    /// What to add to the refusal of a request that parts were not enough for, or that names a
    /// resource which the node lacks.
    pub(super) fn on_demand_note(&self, request: &Request) -> Option<String> {
        let parts = || self.repartitioning.possible.iter().filter(|it| !it.joins);
        let is_listed = |key| self.inventory.devices().iter().any(|it| it.answers_to(key));
        if request.could_use(&Vec::from_iter(parts().cloned())) {
            return Some("; repartitioning its cards would not be enough either".into());
        }
        let resources = BTreeSet::from_iter(parts().map(|it| &it.device.resource));
        (!resources.is_empty() && !request.counts().all(|(key, _)| is_listed(key)))
            .then(|| format!("; on demand it can make {}", and_list(resources)))
    }

    /// Whether a lease could be met after a change of a card, now or once that is possible again.
    pub(super) fn could_repartition_for(&self, lease: &Lease) -> bool {
        self.draws_on_changes(lease)
            && !self.alternatives_with(&lease.request, &self.repartitioning.possible).is_empty()
    }

    /// Cluster managers and inner leases get only devices that exist.
    pub(super) fn draws_on_changes(&self, lease: &Lease) -> bool {
        !self.repartitioning.cards.is_empty()
            && lease.within.is_none()
            && self.queues.manager_of(&lease.terms.queue).is_none()
    }

    /// What a waiter should know about the change that it needs. With `waits_for_nothing_else`, it
    /// is told even if an existing device would do.
    pub(super) fn repartition_reason(
        &self,
        lease: &Lease,
        waits_for_nothing_else: bool,
    ) -> Option<WaitReason> {
        if !self.draws_on_changes(lease) {
            return None;
        }
        let requirements = self.requirements(lease);
        if requirements.needs_change() {
            let must = requirements.alternatives.iter().all(Alternative::needs_change);
            return (must || waits_for_nothing_else).then_some(WaitReason::NeedsRepartition(None));
        }
        let possible = self.alternatives_with(&lease.request, &self.repartitioning.possible);
        let (id, pause) = self.repartitioning.cards.iter().find_map(|card| {
            let useful = possible.iter().flat_map(Alternative::changes);
            let mut own = useful.filter(|it| it.device.id == card.id);
            Some((&card.id, own.find_map(|it| card.pause_of(it))?.clone()))
        })?;
        Some(WaitReason::NeedsRepartition(Some((self.inventory.label_of(id), pause))))
    }
}
