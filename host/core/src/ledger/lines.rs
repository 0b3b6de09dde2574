//! Indexes the waiters of one pool, so that the cost of finding the next does not depend on how
//! many wait. An account's equal requests form a line, and mostly only its head is considered.
//!
//! Each waiter brings a turn, and an account's waiters use its turns in the order of their
//! priorities. A user's priority therefore never changes how many turns come before another user's.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::alternatives::Alternative;
use crate::{Lease, LeaseId, Quantities, Request, Situation};

/// How many of an account's first waiters are considered, whatever they want.
pub(super) const OLDEST: usize = Situation::MOST_EQUAL_WAITERS;
/// Of how many of an account's lines the head is considered, in the account's order.
const HEADS: usize = 16;
/// How many further heads are considered, if they fit on the free devices.
const FITTING_HEADS: usize = 4;

/// One user in one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AccountId {
    pub queue: Arc<str>,
    pub uid: u32,
}

/// A place in the queue. The lowest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn {
    pub place: LeaseId,
    /// The waiter that brought it.
    pub owner: LeaseId,
}

impl Turn {
    pub const LAST: Self = Self { place: LeaseId(u64::MAX), owner: LeaseId(u64::MAX) };

    pub fn of(lease: &Lease) -> Self {
        Self { place: lease.terms.place.unwrap_or(lease.seniority()), owner: lease.id }
    }
}

/// Orders the waiters of one account. The lowest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    urgency: Reverse<(bool, i32)>,
    seniority: LeaseId,
    pub id: LeaseId,
}

impl Rank {
    pub const FIRST: Self =
        Self { urgency: Reverse((true, i32::MAX)), seniority: LeaseId(0), id: LeaseId(0) };
    pub const LAST: Self = Self {
        urgency: Reverse((false, i32::MIN)),
        seniority: LeaseId(u64::MAX),
        id: LeaseId(u64::MAX),
    };

    pub fn of(lease: &Lease) -> Self {
        let urgency = Reverse((lease.terms.front, lease.terms.priority));
        Self { urgency, seniority: lease.seniority(), id: lease.id }
    }

    /// The rank of a waiter that has no priority and has traded with nobody.
    fn plain(turn: Turn) -> Self {
        Self { urgency: Reverse((false, 0)), seniority: turn.place, id: turn.owner }
    }

    fn plain_turn(self) -> Turn {
        Turn { place: self.seniority, owner: self.id }
    }
}

/// What a request needs of the node, worked out as if every device were free.
#[derive(Debug)]
pub(super) struct Requirements {
    /// Empty for a waiter whose devices have gone, which therefore holds up nobody.
    pub alternatives: Vec<Alternative>,
    /// The positions of the devices that any alternative could use.
    pub usable: BTreeSet<usize>,
    /// What a policy is told that it wants.
    pub wants: Arc<Quantities>,
}

impl Requirements {
    pub fn new(alternatives: Vec<Alternative>) -> Arc<Self> {
        let wants = alternatives.first().map(|it| it.wants.quantities()).unwrap_or_default();
        let usable = alternatives.iter().flat_map(Alternative::usable).collect();
        Arc::new(Self { alternatives, usable, wants: Arc::new(wants) })
    }

    /// Whether a change of a card could meet it.
    pub fn needs_change(&self) -> bool {
        self.alternatives.iter().any(Alternative::needs_change)
    }

    pub fn fits(&self, room: &impl Fn(usize) -> u32) -> bool {
        self.alternatives.iter().any(|alternative| alternative.fits(room))
    }
}

/// A copy shares each account's waiters with its original, until those change.
#[derive(Clone, Debug, Default)]
pub(super) struct Lines(BTreeMap<AccountId, Arc<AccountWaiters>>);

/// The waiters of one account that could be served.
#[derive(Clone, Debug, Default)]
pub(super) struct AccountWaiters {
    pub all: BTreeMap<Rank, Arc<Requirements>>,
    /// Equal requests wait in one line.
    lines: BTreeMap<LineKey, BTreeSet<Rank>>,
    /// The first of each line.
    heads: BTreeSet<Rank>,
    turns: BTreeSet<Turn>,
    /// The waiters that have a priority or have traded places. Without any, each uses its own turn.
    reordered: BTreeSet<LeaseId>,
}

/// A waiter's request, its time limit, and whether it is a preemptible job or a reservation.
pub(super) type LineKey = (Request, Option<Duration>, [bool; 2]);

