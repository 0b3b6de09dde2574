//! Where each waiter stands, and why.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::lines::{Lines, Prospect};
use super::round::Round;
use super::{Ledger, Limited, Order, Pool};
use crate::{Lease, LeaseId};

/// How far down the order a waiter is told of those that have overtaken it.
const OVERTAKERS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// From 1, among the waiters that want any of the same devices, as the order is now.
    pub position: usize,
    /// The leases that hold devices which it could use.
    pub holders: Vec<LeaseId>,
    /// The positions of the devices that it could use.
    pub reach: Vec<usize>,
    pub limited: Option<Limited>,
    /// If enough is free: an earlier waiter that it is kept for.
    pub keeper: Option<LeaseId>,
    /// The longest time limit with which it could start now.
    pub gap: Option<Duration>,
    /// The first later request that goes before it, and why.
    pub overtaken: Option<(LeaseId, String)>,
}

/// That of a waiter whose devices have gone.
impl Default for Place {
    fn default() -> Self {
        let (holders, reach, limited, keeper, gap, overtaken) = Default::default();
        Self { position: 1, holders, reach, limited, keeper, gap, overtaken }
    }
}

struct Standing {
    id: LeaseId,
    prospect: Arc<Prospect>,
    reason: String,
    hold: Hold,
}

#[derive(Clone, Default)]
struct Hold {
    limited: Option<Limited>,
    keeper: Option<LeaseId>,
    gap: Option<Duration>,
    /// It keeps no devices, and so is not in the way of one that is free to go.
    aside: bool,
}

impl Standing {
    fn is_ahead_of(&self, other: &Self) -> bool {
        (!self.hold.aside || other.hold.aside)
            && !self.prospect.reach.is_disjoint(&other.prospect.reach)
    }
}

impl Ledger {
    /// Where a lease stands, or would if it waited.
    pub fn place(&self, lease: &Lease, now: SystemTime, order: Order<'_>) -> Place {
        let newcomer = Some(lease).filter(|lease| self.get(lease.id).is_none());
        let all = self.line_up(lease.within, newcomer, now, order);
        let Some(at) = all.iter().position(|standing| standing.id == lease.id) else {
            return Place::default();
        };
        let ahead = all[..at].iter().filter(|other| other.is_ahead_of(&all[at])).count();
        self.describe(lease.within, &all, at, ahead)
    }

    /// Where every waiter stands that could be served, in one pass over the queue.
    pub fn places(&self, now: SystemTime, order: Order<'_>) -> BTreeMap<LeaseId, Place> {
        let mut places = BTreeMap::new();
        for &pool in self.lines.keys() {
            let all = self.line_up(pool, None, now, order);
            // The waiters so far, counted by all that tells whose way they are in.
            let mut passed: BTreeMap<_, (&Standing, usize)> = BTreeMap::new();
            for (at, standing) in all.iter().enumerate() {
                let rivals = passed.values().filter(|(other, _)| other.is_ahead_of(standing));
                let ahead = rivals.map(|(_, count)| count).sum();
                places.insert(standing.id, self.describe(pool, &all, at, ahead));
                let kind = (&standing.prospect.reach, standing.hold.aside);
                passed.entry(kind).or_insert((standing, 0)).1 += 1;
            }
        }
        places
    }

    fn describe(&self, pool: Pool, all: &[Standing], at: usize, ahead: usize) -> Place {
        let standing = &all[at];
        let reach = Vec::from_iter(standing.prospect.reach.iter().copied());
        let holders = BTreeSet::from_iter(reach.iter().flat_map(|&at| self.holders_in(pool, at)));
        let overtakes = |other: &&Standing| other.id > standing.id && other.is_ahead_of(standing);
        let overtaken = all[..at.min(OVERTAKERS)].iter().find(overtakes);
        Place {
            position: ahead + 1,
            holders: holders.into_iter().collect(),
            reach,
            limited: standing.hold.limited.clone(),
            keeper: standing.hold.keeper,
            gap: standing.hold.gap,
            overtaken: overtaken.map(|other| (other.id, other.reason.clone())),
        }
    }

    /// Every waiter in order. Only the first few of each account are ranked. The others follow
    /// those, and go by age among the rest.
    fn line_up(
        &self,
        pool: Pool,
        newcomer: Option<&Lease>,
        now: SystemTime,
        order: Order<'_>,
    ) -> Vec<Standing> {
        let room = self.room(pool);
        let candidates = self.candidates(pool, newcomer, &room);
        let ranked = BTreeSet::from_iter(candidates.iter().map(|candidate| candidate.lease.id));
        let accounts = || self.lines.get(&pool).into_iter().flat_map(Lines::accounts);
        let unranked = |id: &LeaseId| !ranked.contains(id);
        // For each account: its waiters that are yet to be ranked, and those that never are.
        let mut left = BTreeMap::from_iter(accounts().map(|(account, waiting)| {
            let due = waiting
                .window(|prospect| prospect.fits(&|at| room[at]))
                .filter(|(id, _)| ranked.contains(id))
                .map(|(id, _)| id);
            (account, (BTreeSet::from_iter(due), waiting.all.iter().peekable()))
        }));

        let (mut all, mut holds) = (Vec::new(), HashMap::new());
        let mut round = Round::new(self, pool, candidates, room, now, order);
        loop {
            let next = round.next();
            let before = next.as_ref().map_or(LeaseId(u64::MAX), |next| next.lease.id);
            let mut older = Vec::new();
            for (due, rest) in left.values_mut() {
                let until = due.first().map_or(before, |&due| due.min(before));
                let passed = std::iter::from_fn(|| rest.next_if(|(id, _)| **id < until));
                older.extend(passed.filter(|(id, _)| unranked(id)));
            }
            older.sort_unstable_by_key(|&(id, _)| id);
            all.extend(older.into_iter().map(|(&id, prospect)| {
                // What holds back the last of its line holds it back too.
                let hold = holds.get(&Arc::as_ptr(prospect)).cloned().unwrap_or_default();
                Standing { id, prospect: prospect.clone(), reason: String::new(), hold }
            }));
            let Some(next) = next else { return all };
            let (limited, keeper, gap) =
                (round.limit_on(&next), round.keeper(&next), round.gap_for(&next));
            let hold = Hold { limited, keeper, gap, aside: !round.keep_for(&next) };
            holds.insert(Arc::as_ptr(&next.prospect), hold.clone());
            left.get_mut(&next.account).map(|(due, _)| due.remove(&before));
            all.push(Standing { id: before, prospect: next.prospect, reason: next.reason, hold });
        }
    }
}
