//! What keeps a waiter from starting in its turn. This serves only to explain the wait.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use super::Round;
use crate::alternatives::Alternative;
use crate::ledger::precedence::Candidate;
use crate::{Conflict, LeaseId, Limited};

impl Round<'_> {
    /// What a waiter would run into, if that keeps it from devices that are free, or from all.
    pub fn conflict(&self, candidate: &Candidate<'_>) -> Option<Conflict> {
        let Candidate { lease, requirements, .. } = candidate;
        let (calendar, until) = (self.calendar.as_ref()?, self.needs_until(lease));
        let free = |at: usize| self.room[at].min(self.unbooked(at, until));
        let is_cause = (candidate.fits && !requirements.fits(&free))
            || !requirements.fits(&|at| self.unbooked(at, until));
        let mut devices = requirements.alternatives.iter().flat_map(Alternative::candidates);
        let is_usable =
            |at| requirements.usable.contains(&at) && (!candidate.fits || self.room[at] > 0);
        if !is_cause {
            return None;
        }
        devices.find_map(|(at, takes, _)| {
            is_usable(at).then(|| calendar.conflicts(at, takes, until).next())?
        })
    }

    pub fn limit_on(&self, candidate: &Candidate<'_>) -> Option<Limited> {
        let Candidate { lease, account, requirements, .. } = candidate;
        let booked = || {
            let until = self.needs_until(lease);
            let limits =
                requirements.alternatives.iter().map(|it| self.booked_limit(candidate, it, until));
            limits.min_by_key(Option::is_some)?
        };
        self.commitments.limit_on(lease, account, requirements).or_else(booked)
    }

    /// If a waiter fits on the free devices: an earlier waiter that holds one of them back.
    pub fn held_back_for(&self, candidate: &Candidate<'_>) -> Option<LeaseId> {
        if !candidate.fits {
            return None;
        }
        let mut free = candidate.requirements.usable.iter().filter(|&&at| self.room[at] > 0);
        free.find_map(|&at| Some(self.held_back[at]?.by))
    }

    /// The longest time limit with which a waiter could backfill.
    pub fn gap_for(&self, candidate: &Candidate<'_>) -> Option<Duration> {
        let fits = |&ends: &SystemTime| self.backfill(candidate, ends, ends).is_some();
        let mut times = Cow::from(&self.times);
        if let Some(calendar) = &self.calendar {
            times.to_mut().extend(calendar.starts().filter(|&start| start > self.now));
            times.to_mut().sort_unstable();
        }
        let last = times[times.partition_point(fits).checked_sub(1)?];
        let gap = last.duration_since(self.now).ok()?.checked_sub(self.ledger.queues.grace)?;
        (!gap.is_zero()).then_some(gap)
    }
}
