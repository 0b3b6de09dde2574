//! What a waiter that cannot start keeps from the waiters after it.

use std::collections::BTreeSet;
use std::time::SystemTime;

use super::{HeldBack, Round};
use crate::WHOLE;
use crate::alternatives::Alternative;
use crate::ledger::Holder;
use crate::ledger::commitments::{Limited, View};
use crate::ledger::precedence::Candidate;

/// What blocks a waiter first. The waiter holds back nothing that it needs only after that, because
/// it would lie idle.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Barrier {
    Devices,
    QueueLimit,
    UserLimit,
}

impl<'a> Round<'a> {
    /// Holds back what a waiter needs. Returns whether that includes devices.
    pub fn hold_back(&mut self, candidate: &Candidate<'a>) -> bool {
        let Candidate { lease, account, requirements, .. } = candidate;
        // A device that it cannot have before a booking has ended would lie idle until then.
        let until = self.needs_until(lease);
        let unbooked =
            |at| self.calendar.as_ref().map_or(WHOLE, |it| it.room_once_empty(at, until));
        let expected = |at| self.ledger.expected(self.pool, at).min(unbooked(at));
        let possible = requirements.alternatives.iter();
        let possible = possible
            .filter(|it| it.fits(&expected) && self.booked_limit(candidate, it, until).is_none());
        let view = View::WithoutBackfills(lease.created);
        let blocked = Vec::from_iter(possible.map(|it| (self.barrier(candidate, it, view), it)));
        let Some(&(barrier, first)) = blocked.iter().min_by_key(|(barrier, _)| barrier) else {
            return false;
        };
        let alternatives = match barrier {
            Barrier::Devices => {
                blocked.iter().filter(|it| it.0 == barrier).map(|it| it.1).collect()
            }
            _ => vec![first],
        };
        let start = self.earliest_start(candidate, &alternatives, barrier);
        if barrier == Barrier::Devices {
            let open = |at: usize| {
                let is_open = self.held_back[at].is_none() && self.is_ready(at);
                if is_open { self.room[at].min(self.unbooked(at, until)) } else { 0 }
            };
            // Every alternative needs the named devices, so one that lacks nothing else is the
            // first to be ready.
            let nearest = alternatives.iter().find(|it| it.lacks_only_named(&open));
            let alternatives = nearest.map_or(&alternatives[..], std::slice::from_ref);
            // A waiter cannot take back what is in the way of a change.
            let lendable = !self.lends
                || (!requirements.needs_change() && self.victims_needed(candidate).is_none());
            let could_have = |at: &usize| {
                let mut candidates = alternatives.iter().flat_map(|it| it.candidates());
                self.calendar.is_none() || candidates.any(|it| it.0 == *at && it.1 <= unbooked(*at))
            };
            let devices = alternatives.iter().flat_map(|it| it.holds_back(&open));
            for at in Vec::from_iter(devices.filter(could_have)) {
                let new =
                    HeldBack { by: lease.id, from: start, lendable, overdue: candidate.overdue };
                let held = self.held_back[at].get_or_insert(new);
                held.from = held.from.min(start);
                held.lendable &= lendable;
                held.overdue &= candidate.overdue;
            }
            self.lenders.push(lease.id);
        }
        self.commitments.promise(
            lease,
            account,
            &first.wants,
            start,
            barrier != Barrier::UserLimit,
        );
        barrier == Barrier::Devices
    }

    fn barrier(&self, candidate: &Candidate<'_>, alternative: &Alternative, view: View) -> Barrier {
        match self.commitments.limited(
            candidate.lease,
            &candidate.account,
            &alternative.wants,
            view,
        ) {
            Some(Limited { per_user: true, .. }) => Barrier::UserLimit,
            Some(_) => Barrier::QueueLimit,
            None => Barrier::Devices,
        }
    }

    /// When a waiter gets past its barrier if each holder runs to its time limit. A holder without
    /// a limit may end at any moment, so it counts as gone and allows no backfilling. So does a job
    /// that the waiter may preempt.
    fn earliest_start(
        &self,
        candidate: &Candidate<'a>,
        alternatives: &[&Alternative],
        barrier: Barrier,
    ) -> SystemTime {
        let may_preempt = self.times.len() > 1 && self.ledger.has_victims(self.pool);
        let preemption = may_preempt.then(|| self.preemption(candidate, |_| true)).flatten();
        let victims =
            BTreeSet::from_iter(preemption.iter().flat_map(|it| it.0.victims()).map(|it| it.id));
        let too_soon = |&time: &SystemTime| {
            let room = |at: usize| {
                let stays = |it: &Holder| it.until > Some(time) && !victims.contains(&it.lease);
                let left = self.ledger.room_beside(self.pool, at, stays);
                if self.held_back[at].is_some_and(|it| it.from > time) { 0 } else { left }
            };
            !alternatives.iter().any(|alternative| {
                match self.barrier(candidate, alternative, View::Beyond(time)) {
                    Barrier::Devices if barrier == Barrier::Devices => alternative.fits(&room),
                    later => later < barrier,
                }
            })
        };
        // Room only grows with time, and every holder with a time limit has ended by the last time.
        self.times[self.times[..self.times.len() - 1].partition_point(too_soon)]
    }
}
