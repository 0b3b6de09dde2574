//! One pass over the waiters of a pool, in their order of precedence.
//!
//! A waiter that cannot start keeps from those after it what it will need: its part of each limit,
//! and devices. So nobody takes what an earlier one waits for, and a request for other devices is
//! not held up. Only a job that is sure to end before the waiter could start anyway may use what is
//! kept meanwhile.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use super::commitments::{Commitments, Limited, View};
use super::precedence::{Candidate, Order, Precedence};
use super::{AccountId, Fitness, Ledger, Pool};
use crate::ways::Way;
use crate::{LeaseId, Opening};

#[derive(Clone, Copy)]
struct Kept {
    /// The first waiter that keeps it.
    by: LeaseId,
    /// A job that is gone by then may use it.
    from: SystemTime,
}

/// What a waiter has to get past next. It keeps nothing beyond that, which would only lie idle.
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
    room: Vec<u32>,
    kept: Vec<Option<Kept>>,
    /// Now, and when each holder's time limit ends it.
    times: Vec<SystemTime>,
    /// How many of the waiters yet to come the free devices are enough for.
    hopeful: usize,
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
            hopeful: candidates.iter().filter(|candidate| candidate.fits).count(),
            times: BTreeSet::from_iter(ends.chain([now])).into_iter().collect(),
            precedence: Precedence::new(ledger, pool, candidates, now, order),
            commitments: Commitments::new(ledger, pool),
            kept: vec![None; room.len()],
            ledger,
            pool,
            now,
            room,
        }
    }

    /// Whether any of the waiters yet to come could still be served.
    pub fn has_hope(&self) -> bool {
        let open =
            |at: usize| self.room[at] > 0 && self.kept[at].is_none_or(|kept| kept.from > self.now);
        self.hopeful > 0 && (0..self.room.len()).any(open)
    }

    pub fn next(&mut self) -> Option<Candidate<'a>> {
        let candidate =
            self.precedence.next(|queue, key| self.commitments.taken(&queue.name, key))?;
        self.hopeful -= usize::from(candidate.fits);
        Some(candidate)
    }

    /// What a waiter can have, now that those before it have kept what they need.
    pub fn opening(&self, candidate: &Candidate<'_>) -> Option<Opening> {
        self.opening_until(candidate, None).or_else(|| {
            let time = candidate.lease.terms.time?.saturating_add(self.ledger.queues.grace);
            let mut opening = self.opening_until(candidate, Some(self.now.checked_add(time)?))?;
            opening.passes = true;
            Some(opening)
        })
    }

    fn opening_until(
        &self,
        candidate: &Candidate<'_>,
        ends: Option<SystemTime>,
    ) -> Option<Opening> {
        let Candidate { lease, account, prospect, .. } = Some(candidate).filter(|c| c.fits)?;
        let view = ends.map_or(View::All, View::Passing);
        let allowed = |way: &&Way| self.commitments.limited(account, &way.wants, view).is_none();
        let usable =
            |at: usize| self.kept[at].is_none_or(|kept| ends.is_some_and(|t| t <= kept.from));
        let room = |at: usize| if usable(at) { self.room[at] } else { 0 };
        Opening::of(&lease.request, prospect.ways.iter().filter(allowed), &room, |at| {
            self.is_fit(at)
        })
    }

    fn is_fit(&self, at: usize) -> bool {
        self.ledger.fitness[at] == Fitness::Fit
    }

    /// The limit that holds a waiter back, if one does whichever way it is met.
    pub fn limit_on(&self, Candidate { account, prospect, .. }: &Candidate<'_>) -> Option<Limited> {
        let limits = prospect
            .ways
            .iter()
            .map(|way| self.commitments.limited(account, &way.wants, View::All));
        limits.min_by_key(|limited| limited.as_ref().map(|limited| limited.per_user))?
    }

    /// For a waiter that the free devices would do for: the first that keeps one of them.
    pub fn keeper(&self, candidate: &Candidate<'_>) -> Option<LeaseId> {
        let mut free =
            candidate.prospect.reach.iter().filter(|&&at| candidate.fits && self.room[at] > 0);
        free.find_map(|&at| Some(self.kept[at]?.by))
    }

    /// The longest time limit with which a waiter could pass.
    pub fn gap_for(&self, candidate: &Candidate<'_>) -> Option<Duration> {
        let fits = |ends: &SystemTime| self.opening_until(candidate, Some(*ends)).is_some();
        let last = self.times[self.times.partition_point(fits).checked_sub(1)?];
        last.duration_since(self.now)
            .ok()?
            .checked_sub(self.ledger.queues.grace)
            .filter(|gap| !gap.is_zero())
    }

    /// Sets aside what a waiter needs, and says whether that is devices.
    pub fn keep_for(&mut self, Candidate { lease, account, prospect, .. }: &Candidate<'_>) -> bool {
        let ways =
            prospect.ways.iter().filter(|way| way.fits(&|at| self.ledger.expected(self.pool, at)));
        let judged = Vec::from_iter(
            ways.map(|way| (self.barrier(account, way, View::Firm(lease.created)), way)),
        );
        let Some(&(barrier, first)) = judged.iter().min_by_key(|(barrier, _)| barrier) else {
            return false;
        };
        let ways = match barrier {
            Barrier::Devices => judged.iter().filter(|it| it.0 == barrier).map(|it| it.1).collect(),
            _ => vec![first],
        };
        let start = self.earliest_start(account, &ways, barrier);
        if barrier == Barrier::Devices {
            let open = |at: usize| {
                if self.kept[at].is_none() && self.is_fit(at) { self.room[at] } else { 0 }
            };
            // Every way needs the named devices, so one that lacks nothing else is ready first.
            let nearest = ways.iter().find(|way| way.lacks_only_named(&open));
            let ways = nearest.map_or(&ways[..], std::slice::from_ref);
            for at in Vec::from_iter(ways.iter().flat_map(|way| way.keeps(&open))) {
                let kept = self.kept[at].get_or_insert(Kept { by: lease.id, from: start });
                kept.from = kept.from.min(start);
            }
        }
        self.commitments.promise(account, &first.wants, start, barrier != Barrier::UserLimit);
        barrier == Barrier::Devices
    }

    fn barrier(&self, account: &AccountId, way: &Way, view: View) -> Barrier {
        match self.commitments.limited(account, &way.wants, view) {
            Some(Limited { per_user: true, .. }) => Barrier::UserLimit,
            Some(_) => Barrier::QueueLimit,
            None => Barrier::Devices,
        }
    }

    /// When a waiter gets past its barrier if each holder runs to its time limit. A holder without
    /// one may end at any moment, so nobody passes on its account.
    fn earliest_start(&self, account: &AccountId, ways: &[&Way], barrier: Barrier) -> SystemTime {
        let too_soon = |&time: &SystemTime| {
            let room = |at: usize| {
                let holders =
                    self.ledger.holders[at].iter().filter(|holder| holder.pool == self.pool);
                let stay =
                    holders.filter(|holder| holder.until > Some(time)).map(|holder| holder.share);
                let left = self.ledger.capacity_of(self.pool, at).saturating_sub(stay.sum());
                if self.kept[at].is_some_and(|kept| kept.from > time) { 0 } else { left }
            };
            !ways.iter().any(|way| match self.barrier(account, way, View::Beyond(time)) {
                Barrier::Devices if barrier == Barrier::Devices => way.fits(&room),
                then => then < barrier,
            })
        };
        // Room only grows with time, and at the last of them all that can be known has ended.
        self.times[self.times[..self.times.len() - 1].partition_point(too_soon)]
    }
}
