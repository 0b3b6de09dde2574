//! Works out each waiter's position in the queue, and what blocks it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::lines::{AccountWaiters, Lines, Rank, Requirements, Turn};
use super::round::Round;
use super::{AccountId, Conflict, Ledger, Limited, Order, Pool};
use crate::{Lease, LeaseId};

/// How many of the first ranked waiters are searched for one that has overtaken a waiter.
const OVERTAKERS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueuePosition {
    /// From 1, among the waiters that want any of the same devices, as the order is now.
    pub position: usize,
    /// The leases that hold devices which it could use, oldest first.
    pub holders: Arc<[LeaseId]>,
    /// The positions of the devices that it could use.
    pub usable: Arc<[usize]>,
    pub limited: Option<Limited>,
    /// If enough devices are free: an earlier waiter that holds them back.
    pub held_back_for: Option<LeaseId>,
    /// The booking or the maintenance that it would run into.
    pub conflict: Option<Conflict>,
    /// Whether it will preempt jobs, once they have had their minimum run time.
    pub will_preempt: bool,
    /// The longest time limit with which it could start now.
    pub gap: Option<Duration>,
    /// The first later request that goes before it, and why.
    pub overtaken: Option<(LeaseId, String)>,
}

/// The position of a waiter whose devices have gone.
impl Default for QueuePosition {
    fn default() -> Self {
        Self {
            position: 1,
            holders: Arc::default(),
            usable: Arc::default(),
            limited: None,
            held_back_for: None,
            conflict: None,
            will_preempt: false,
            gap: None,
            overtaken: None,
        }
    }
}

/// What the round found for a ranked waiter. See [`QueuePosition`] for the fields.
#[derive(Clone, Default)]
struct Blockage {
    limited: Option<Limited>,
    held_back_for: Option<LeaseId>,
    conflict: Option<Conflict>,
    will_preempt: bool,
    gap: Option<Duration>,
    /// The waiter holds back no devices, so it is not ahead of a waiter that does.
    passive: bool,
}

/// The facts that decide whether one waiter counts as ahead of another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Contender<'a> {
    usable: &'a BTreeSet<usize>,
    passive: bool,
}

impl Contender<'_> {
    fn delays(self, later: Self) -> bool {
        (!self.passive || later.passive) && !self.usable.is_disjoint(later.usable)
    }
}

/// A [`QueuePosition`]'s `usable` and `holders`. Waiters for the same devices share them.
type DevicesAndHolders = (Arc<[usize]>, Arc<[LeaseId]>);

struct Ranked {
    id: LeaseId,
    rank: Rank,
    turn: Turn,
    requirements: Arc<Requirements>,
    reason: String,
}

/// Every waiter of a pool, in order. Only the first few of each account are ranked. The others
/// follow their account's ranked waiters, and otherwise go by age. They are stored as ranges of
/// ranks, because there may be thousands and each asks for its own position.
struct WaitList<'a> {
    ledger: &'a Ledger,
    pool: Pool,
    ranked: Vec<Ranked>,
    /// The unranked waiters that come just before each ranked one, and those after the last.
    between: Vec<Vec<(&'a AccountWaiters, Range<Rank>)>>,
    blockages: BTreeMap<LeaseId, Blockage>,
    /// The last ranked waiter of each line. Whatever blocks it also blocks the rest of its line.
    last_of_line: HashMap<*const Requirements, LeaseId>,
}

impl Ledger {
    /// The position that a lease has, or would have if it waited.
    pub fn position_of(&self, lease: &Lease, now: SystemTime, order: Order<'_>) -> QueuePosition {
        if self.is_stopped(lease.id) {
            let own = self.stopped_positions().find(|&(id, _)| id == lease.id);
            return own.map(|(_, position)| position).unwrap_or_default();
        }
        if let Some(position) = self.nominated_position(lease) {
            return position;
        }
        let newcomer = self.get(lease.id).is_none().then_some(lease);
        let all = WaitList::new(self, lease.within, newcomer, now, order);
        all.position_of(lease, &self.requirements(lease)).unwrap_or_default()
    }

