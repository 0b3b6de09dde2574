//! One pass over the waiters of a pool, in their order of precedence.
//!
//! A waiter that cannot start holds back what it will need: devices, and its part of each limit.
//! Later waiters can therefore take only what it does not need. There are two exceptions. A job that
//! is sure to end before the waiter could start may backfill what is held back. And a preemptible
//! job may borrow it, since the waiter can take it back.

mod blockage;
mod holding_back;
mod preempting;
mod repartitioning;

use std::collections::BTreeSet;
use std::time::SystemTime;

use super::calendar::{Calendar, NEVER};
use super::commitments::{Commitments, Limited, View};
use super::precedence::{Candidate, Order, Precedence};
use super::{Availability, Ledger, Pool, Tenure};
use crate::alternatives::Alternative;
use crate::{EligibleDevices, Lease, LeaseId, WHOLE};

/// A claim on a device by waiters that cannot start yet.
#[derive(Clone, Copy)]
struct HeldBack {
    /// The first waiter that holds the device back.
    by: LeaseId,
    /// The earliest start of those waiters. A job that ends by then may use the device.
    from: SystemTime,
    /// False if one of those waiters is about to start, and so cannot spare the device.
    lendable: bool,
    /// True if all those waiters are only overdue. They then leave a later waiter the jobs that they
    /// cannot preempt themselves, or one old request would stop all preemption.
    overdue: bool,
}

pub(super) struct Round<'a> {
    ledger: &'a Ledger,
    pool: Pool,
    now: SystemTime,
    /// The waiters for which a card has been changed, which go before all others.
    repartitioned_for: Vec<Candidate<'a>>,
    /// The room of the devices that the latest of those must leave to earlier waiters.
    hidden: Vec<(usize, u32)>,
    precedence: Precedence<'a>,
    commitments: Commitments<'a>,
    /// `None` if nothing is booked or scheduled that concerns this pool.
    calendar: Option<Calendar<'a>>,
    /// The free thousandths of each device.
    room: Vec<u32>,
    held_back: Vec<Option<HeldBack>>,
    /// The waiters that hold back devices.
    lenders: Vec<LeaseId>,
    /// The present, and then each time at which a holder reaches its time limit, ascending.
    times: Vec<SystemTime>,
    /// How many of the remaining waiters fit on the free devices.
    fitting: usize,
    /// Whether a preemptible waiter fits on the free devices.
    lends: bool,
}

impl<'a> Round<'a> {
    pub fn new(
        ledger: &'a Ledger,
        pool: Pool,
        mut candidates: Vec<Candidate<'a>>,
        room: Vec<u32>,
        now: SystemTime,
        order: Order<'_>,
    ) -> Self {
        let holders = ledger.holders.iter().flatten().filter(|holder| holder.pool == pool);
        let ends = holders.filter_map(|holder| holder.until).filter(|&until| until > now);
        Self {
            fitting: candidates.iter().filter(|candidate| candidate.fits).count(),
            lends: candidates.iter().any(|candidate| candidate.fits && candidate.preemptible),
            calendar: Some(Calendar::new(ledger, now, None))
                .filter(|it| pool.is_none() && !it.is_empty()),
            lenders: Vec::new(),
            times: BTreeSet::from_iter(ends.chain([now])).into_iter().collect(),
            repartitioned_for: repartitioning::take_served(ledger, &mut candidates),
            hidden: Vec::new(),
            precedence: Precedence::new(ledger, pool, candidates, now, order),
            commitments: Commitments::new(ledger, pool),
            held_back: vec![None; room.len()],
            ledger,
            pool,
            now,
            room,
        }
    }

    /// Whether any remaining waiter could still be served.
    pub fn can_serve_more(&self) -> bool {
        let is_open = |it: HeldBack| it.from > self.now || (it.lendable && self.lends);
        let is_free = |at: usize| self.room[at] > 0 && self.held_back[at].is_none_or(is_open);
        let has_victim = |at: usize| {
            self.held_back[at].is_none_or(|it| it.overdue)
                && self.ledger.holders[at].iter().any(|it| it.tenure == Tenure::Preemptible)
        };
        (self.fitting > 0 && (0..self.room.len()).any(is_free))
            || !self.hidden.is_empty()
            || (self.ledger.has_victims(self.pool) && (0..self.room.len()).any(has_victim))
    }

