//! One pass over the waiters of a pool, in their order of precedence.
//!
//! A waiter that cannot start holds back what it will need: devices, and its part of each limit.
//! Later waiters can therefore take only what it does not need. There are two exceptions. A job that
//! is sure to end before the waiter could start may backfill what is held back. And a preemptible
//! job may borrow it, since the waiter can take it back.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use super::calendar::{Calendar, Conflict};
use super::commitments::{Commitments, Limited, View};
use super::precedence::{Candidate, Order, Precedence};
use super::preemption::Preemption;
use super::{Availability, Holder, Ledger, Place, Pool, Tenure};
use crate::alternatives::Alternative;
use crate::{EligibleDevices, Lease, LeaseId, Nomination, Uptime, WHOLE};

/// A claim on a device by waiters that cannot start yet.
#[derive(Clone, Copy)]
struct HeldBack {
    /// The first waiter that holds the device back.
    by: LeaseId,
    /// The earliest start of those waiters. A job that ends by then may use the device.
    from: SystemTime,
    /// False if one of those waiters is about to start, and so cannot spare the device.
    lendable: bool,
}

/// What blocks a waiter first. The waiter holds back nothing that it needs only after that, because
/// it would lie idle.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Barrier {
    Devices,
    QueueLimit,
    UserLimit,
}

pub(super) struct Round<'a> {
    ledger: &'a Ledger,
    pool: Pool,
    now: SystemTime,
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
        candidates: Vec<Candidate<'a>>,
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
            self.held_back[at].is_none()
                && self.ledger.holders[at].iter().any(|it| it.tenure == Tenure::Preemptible)
        };
        (self.fitting > 0 && (0..self.room.len()).any(is_free))
            || (self.ledger.has_victims(self.pool) && (0..self.room.len()).any(has_victim))
    }

    pub fn next(&mut self) -> Option<Candidate<'a>> {
        let candidate =
            self.precedence.next(|queue, key| self.commitments.taken(&queue.name, key))?;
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
        EligibleDevices::of(&candidate.lease.request, allowed, &room, |at| self.is_ready(at))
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

    /// The jobs that a waiter may preempt on the devices that no earlier waiter holds back.
    fn preemption<'r>(
        &'r self,
        candidate: &'r Candidate<'a>,
        ripe: impl Fn(&Lease) -> bool,
    ) -> Option<(Preemption<'a, 'r>, SystemTime)> {
        let ledger = self.ledger;
        let unclaimed = |at: usize| if self.held_back[at].is_none() { WHOLE } else { 0 };
        if self.pool.is_some()
            || ledger.paused
            || ledger.queues.manager_of(&candidate.account.queue).is_some()
            || !candidate.requirements.fits(&unclaimed)
        {
            return None;
        }
        let mut preemption =
            Preemption::new(ledger, &self.commitments, candidate, self.now, ripe, unclaimed);
        let lead = preemption.victims().map(|it| ledger.lead_time(it)).max().unwrap_or_default();
        let until = self.needs_until(candidate.lease) + lead;
        preemption.limit_to(|at| self.unbooked(at, until));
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
        let ripe = |job: &Lease| {
            let gone = uptime.after(self.ledger.lead_time(job));
            job.run_time(self.now) >= self.ledger.queues.preemption.min_run_time
                // The waiter must not give up while the job saves its state.
                && candidate.lease.wait_deadline.is_none_or(|deadline| gone < deadline)
        };
        let (preemption, until) = self.preemption(candidate, ripe)?;
        preemption.nominate(|it| self.booked_limit(candidate, it, until).is_none(), self.now, place)
    }

    /// How many jobs a waiter will preempt once they have had their minimum run time. It is 0 if
    /// the waiter needs only the devices of leases that are over, and `None` if that is not enough.
    pub fn victims_needed(&self, candidate: &Candidate<'a>) -> Option<usize> {
        let (preemption, until) = self.preemption(candidate, |_| true)?;
        preemption.victims_needed(|it| self.booked_limit(candidate, it, until).is_none())
    }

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
            is_usable(at).then(|| calendar.conflict(at, takes, until, None))?
        })
    }

    fn is_ready(&self, at: usize) -> bool {
        self.ledger.availability[at] == Availability::Ready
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
            let lendable = !self.lends || self.victims_needed(candidate).is_none();
            let could_have = |at: &usize| {
                let mut candidates = alternatives.iter().flat_map(|it| it.candidates());
                self.calendar.is_none() || candidates.any(|it| it.0 == *at && it.1 <= unbooked(*at))
            };
            let devices = alternatives.iter().flat_map(|it| it.holds_back(&open));
            for at in Vec::from_iter(devices.filter(could_have)) {
                let new = HeldBack { by: lease.id, from: start, lendable };
                let held = self.held_back[at].get_or_insert(new);
                (held.from, held.lendable) = (held.from.min(start), held.lendable && lendable);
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