    /// The position of every waiter that could be served, found in one pass over the queue.
    pub fn positions(&self, now: SystemTime, order: Order<'_>) -> BTreeMap<LeaseId, QueuePosition> {
        self.lines
            .keys()
            .flat_map(|&pool| WaitList::new(self, pool, None, now, order).positions())
            .chain(
                self.nominations()
                    .filter_map(|(it, _)| Some((it.id, self.nominated_position(it)?))),
            )
            .chain(self.stopped_positions())
            .collect()
    }
}

impl<'a> WaitList<'a> {
    fn new(
        ledger: &'a Ledger,
        pool: Pool,
        newcomer: Option<&Lease>,
        now: SystemTime,
        order: Order<'_>,
    ) -> Self {
        let room = ledger.room(pool);
        let candidates = ledger.candidates(pool, newcomer, &room);
        // For each account: its waiters, the rank up to which they are placed, and the candidates
        // that are yet to be ranked.
        let accounts = ledger.lines.get(&pool).into_iter().flat_map(Lines::accounts);
        let mut accounts = BTreeMap::from_iter(
            accounts.map(|(id, waiters)| (id, (waiters, Rank::FIRST, BTreeSet::new()))),
        );
        for candidate in &candidates {
            if let Some((.., pending)) = accounts.get_mut(&candidate.account) {
                pending.insert(Rank::of(candidate.lease));
            }
        }
        let mut all = Self {
            ledger,
            pool,
            ranked: Vec::new(),
            between: Vec::new(),
            blockages: BTreeMap::new(),
            last_of_line: HashMap::new(),
        };
        let mut round = Round::new(ledger, pool, candidates, room, now, order);
        loop {
            let next = round.next();
            let priority = |account: &AccountId| ledger.queues.get(&account.queue).priority;
            let older = accounts.iter_mut().filter_map(|(account, (waiters, from, pending))| {
                let earlier = match &next {
                    Some(next) if priority(account) <= priority(&next.account) => {
                        waiters.rank_at(next.turn)
                    }
                    _ => Rank::LAST,
                };
                let until = pending.first().map_or(earlier, |&it| it.min(earlier)).max(*from);
                let range = std::mem::replace(from, until)..until;
                waiters.all.range(range.clone()).next().map(|_| (*waiters, range))
            });
            all.between.push(older.collect());
            let Some(next) = next else { return all };
            let (id, rank, turn) = (next.lease.id, Rank::of(next.lease), next.turn);
            let blockage = Blockage {
                limited: round.limit_on(&next),
                held_back_for: round.held_back_for(&next),
                conflict: round.conflict(&next),
                will_preempt: ledger.has_victims(pool) && round.victims_needed(&next) > Some(0),
                gap: round.gap_for(&next),
                passive: !round.hold_back(&next),
            };
            all.blockages.insert(id, blockage);
            all.last_of_line.insert(Arc::as_ptr(&next.requirements), id);
            accounts.get_mut(&next.account).map(|(.., pending)| pending.remove(&rank));
            all.ranked.push(Ranked {
                id,
                rank,
                turn,
                requirements: next.requirements,
                reason: next.reason,
            });
        }
    }

    fn blockage(&self, id: Option<LeaseId>, requirements: &Arc<Requirements>) -> Option<&Blockage> {
        let own = id.and_then(|id| self.blockages.get(&id));
        own.or_else(|| self.blockages.get(self.last_of_line.get(&Arc::as_ptr(requirements))?))
    }