pub(super) fn line_key(lease: &Lease) -> LineKey {
    (lease.request.clone(), lease.terms.time, [lease.terms.preemptible, lease.is_reservation()])
}

impl Lines {
    pub fn accounts(&self) -> impl Iterator<Item = (&AccountId, &AccountWaiters)> {
        self.0.iter().map(|(account, waiters)| (account, waiters.as_ref()))
    }

    pub fn of(&self, account: &AccountId) -> Option<&AccountWaiters> {
        self.0.get(account).map(Arc::as_ref)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The requirements of an equal request, if one waits.
    pub fn requirements(&self, account: &AccountId, lease: &Lease) -> Option<Arc<Requirements>> {
        let waiters = self.0.get(account)?;
        waiters.all.get(waiters.lines.get(&line_key(lease))?.first()?).cloned()
    }

    pub fn join(&mut self, account: AccountId, lease: &Lease, requirements: Arc<Requirements>) {
        let (waiters, rank, turn) =
            (Arc::make_mut(self.0.entry(account).or_default()), Rank::of(lease), Turn::of(lease));
        let line = waiters.lines.entry(line_key(lease)).or_default();
        line.first().map(|head| waiters.heads.remove(head));
        line.insert(rank);
        waiters.heads.extend(line.first());
        waiters.all.insert(rank, requirements);
        waiters.turns.insert(turn);
        waiters.reordered.extend((rank != Rank::plain(turn)).then_some(lease.id));
    }

    pub fn leave(&mut self, account: &AccountId, lease: &Lease) {
        let Some(waiters) = self.0.get_mut(account).map(Arc::make_mut) else { return };
        let (line_key, rank) = (line_key(lease), Rank::of(lease));
        waiters.all.remove(&rank);
        waiters.heads.remove(&rank);
        waiters.turns.remove(&Turn::of(lease));
        waiters.reordered.remove(&lease.id);
        if let Some(line) = waiters.lines.get_mut(&line_key) {
            line.remove(&rank);
            waiters.heads.extend(line.first());
            if line.is_empty() {
                waiters.lines.remove(&line_key);
            }
        }
        if waiters.all.is_empty() {
            self.0.remove(account);
        }
    }
}

impl AccountWaiters {
    pub fn lines(&self) -> impl Iterator<Item = (&Arc<Requirements>, &BTreeSet<Rank>)> {
        self.lines.values().filter_map(|line| Some((self.all.get(line.first()?)?, line)))
    }

    /// The few waiters that may go next, in the account's order.
    pub fn window(
        &self,
        fits: impl Fn(&Requirements) -> bool,
    ) -> impl Iterator<Item = (Rank, &Arc<Requirements>)> {
        let last_oldest = self.all.keys().nth(OLDEST - 1);
        let is_later = move |rank: &&Rank| last_oldest.is_some_and(|last| *rank > last);
        let entry = |rank| self.all.get_key_value(rank);
        let first = self.heads.iter().take(HEADS).filter(is_later).filter_map(entry);
        let rest = self.heads.iter().skip(HEADS).filter_map(entry);
        let heads = first.chain(rest.filter(move |(_, it)| fits(it)).take(FITTING_HEADS));
        self.all.iter().take(OLDEST).chain(heads).map(|(&rank, it)| (rank, it))
    }

    /// The turn that a waiter of this account would use now.
    pub fn turn_of(&self, rank: Rank) -> Turn {
        if self.reordered.is_empty() {
            return rank.plain_turn();
        }
        self.turns.iter().nth(self.all.range(..rank).count()).copied().unwrap_or(Turn::LAST)
    }

    /// The waiters within a range of ranks, each with the turn that it would use.
    pub fn within(
        &self,
        ranks: Range<Rank>,
    ) -> impl Iterator<Item = (Turn, LeaseId, &Arc<Requirements>)> {
        let turns = self.turns.range(self.turn_of(ranks.start)..);
        turns.zip(self.all.range(ranks)).map(|(&turn, (rank, it))| (turn, rank.id, it))
    }

    /// The rank below which the waiters have an earlier turn than this one.
    pub fn rank_at(&self, turn: Turn) -> Rank {
        if self.reordered.is_empty() {
            return Rank::plain(turn);
        }
        self.all.keys().nth(self.turns.range(..turn).count()).copied().unwrap_or(Rank::LAST)
    }
}
