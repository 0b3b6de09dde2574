//! One pass over the waiters of a pool, in their order of precedence.
//!
//! A waiter that cannot start keeps from those after it what it will need: its part of each limit,
//! and every device that it could use. So nobody takes what an earlier one waits for, and a request
//! for other devices is not held up. Only a job that is sure to end before the waiter could start
//! anyway may use those devices meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use super::lines::{AccountId, Lines};
use super::precedence::{Candidate, Order, Precedence};
use super::{Fitness, Ledger, Pool};
use crate::ways::Way;
use crate::{Amount, Amounts, Holdings, Lease, LeaseId, Opening, Queue, Request, Situation, WHOLE};

/// The limit that a waiter would exceed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limited {
    pub queue: Arc<str>,
    /// Whether it is the one for each user, and not the queue's maximum.
    pub per_user: bool,
    pub key: String,
    pub limit: Amount,
    pub held: Amount,
    /// To the waiters before it.
    pub promised: Amount,
}

#[derive(Default)]
struct Taken {
    held: Holdings,
    promised: Holdings,
}

pub(super) struct Round<'a> {
    ledger: &'a Ledger,
    pool: Pool,
    now: SystemTime,
    precedence: Precedence<'a>,
    room: Vec<u32>,
    /// For each device that is kept: by when a job must be gone to use it meanwhile.
    kept: Vec<Option<SystemTime>>,
    /// Whether any waiter has a time limit, without which none can pass another.
    timed: bool,
    by_queue: BTreeMap<Arc<str>, Taken>,
    by_account: BTreeMap<AccountId, Taken>,
    /// How many of the waiters yet to come the free devices are enough for.
    hopeful: usize,
}

impl Ledger {
    /// The devices that a new lease could have now.
    pub fn opening(&self, lease: &Lease, now: SystemTime, order: Order<'_>) -> Option<Opening> {
        let (room, prospect) = (self.room(lease.within), self.prospect(lease));
        if prospect.reach.is_empty() || !prospect.fits(&|at| room[at]) {
            // A request for no device never waits.
            return Opening::of(&lease.request, prospect.ways.iter(), &|_| 0, |_| true);
        }
        let candidates = self.candidates(lease.within, Some(lease), &room);
        let mut round = Round::new(self, lease.within, candidates, room, now, order);
        while let Some(candidate) = round.next() {
            if candidate.lease.id == lease.id {
                return round.opening(&candidate);
            }
            round.keep_for(&candidate);
        }
        None
    }

    /// What a request would be offered on the node: now if nobody waited, or else if `among` were
    /// free and no others.
    pub fn opening_among(&self, request: &Request, among: Option<&[usize]>) -> Option<Opening> {
        let free = self.room(None);
        let room =
            |at: usize| among.map_or(free[at], |among| WHOLE * u32::from(among.contains(&at)));
        let ways = self.ways(request, None);
        Opening::of(request, ways.iter(), &room, |at| self.fitness[at] != Fitness::Doubtful)
    }

    /// A waiter that can be served now.
    pub fn next_turn(&self, now: SystemTime, order: Order<'_>) -> Option<(LeaseId, Opening)> {
        self.lines.keys().find_map(|&pool| {
            let room = self.room(pool);
            let candidates = self.candidates(pool, None, &room);
            // No policy is asked while its answer cannot matter.
            candidates.iter().find(|candidate| candidate.fits)?;
            let mut round = Round::new(self, pool, candidates, room, now, order);
            while round.hopeful > 0 {
                let candidate = round.next()?;
                match round.opening(&candidate) {
                    Some(opening) => return Some((candidate.lease.id, opening)),
                    None => drop(round.keep_for(&candidate)),
                }
            }
            None
        })
    }