    /// Without an id, this describes any unranked waiter of the line.
    fn contender<'p>(
        &self,
        id: Option<LeaseId>,
        requirements: &'p Arc<Requirements>,
    ) -> Contender<'p> {
        let passive = self.blockage(id, requirements).is_some_and(|it| it.passive);
        Contender { usable: &requirements.usable, passive }
    }

    fn position_of(
        &self,
        lease: &Lease,
        requirements: &Arc<Requirements>,
    ) -> Option<QueuePosition> {
        let (id, rank) = (lease.id, Rank::of(lease));
        let (own, mut ahead) = (self.contender(Some(id), requirements), 0);
        let ranks = BTreeSet::from_iter(self.ranked.iter().map(|it| it.rank));
        for (step, ranges) in self.between.iter().enumerate() {
            let has_waiter = |(waiters, range): &&(&AccountWaiters, Range<Rank>)| {
                range.contains(&rank) && waiters.all.contains_key(&rank) && !ranks.contains(&rank)
            };
            let here = ranges.iter().find(has_waiter).map(|(waiters, _)| waiters.turn_of(rank));
            for (waiters, Range { start, end }) in ranges {
                let range =
                    *start..here.map_or(*end, |turn| waiters.rank_at(turn).clamp(*start, *end));
                let is_ahead = |of| self.contender(None, of).delays(own);
                for (_, line) in waiters.lines().filter(|(of, _)| is_ahead(of)) {
                    let ranked = ranks.range(range.clone()).filter(|rank| line.contains(rank));
                    ahead += line.range(range.clone()).count() - ranked.count();
                }
            }
            match self.ranked.get(step) {
                Some(next) if here.is_none() && next.id != id => {
                    let other = self.contender(Some(next.id), &next.requirements);
                    ahead += usize::from(other.delays(own));
                }
                _ if requirements.alternatives.is_empty() => return None,
                _ => {
                    let devices = self.devices(requirements);
                    return Some(self.describe(id, requirements, devices, step, ahead));
                }
            }
        }
        None
    }

    fn positions(&self) -> Vec<(LeaseId, QueuePosition)> {
        let (mut positions, mut counts) = (Vec::new(), BTreeMap::<Contender<'_>, usize>::new());
        let mut cache = BTreeMap::new();
        for (step, ranges) in self.between.iter().enumerate() {
            let waiters = ranges.iter().flat_map(|(waiters, range)| waiters.within(range.clone()));
            let mut waiters =
                Vec::from_iter(waiters.filter(|(_, id, _)| !self.blockages.contains_key(id)));
            waiters.sort_unstable_by_key(|&(turn, ..)| turn);
            waiters
                .extend(self.ranked.get(step).map(|next| (next.turn, next.id, &next.requirements)));
            for (_, id, requirements) in waiters {
                let own = self.contender(Some(id), requirements);
                let earlier = counts.iter().filter(|(other, _)| other.delays(own));
                let ahead = earlier.map(|(_, count)| count).sum();
                let devices = cache.entry(own.usable).or_insert_with(|| self.devices(requirements));
                positions.push((id, self.describe(id, requirements, devices.clone(), step, ahead)));
                *counts.entry(own).or_default() += 1;
            }
        }
        positions
    }

    fn devices(&self, Requirements { usable, .. }: &Requirements) -> DevicesAndHolders {
        let holders = usable.iter().flat_map(|&at| self.ledger.holders_in(self.pool, at));
        (usable.iter().copied().collect(), BTreeSet::from_iter(holders).into_iter().collect())
    }

    /// `step` is the number of ranked waiters that come before this one.
    fn describe(
        &self,
        id: LeaseId,
        requirements: &Arc<Requirements>,
        (usable, holders): DevicesAndHolders,
        step: usize,
        ahead: usize,
    ) -> QueuePosition {
        let own = self.contender(Some(id), requirements);
        let seniority = |id| self.ledger.get(id).map_or(id, Lease::seniority);
        let overtakes = |other: &&Ranked| {
            seniority(other.id) > seniority(id)
                && self.contender(Some(other.id), &other.requirements).delays(own)
        };
        let overtaker = self.ranked[..step.min(OVERTAKERS)].iter().find(overtakes);
        let overtaken = overtaker.map(|other| (other.id, other.reason.clone()));
        let Blockage { limited, held_back_for, conflict, will_preempt, gap, .. } =
            self.blockage(Some(id), requirements).cloned().unwrap_or_default();
        let position = ahead + 1;
        QueuePosition {
            position,
            holders,
            usable,
            limited,
            held_back_for,
            conflict,
            will_preempt,
            gap,
            overtaken,
        }
    }
}
