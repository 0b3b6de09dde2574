//! Adds and removes leases, and keeps the ledger's indexes in step.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use super::commitments::Commitments;
use super::{AccountId, Holder, Ledger, Lines, Requirements, Tenure};
use crate::{Availability, Lease, LeaseId, LeaseState};

impl Ledger {
    /// Adds a lease, or replaces the one with its id.
    pub fn put(&mut self, lease: Lease) {
        let id = lease.id;
        self.revision += 1;
        let before = self.leases.remove(id).inspect(|before| self.unindex(before));
        if let Some(grant) = &lease.grant
            && before.is_none_or(|before| before.grant.is_none())
        {
            self.passed_over.remove(&id);
            for passed in self.passed_over_by(&lease) {
                self.passed_over.insert(passed, grant.time);
            }
        }
        self.index(&lease);
        self.leases.insert(Arc::new(lease));
        // What its inner leases could get depends on this lease's state.
        if self.inner(id).next().is_some() {
            self.lines.remove(&Some(id));
            for inner in Vec::from_iter(self.inner(id).filter_map(|id| self.get(id).cloned())) {
                self.enqueue(&inner);
            }
        }
    }

    /// The waiters that a new grant passes over for the first time. Only the first waiter of each
    /// account counts, and only if the grant takes something that it needs.
    fn passed_over_by(&self, lease: &Lease) -> Vec<LeaseId> {
        // A lease that begins as one that is over has taken nothing that was free.
        if !takes_from_node(lease) || lease.outcome.is_some() {
            return Vec::new();
        }
        let accounts = self.lines.get(&None).into_iter().flat_map(Lines::accounts);
        let oldest = accounts.filter_map(|(account, waiters)| {
            let expected = |at| self.expected(None, at);
            let (rank, requirements) =
                waiters.window(|_| true).find(|(_, it)| it.fits(&expected))?;
            let id = rank.id;
            let is_first_time = id < lease.id && !self.passed_over.contains_key(&id);
            is_first_time.then_some((id, account, requirements))
        });
        let (grantee, commitments) = (self.account(lease), OnceCell::new());
        let taken = || lease.devices().iter().filter_map(|held| self.inventory.position(&held.id));
        let loses = |id: LeaseId, account: &AccountId, requirements: &Requirements| {
            let Some(waiter) = self.get(id) else { return false };
            let commitments = commitments.get_or_init(|| Commitments::new(self, None));
            let [own, queues] = self.shared_limits(account, &grantee);
            // A waiter that a limit blocks loses nothing to a lease that is not under that limit.
            match commitments
                .limit_on(waiter, account, requirements)
                .map(|limited| limited.per_user)
            {
                Some(true) => own,
                Some(false) => own || queues,
                None => own || queues || taken().any(|at| requirements.usable.contains(&at)),
            }
        };
        oldest.filter(|(id, account, it)| loses(*id, account, it)).map(|(id, ..)| id).collect()
    }

    /// When each waiter was first passed over, if it has been.
    pub fn passed_over(&self) -> &BTreeMap<LeaseId, SystemTime> {
        &self.passed_over
    }

    /// Restores what [`passed_over`](Self::passed_over) returned before a restart.
    pub fn set_passed_over(&mut self, mut passed: BTreeMap<LeaseId, SystemTime>) {
        passed.retain(|&id, _| self.state(id) == Some(LeaseState::Waiting));
        self.passed_over = passed;
    }

    /// Frees a lease's devices. Its processes, and every lease within it, must be gone.
    pub fn remove(&mut self, id: LeaseId) -> Option<Lease> {
        self.revision += 1;
        self.passed_over.remove(&id);
        self.lingering.remove(&id);
        self.stopped.remove(&id);
        self.leases.remove(id).inspect(|lease| self.unindex(lease)).map(Arc::unwrap_or_clone)
    }

    /// A copy for reports, which shares its leases and its lines with this ledger until they change.
    /// It lacks the keys and the deadlines, which grow with the queue and which no report reads.
    pub fn snapshot(&self) -> Self {
        Self {
            inventory: self.inventory.clone(),
            availability: self.availability.clone(),
            paused: self.paused,
            maintenance: self.maintenance.clone(),
            window: self.window.clone(),
            clock: self.clock.clone(),
            leases: self.leases.clone(),
            queues: self.queues.clone(),
            informed_orderings: self.informed_orderings.clone(),
            holders: self.holders.clone(),
            lines: self.lines.clone(),
            granted: self.granted.clone(),
            holding: self.holding.clone(),
            not_waiting: self.not_waiting.clone(),
            reservations: self.reservations.clone(),
            external: self.external.clone(),
            booked: self.booked.clone(),
            nominated: self.nominated.clone(),
            preemptible: self.preemptible.clone(),
            past: self.past.clone(),
            passed_over: self.passed_over.clone(),
            lingering: self.lingering.clone(),
            stopped: self.stopped.clone(),
            nested: self.nested.clone(),
            deadlines: BTreeSet::new(),
            by_user: self.by_user.clone(),
            keys: BTreeSet::new(),
            repartitioning: self.repartitioning.clone(),
            revision: self.revision,
        }
    }