    /// Those who may go next, oldest first. A queue with too many keeps the oldest of each account
    /// before the second of any.
    pub(super) fn candidates<'a>(
        &'a self,
        pool: Pool,
        newcomer: Option<&'a Lease>,
        room: &[u32],
    ) -> Vec<Candidate<'a>> {
        let mut by_queue: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for (account, waiting) in self.lines.get(&pool).into_iter().flat_map(Lines::accounts) {
            let window = waiting.window().enumerate();
            let window = window.map(|(depth, (id, prospect))| ((depth, id), account, prospect));
            by_queue.entry(&account.queue).or_default().extend(window);
        }
        let candidate = |lease, account, prospect: Arc<super::Prospect>| Candidate {
            fits: prospect.fits(&|at| room[at]),
            reason: String::new(),
            lease,
            account,
            prospect,
        };
        let mut candidates = Vec::new();
        for mut windows in by_queue.into_values() {
            windows.sort_unstable_by_key(|&(depth_and_age, ..)| depth_and_age);
            // One place is left for a newcomer.
            windows.truncate(Situation::MOST_WAITERS - 1);
            candidates.extend(windows.into_iter().filter_map(|((_, id), account, prospect)| {
                Some(candidate(self.get(id)?, account.clone(), prospect.clone()))
            }));
        }
        candidates
            .extend(newcomer.map(|new| candidate(new, self.account(new), self.prospect(new))));
        candidates.sort_unstable_by_key(|candidate| candidate.lease.id);
        candidates
    }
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
        let (mut by_queue, mut by_account) = <(BTreeMap<_, Taken>, BTreeMap<_, Taken>)>::default();
        for account in ledger.granted.keys().filter(|_| pool.is_none()) {
            let held = ledger.holdings(account);
            by_queue.entry(account.queue.clone()).or_default().held.add_all(&held);
            by_account.entry(account.clone()).or_default().held = held;
        }
        Self {
            hopeful: candidates.iter().filter(|candidate| candidate.fits).count(),
            timed: candidates.iter().any(|candidate| candidate.lease.terms.time.is_some()),
            precedence: Precedence::new(ledger, pool, candidates, now, order),
            kept: vec![None; room.len()],
            ledger,
            pool,
            now,
            room,
            by_queue,
            by_account,
        }
    }

    pub fn next(&mut self) -> Option<Candidate<'a>> {
        let taken = |queue: &Queue, key: &str| {
            let taken = self.by_queue.get(&queue.name);
            Amount(taken.map_or(0, |taken| taken.held.of(key).0 + taken.promised.of(key).0))
        };
        let candidate = self.precedence.next(taken)?;
        self.hopeful -= usize::from(candidate.fits);
        Some(candidate)
    }

    /// What a waiter can have, now that those before it have kept what they need.
    fn opening(&self, candidate: &Candidate<'_>) -> Option<Opening> {
        let Candidate { lease, account, prospect, .. } = Some(candidate).filter(|c| c.fits)?;
        let opening = |ends: Option<SystemTime>| {
            let ways = prospect.ways.iter().filter(|way| self.limited(account, way).is_none());
            let usable = |at: usize| self.kept[at].is_none_or(|by| ends.is_some_and(|t| t <= by));
            let room = |at: usize| if usable(at) { self.room[at] } else { 0 };
            Opening::of(&lease.request, ways, &room, |at| self.ledger.fitness[at] == Fitness::Fit)
        };
        opening(None).or_else(|| {
            let mut opening = opening(Some(self.now.checked_add(lease.terms.time?)?))?;
            opening.passes = true;
            Some(opening)
        })
    }

    /// Sets aside what a waiter needs, and gives the limit that holds it back, if one does. Until
    /// it is within a limit it keeps nothing beyond that limit, which would only lie idle.
    pub fn keep_for(&mut self, candidate: &Candidate<'_>) -> Option<Limited> {
        let Candidate { account, prospect, .. } = candidate;
        let judged = prospect.ways.iter().map(|way| (self.limited(account, way), way));
        let (limited, way) =
            judged.min_by_key(|(limited, _)| limited.as_ref().map(|l| l.per_user))?;
        if limited.is_none() {
            let allowed = |way: &&Way| self.limited(account, way).is_none();
            let ways = Vec::from_iter(prospect.ways.iter().filter(allowed));
            let start = if self.timed { self.earliest_start(&ways) } else { self.now };
            for at in ways.iter().flat_map(|way| way.reach()) {
                self.kept[at] = Some(self.kept[at].map_or(start, |by| by.min(start)));
            }
        }
        self.by_account.entry(account.clone()).or_default().promised.add_all(&way.wants);
        if limited.as_ref().is_none_or(|limited| !limited.per_user) {
            self.by_queue.entry(account.queue.clone()).or_default().promised.add_all(&way.wants);
        }
        limited
    }

    fn limited(&self, account: &AccountId, way: &Way) -> Option<Limited> {
        let queue = self.pool.is_none().then(|| self.ledger.queues.get(&account.queue))?;
        let exceeded = |limits: &Amounts, taken: Option<&Taken>, per_user| {
            limits.iter().find_map(|(key, &limit)| {
                let (held, promised) = taken.map(|t| (t.held.of(key), t.promised.of(key)))?;
                let wants = way.wants.of(key).0;
                (wants > 0 && held.0 + promised.0 + wants > limit.0).then(|| {
                    let (queue, key) = (queue.name.clone(), key.clone());
                    Limited { queue, per_user, key, limit, held, promised }
                })
            })
        };
        exceeded(&queue.per_user, self.by_account.get(account), true)
            .or_else(|| exceeded(&queue.maximum, self.by_queue.get(&account.queue), false))
    }

    /// When a waiter can start if each holder runs to its time limit. A holder without one may end
    /// at any moment, so nobody passes on its account.
    fn earliest_start(&self, ways: &[&Way]) -> SystemTime {
        let holders = |at: usize| {
            let holders = self.ledger.holders[at].iter().filter(|holder| holder.pool == self.pool);
            holders.filter_map(|holder| Some((holder.until?, holder.share)))
        };
        let ends = (0..self.room.len()).flat_map(holders).map(|(until, _)| until);
        let mut times = BTreeSet::from_iter(ends.filter(|&until| until > self.now));
        times.insert(self.now);
        let fits = |time: &SystemTime| {
            let room = |at: usize| {
                let stay = holders(at).filter(|(until, _)| until > time).map(|(_, share)| share);
                let left = self.ledger.capacity_of(self.pool, at).saturating_sub(stay.sum());
                if self.kept[at] > Some(*time) { 0 } else { left }
            };
            ways.iter().any(|way| way.fits(&room))
        };
        // Room only grows with time.
        let times = Vec::from_iter(times);
        times.get(times.partition_point(|time| !fits(time))).copied().unwrap_or(self.now)
    }
}
