//! Indexes the waiters of one pool, so that the cost of finding the next does not depend on how
//! many wait. An account's equal requests form a line, and mostly only its head is considered.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::alternatives::Alternative;
use crate::{Lease, LeaseId, Quantities, Request};

/// How many of an account's oldest waiters are considered, whatever they want.
pub(super) const OLDEST: usize = 4;
/// Of how many of an account's lines the head is considered, oldest first.
const HEADS: usize = 16;
/// How many further heads are considered, if they fit on the free devices.
const FITTING_HEADS: usize = 4;

/// One user in one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AccountId {
    pub queue: Arc<str>,
    pub uid: u32,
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

    pub fn fits(&self, room: &impl Fn(usize) -> u32) -> bool {
        self.alternatives.iter().any(|alternative| alternative.fits(room))
    }
}

#[derive(Debug, Default)]
pub(super) struct Lines(BTreeMap<AccountId, AccountWaiters>);

/// The waiters of one account that could be served.
#[derive(Debug, Default)]
pub(super) struct AccountWaiters {
    pub all: BTreeMap<LeaseId, Arc<Requirements>>,
    /// Equal requests wait in one line.
    lines: BTreeMap<LineKey, BTreeSet<LeaseId>>,
    /// The first of each line.
    heads: BTreeSet<LeaseId>,
}

type LineKey = (Request, Option<Duration>);

fn line_key(lease: &Lease) -> LineKey {
    (lease.request.clone(), lease.terms.time)
}

impl Lines {
    pub fn accounts(&self) -> impl Iterator<Item = (&AccountId, &AccountWaiters)> {
        self.0.iter()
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
        let waiters = self.0.entry(account).or_default();
        let line = waiters.lines.entry(line_key(lease)).or_default();
        line.first().map(|head| waiters.heads.remove(head));
        line.insert(lease.id);
        waiters.heads.extend(line.first());
        waiters.all.insert(lease.id, requirements);
    }

    pub fn leave(&mut self, account: &AccountId, lease: &Lease) {
        let Some(waiters) = self.0.get_mut(account) else { return };
        let line_key = line_key(lease);
        waiters.all.remove(&lease.id);
        waiters.heads.remove(&lease.id);
        if let Some(line) = waiters.lines.get_mut(&line_key) {
            line.remove(&lease.id);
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
    pub fn lines(&self) -> impl Iterator<Item = (&Arc<Requirements>, &BTreeSet<LeaseId>)> {
        self.lines.values().filter_map(|line| Some((self.all.get(line.first()?)?, line)))
    }

    /// The few waiters that may go next, oldest first.
    pub fn window(
        &self,
        fits: impl Fn(&Requirements) -> bool,
    ) -> impl Iterator<Item = (LeaseId, &Arc<Requirements>)> {
        let last_oldest = self.all.keys().nth(OLDEST - 1);
        let is_later = move |id: &&LeaseId| last_oldest.is_some_and(|last| *id > last);
        let entry = |id| self.all.get_key_value(id);
        let first = self.heads.iter().take(HEADS).filter(is_later).filter_map(entry);
        let rest = self.heads.iter().skip(HEADS).filter_map(entry);
        let heads = first.chain(rest.filter(move |(_, it)| fits(it)).take(FITTING_HEADS));
        self.all.iter().take(OLDEST).chain(heads).map(|(&id, requirements)| (id, requirements))
    }
}