    pub fn next(&mut self) -> Option<Candidate<'a>> {
        let candidate = match self.next_served() {
            Some(candidate) => candidate,
            None => self.precedence.next(|queue, key| self.commitments.taken(&queue.name, key))?,
        };
        self.fitting -= usize::from(candidate.fits);
        Some(candidate)
    }

    /// The devices that a waiter can have, given what earlier waiters hold back.
    pub fn eligible(&self, candidate: &Candidate<'_>) -> Option<EligibleDevices> {
        let Candidate { lease, account, .. } = candidate;
        let until = self.needs_until(lease);
        let is_within = |it: &Alternative| {
            self.commitments.limited(lease, account, &it.wants, View::All).is_none()
        };
        let backfilled = || {
            let time = lease.terms.time?.saturating_add(self.ledger.queues.grace);
            let mut eligible = self.backfill(candidate, self.now.checked_add(time)?, until)?;
            eligible.backfills = true;
            Some(eligible)
        };
        let own = self.offer(candidate, until, is_within, |_| false);
        own.or_else(backfilled).or_else(|| self.borrowed(candidate, is_within))
    }

    /// The devices that a preemptible waiter can have beyond its user's limit. Ask only at the end
    /// of the round, when no other waiter has taken them.
    pub fn eligible_beyond_limit(&self, candidate: &Candidate<'_>) -> Option<EligibleDevices> {
        self.borrowed(candidate, |it| {
            self.commitments.over_maximum(&candidate.account, &it.wants, View::All).is_none()
        })
    }

    fn borrowed(
        &self,
        candidate: &Candidate<'_>,
        is_within: impl Fn(&Alternative) -> bool,
    ) -> Option<EligibleDevices> {
        if !candidate.preemptible {
            return None;
        }
        let until = self.needs_until(candidate.lease);
        let mut eligible = self.offer(candidate, until, is_within, |it| it.lendable)?;
        eligible.favour(|at| self.held_back[at].is_none());
        eligible.lent_by.clone_from(&self.lenders);
        Some(eligible)
    }

    /// For a waiter that is taken to be gone at `ends`.
    fn backfill(
        &self,
        candidate: &Candidate<'_>,
        ends: SystemTime,
        until: SystemTime,
    ) -> Option<EligibleDevices> {
        let Candidate { lease, account, .. } = candidate;
        let is_within = |it: &Alternative| {
            self.commitments.limited(lease, account, &it.wants, View::Backfill(ends)).is_none()
        };
        self.offer(candidate, until, is_within, |it| ends <= it.from)
    }

    /// The free devices that a waiter can keep `until` then, with those that it `may_pass` on.
    fn offer(
        &self,
        candidate: &Candidate<'_>,
        until: SystemTime,
        is_within: impl Fn(&Alternative) -> bool,
        may_pass: impl Fn(HeldBack) -> bool,
    ) -> Option<EligibleDevices> {
        if !candidate.fits {
            return None;
        }
        let room = |at: usize| match self.room[at] {
            room if room > 0 && self.held_back[at].is_none_or(&may_pass) => {
                room.min(self.unbooked(at, until))
            }
            _ => 0,
        };
        let alternatives = candidate.requirements.alternatives.iter();
        let allowed = alternatives
            .filter(|it| is_within(it) && self.booked_limit(candidate, it, until).is_none());
        let lease = candidate.lease;
        let mut eligible =
            EligibleDevices::of(&lease.request, allowed, &room, |at| self.is_ready(at))?;
        if let Some(calendar) = &self.calendar
            && candidate.preemptible
        {
            let ends = self.now + lease.terms.time.unwrap_or(NEVER);
            eligible.favour(|at| !calendar.is_booked_before(at, ends));
        }
        Some(eligible)
    }

    fn needs_until(&self, lease: &Lease) -> SystemTime {
        if self.calendar.is_some() { self.ledger.needs_until(lease, self.now) } else { self.now }
    }

    fn unbooked(&self, at: usize, until: SystemTime) -> u32 {
        self.calendar.as_ref().map_or(WHOLE, |it| it.room_until(at, until))
    }

    /// The limit that a waiter would exceed once a booking has begun.
    fn booked_limit(
        &self,
        candidate: &Candidate<'_>,
        alternative: &Alternative,
        until: SystemTime,
    ) -> Option<Limited> {
        // A preemptible job is not ended for a limit, so it does not count against a booking.
        let calendar = if candidate.preemptible { None } else { self.calendar.as_ref() };
        calendar?.limited(candidate.lease, &alternative.wants, (self.now, until))
    }

    fn is_ready(&self, at: usize) -> bool {
        self.ledger.availability[at] == Availability::Ready
    }
}
