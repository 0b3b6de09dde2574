//! What a waiter may preempt, given what the waiters before it hold back.

use std::iter::once;
use std::time::SystemTime;

use super::Round;
use crate::ledger::Place;
use crate::ledger::precedence::Candidate;
use crate::ledger::preemption::Preemption;
use crate::{Grant, Lease, Nomination, Uptime, WHOLE};

impl<'a> Round<'a> {
    /// The jobs that a waiter may preempt in its turn, and until when it then needs its devices.
    pub(super) fn preemption<'r>(
        &'r self,
        candidate: &'r Candidate<'a>,
        ripe: impl Fn(&Lease) -> bool,
    ) -> Option<(Preemption<'a, 'r>, SystemTime)> {
        let ledger = self.ledger;
        let unclaimed =
            |at: usize| if self.held_back[at].is_none_or(|it| it.overdue) { WHOLE } else { 0 };
        if self.pool.is_some()
            || ledger.paused
            || ledger.queues.manager_of(&candidate.account.queue).is_some()
            || !candidate.requirements.fits(&unclaimed)
        {
            return None;
        }
        let is_kept = |at: usize| self.held_back[at].is_some();
        let is_open = |job: &Lease| {
            let mut devices =
                job.devices().iter().filter_map(|it| ledger.inventory.position(&it.id));
            // What an earlier waiter has lent, or lets a job backfill, must come back to it. And a
            // user's priority gives them no earlier turn.
            let is_on_loan = |grant: &Grant| {
                grant.backfilled || grant.lent_by.iter().any(|it| self.lenders.contains(it))
            };
            let is_spoken_for = || {
                ledger.account(job) == candidate.account
                    || job.grant.as_ref().is_some_and(is_on_loan)
            };
            ripe(job) && (self.lenders.is_empty() || !devices.any(is_kept) || !is_spoken_for())
        };
        let mut preemption =
            Preemption::new(ledger, &self.commitments, candidate, self.now, is_open, is_kept);
        let leaving = preemption.victims().chain(ledger.ending_on(0..self.room.len()));
        let lead = leaving.map(|it| ledger.lead_time(it)).max().unwrap_or_default();
        let until = self.needs_until(candidate.lease) + lead;
        preemption.limit_to(|at| unclaimed(at).min(self.unbooked(at, until)));
        Some((preemption, until))
    }

    /// The jobs that a waiter which cannot start should preempt now.
    pub fn nomination(
        &self,
        candidate: &Candidate<'a>,
        uptime: Uptime,
        place: Place<'_>,
    ) -> Option<Nomination> {
        if !self.ledger.has_victims(self.pool) {
            return None;
        }
        let (ledger, waiter) = (self.ledger, candidate.lease);
        // The waiter must not give up while a job saves its state.
        let outwaits = |job: &Lease| {
            waiter.wait_deadline.is_none_or(|it| uptime.after(ledger.lead_time(job)) < it)
        };
        let ripe = |job: &Lease| {
            job.run_time(self.now) >= ledger.queues.preemption.min_run_time_against(job, waiter)
                && outwaits(job)
        };
        let (mut preemption, until) = self.preemption(candidate, ripe)?;
        preemption.limit_to(|at| WHOLE * u32::from(ledger.ending_on(once(at)).all(outwaits)));
        preemption.nominate(|it| self.booked_limit(candidate, it, until).is_none(), self.now, place)
    }

    /// How many jobs a waiter will preempt once they have had their minimum run time. It is 0 if
    /// the waiter needs only the devices of leases that are over, and `None` if that is not enough.
    pub fn victims_needed(&self, candidate: &Candidate<'a>) -> Option<usize> {
        let (preemption, until) = self.preemption(candidate, |_| true)?;
        preemption.victims_needed(|it| self.booked_limit(candidate, it, until).is_none())
    }
}