    /// A copy on which to try out the scheduler, once leases have been put into it.
    pub(super) fn without_leases(&self) -> Self {
        // A check or a clean-up is taken to be over at once.
        let availability = self.availability.iter().map(|it| match it {
            Availability::Checking | Availability::Cleaning => Availability::Ready,
            other => other.clone(),
        });
        // Maintenance that was scheduled with an end is on the calendar.
        let is_timed = self.window.as_ref().is_some_and(|it| {
            it.end.is_some() && self.maintenance.as_ref().is_some_and(|on| on.since == it.start)
        });
        let maintenance = if is_timed { None } else { self.maintenance.clone() };
        Self {
            inventory: self.inventory.clone(),
            availability: availability.collect(),
            paused: maintenance.is_some(),
            maintenance,
            window: self.window.clone(),
            clock: self.clock.clone(),
            queues: self.queues.clone(),
            informed_orderings: self.informed_orderings.clone(),
            holders: vec![Vec::new(); self.holders.len()],
            past: self.past.clone(),
            passed_over: self.passed_over.clone(),
            lingering: self.lingering.clone(),
            ..Self::default()
        }
    }

    pub(super) fn reindex(&mut self) {
        self.revision += 1;
        self.holders = vec![Vec::new(); self.inventory.devices().len()];
        self.list_changes();
        self.lines.clear();
        self.granted.clear();
        self.preemptible.clear();
        self.by_user.clear();
        // Oldest first, so that a lease is back before those within it.
        for lease in std::mem::take(&mut self.leases).iter() {
            self.index(lease);
            self.leases.insert(lease.clone());
        }
    }

    fn index(&mut self, lease: &Lease) {
        let (until, tenure) = match lease.outcome {
            Some(_) => (None, Tenure::Ending),
            None if self.queues.is_preemptible(lease) => (lease.until(), Tenure::Preemptible),
            None => (lease.until(), Tenure::Firm),
        };
        let manager = self.queues.manager_of(&lease.terms.queue);
        let holder =
            Holder { lease: lease.id, pool: lease.within, manager, share: 0, until, tenure };
        for (at, share) in lease.devices().iter().flat_map(|held| held.parts(&self.inventory)) {
            match self.holders[at].last_mut().filter(|last| last.lease == lease.id) {
                Some(last) => last.share = last.share.max(share),
                None => self.holders[at].push(Holder { share, ..holder.clone() }),
            }
        }
        if let (Some(nomination), LeaseState::Waiting) = (&lease.nomination, lease.state()) {
            let until = lease.terms.time.and_then(|time| nomination.time.checked_add(time));
            for (at, share) in Vec::from_iter(self.locate(&nomination.devices)) {
                let tenure = Tenure::Nominated;
                self.holders[at].push(Holder { share, until, tenure, ..holder.clone() });
            }
            self.nominated.insert(lease.id);
        }
        self.booked.extend((lease.state() == LeaseState::Booked).then_some(lease.id));
        if takes_from_node(lease) {
            self.preemptible.extend((tenure == Tenure::Preemptible).then_some(lease.id));
            self.granted.entry(self.account(lease)).or_default().insert(lease.id);
        }
        self.holding.extend((!lease.devices().is_empty()).then_some(lease.id));
        self.not_waiting.extend((lease.state() != LeaseState::Waiting).then_some(lease.id));
        self.reservations.extend(lease.is_reservation().then_some(lease.id));
        self.external.extend(lease.is_external().then_some(lease.id));
        self.enqueue(lease);
        self.nested.extend(lease.within.map(|outer| (outer, lease.id)));
        self.deadlines.extend(lease.deadline().map(|(time, _)| (time, lease.id)));
        *self.by_user.entry(lease.user.uid).or_default() += 1;
        self.keys.extend(lease.key.clone().map(|key| (lease.user.uid, key, lease.id)));
    }

    fn enqueue(&mut self, lease: &Lease) {
        let is_aside = lease.nomination.is_some() || self.stopped.contains(&lease.id);
        if lease.state() != LeaseState::Waiting || is_aside {
            return;
        }
        let requirements = self.requirements(lease);
        if !requirements.alternatives.is_empty() {
            let account = self.account(lease);
            self.lines.entry(lease.within).or_default().join(account, lease, requirements);
        }
    }

    fn unindex(&mut self, lease: &Lease) {
        let (id, account) = (lease.id, self.account(lease));
        if lease.grant.is_some() || lease.nomination.is_some() {
            self.holders.iter_mut().for_each(|holders| holders.retain(|held| held.lease != id));
            if self.granted.get_mut(&account).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                self.granted.remove(&account);
            }
        } else if let Some(lines) = self.lines.get_mut(&lease.within) {
            lines.leave(&account, lease);
            if lines.is_empty() {
                self.lines.remove(&lease.within);
            }
        }
        let Self { holding, reservations, external, booked, nominated, preemptible, .. } = self;
        for index in [holding, reservations, external, booked, nominated, preemptible] {
            index.remove(&id);
        }
        self.not_waiting.remove(&id);
        self.by_user.entry(lease.user.uid).and_modify(|count| *count -= 1);
        lease.key.clone().map(|key| self.keys.remove(&(lease.user.uid, key, id)));
        lease.within.map(|outer| self.nested.remove(&(outer, id)));
        lease.deadline().map(|(time, _)| self.deadlines.remove(&(time, id)));
    }
}

fn takes_from_node(lease: &Lease) -> bool {
    lease.within.is_none() && !lease.devices().is_empty()
}
