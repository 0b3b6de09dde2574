//! The waiters of one pool, kept so that finding the next does not depend on how many wait.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::ways::Way;
use crate::{Lease, LeaseId, Quantities, Request};

/// How many of an account's oldest waiters are looked at, whatever they want.
const OLDEST: usize = 4;
/// And of how many different requests the oldest.
const KINDS: usize = 16;
/// And of how many more, if the free devices would do for them.
const HOPEFUL: usize = 4;

/// One user in one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AccountId {
    pub queue: Arc<str>,
    pub uid: u32,
}

/// What a request could get once everything is free.
#[derive(Debug)]
pub(super) struct Prospect {
    /// Empty for a waiter whose devices have gone, which therefore holds up nobody.
    pub ways: Vec<Way>,
    pub reach: BTreeSet<usize>,
    /// What a policy is told that it wants.
    pub wants: Arc<Quantities>,
}

impl Prospect {
    pub fn new(ways: Vec<Way>) -> Arc<Self> {
        let wants = Arc::new(ways.first().map(|way| way.wants.quantities()).unwrap_or_default());
        Arc::new(Self { wants, reach: ways.iter().flat_map(Way::reach).collect(), ways })
    }

    pub fn fits(&self, room: &impl Fn(usize) -> u32) -> bool {
        self.ways.iter().any(|way| way.fits(room))
    }
}

#[derive(Debug, Default)]
pub(super) struct Lines(BTreeMap<AccountId, Waiting>);

/// Those of one account that could be served.
#[derive(Debug, Default)]
pub(super) struct Waiting {
    pub all: BTreeMap<LeaseId, Arc<Prospect>>,
    /// Equal requests wait in one line.
    lines: BTreeMap<Kind, BTreeSet<LeaseId>>,
    /// The first of each line.
    heads: BTreeSet<LeaseId>,
}

type Kind = (Request, Option<Duration>);

fn kind(lease: &Lease) -> Kind {
    (lease.request.clone(), lease.terms.time)
}

impl Lines {
    pub fn accounts(&self) -> impl Iterator<Item = (&AccountId, &Waiting)> {
        self.0.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// That of an equal request, if one waits.
    pub fn prospect(&self, account: &AccountId, lease: &Lease) -> Option<Arc<Prospect>> {
        let waiting = self.0.get(account)?;
        waiting.all.get(waiting.lines.get(&kind(lease))?.first()?).cloned()
    }

    pub fn join(&mut self, account: AccountId, lease: &Lease, prospect: Arc<Prospect>) {
        let waiting = self.0.entry(account).or_default();
        let line = waiting.lines.entry(kind(lease)).or_default();
        line.first().map(|head| waiting.heads.remove(head));
        line.insert(lease.id);
        waiting.heads.extend(line.first());
        waiting.all.insert(lease.id, prospect);
    }

    pub fn leave(&mut self, account: &AccountId, lease: &Lease) {
        let Some(waiting) = self.0.get_mut(account) else { return };
        let kind = kind(lease);
        waiting.all.remove(&lease.id);
        waiting.heads.remove(&lease.id);
        if let Some(line) = waiting.lines.get_mut(&kind) {
            line.remove(&lease.id);
            waiting.heads.extend(line.first());
            if line.is_empty() {
                waiting.lines.remove(&kind);
            }
        }
        if waiting.all.is_empty() {
            self.0.remove(account);
        }
    }
}

impl Waiting {
    pub fn lines(&self) -> impl Iterator<Item = (&Arc<Prospect>, &BTreeSet<LeaseId>)> {
        self.lines.values().filter_map(|line| Some((self.all.get(line.first()?)?, line)))
    }

    /// The few that may go next, oldest first.
    pub fn window(
        &self,
        fits: impl Fn(&Prospect) -> bool,
    ) -> impl Iterator<Item = (LeaseId, &Arc<Prospect>)> {
        let last = self.all.keys().nth(OLDEST - 1);
        let entry = |id| self.all.get_key_value(id);
        let later =
            self.heads.iter().take(KINDS).filter(move |&id| last.is_some_and(|last| id > last));
        let rest = self.heads.iter().skip(KINDS).filter_map(entry);
        let heads =
            later.filter_map(entry).chain(rest.filter(move |(_, it)| fits(it)).take(HOPEFUL));
        self.all.iter().take(OLDEST).chain(heads).map(|(&id, prospect)| (id, prospect))
    }
}
