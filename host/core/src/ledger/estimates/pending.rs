//! The waiters that a simulation has yet to copy into its ledger.
//!
//! The scheduler looks at only the first few of each line of equal requests. Copying no more than
//! those keeps a simulation's cost independent of the length of the lines.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::ledger::lines::{OLDEST, line_key};
use crate::ledger::{LaterJobs, Ledger};
use crate::{Lease, LeaseId, Terms};

/// How many waiters the simulation's ledger has at most.
const MOST_COPIED: usize = 1024;

/// One account's equal requests.
#[derive(Default)]
pub(super) struct Line<'a> {
    /// Those that have not been copied, newest first. Each comes with a lease that it equals.
    pub rest: Vec<(LeaseId, &'a Lease)>,
    /// Those that wait in the simulation's ledger.
    pub copied: BTreeSet<LeaseId>,
    at_once: Option<u32>,
    /// With `at_once`: the array's leases that have not ended.
    pub array: BTreeSet<LeaseId>,
}

impl Line<'_> {
    fn next(&self) -> Option<LeaseId> {
        let has_room = self.copied.len() < OLDEST
            && self.at_once.is_none_or(|most| self.array.len() < most as usize);
        if has_room { self.rest.last().map(|&(id, _)| id) } else { None }
    }
}

#[derive(Default)]
pub(super) struct Pending<'a> {
    pub lines: Vec<Line<'a>>,
    /// The lines whose next waiter may be copied, by that waiter's id.
    ready: BTreeSet<(LeaseId, usize)>,
    /// The line of each copied waiter.
    line_of: BTreeMap<LeaseId, usize>,
    /// The line whose `array` has a lease.
    array_of: BTreeMap<LeaseId, usize>,
    uncopied: usize,
}

impl<'a> Pending<'a> {
    pub fn new(ledger: &'a Ledger, later: &'a [LaterJobs]) -> Self {
        let (mut pending, mut equal) = (Self::default(), BTreeMap::<_, Line<'a>>::new());
        let urgency = |it: &Lease| (it.terms.front, it.terms.priority);
        let key = |it: &Lease| (it.within, ledger.account(it), line_key(it), urgency(it));
        for (_, waiters) in ledger.lines.values().flat_map(|lines| lines.accounts()) {
            for (_, ranks) in waiters.lines() {
                let leases = Vec::from_iter(ranks.iter().filter_map(|it| ledger.get(it.id)));
                for leases in leases.chunk_by(|one, other| urgency(one) == urgency(other)) {
                    let line = equal.entry(key(leases[0])).or_default();
                    line.rest.extend(leases.iter().map(|&lease| (lease.id, lease)));
                }
            }
        }
        for (lease, _) in ledger.nominations() {
            pending.lines.push(Line { rest: vec![(lease.id, lease)], ..Line::default() });
        }
        for LaterJobs { like, ids, at_once, array } in later {
            let jobs = ids.iter().filter(|&&id| ledger.get(id).is_none()).map(|&id| (id, like));
            if at_once.is_none() {
                equal.entry(key(like)).or_default().rest.extend(jobs);
                continue;
            }
            // A stranded lease is never copied, so it would hide why the others wait.
            let counts = |it: &Lease| it.grant.is_some() || ledger.could_serve(it);
            let live = array.iter().copied().filter(|&id| ledger.get(id).is_some_and(counts));
            let (array, at) = (BTreeSet::from_iter(live), pending.lines.len());
            pending.array_of.extend(array.iter().map(|&id| (id, at)));
            let (rest, copied) = (jobs.collect(), BTreeSet::new());
            pending.lines.push(Line { rest, copied, at_once: *at_once, array });
        }
        pending.lines.extend(equal.into_values());
        for at in 0..pending.lines.len() {
            let age = |id, like: &Lease| if id == like.id { like.seniority() } else { id };
            pending.lines[at].rest.sort_unstable_by_key(|&(id, like)| Reverse(age(id, like)));
            pending.uncopied += pending.lines[at].rest.len();
            pending.recheck(at);
        }
        pending
    }

    /// The oldest waiter that the scheduler could look at, and that has not been copied.
    pub fn next(&mut self) -> Option<Lease> {
        if self.line_of.len() >= MOST_COPIED {
            return None;
        }
        let (_, at) = self.ready.pop_first()?;
        let line = &mut self.lines[at];
        let (id, like) = line.rest.pop()?;
        self.uncopied -= 1;
        line.copied.insert(id);
        self.line_of.insert(id, at);
        if line.at_once.is_some() {
            line.array.insert(id);
            self.array_of.insert(id, at);
        }
        self.recheck(at);
        let mut waiter = Lease { id, ..copy(like) };
        if id != like.id {
            (waiter.terms.job, waiter.terms.place) = (Some(id), None);
        }
        Some(waiter)
    }

    pub fn is_empty(&self) -> bool {
        self.line_of.is_empty() && self.uncopied == 0
    }

    pub fn stops_waiting(&mut self, id: LeaseId) {
        if let Some(at) = self.line_of.remove(&id) {
            self.lines[at].copied.remove(&id);
            self.recheck(at);
        }
    }

    pub fn ends(&mut self, id: LeaseId) {
        self.stops_waiting(id);
        if let Some(at) = self.array_of.remove(&id) {
            self.lines[at].array.remove(&id);
            self.recheck(at);
        }
    }

    fn recheck(&mut self, at: usize) {
        self.ready.extend(self.lines[at].next().map(|id| (id, at)));
    }
}

/// What the scheduler needs of a lease. A command line can be long.
pub(super) fn copy(lease: &Lease) -> Lease {
    let terms = Terms {
        queue: lease.terms.queue.clone(),
        time: lease.terms.time,
        placement: lease.terms.placement.clone(),
        workload: lease.terms.workload.clone(),
        job: lease.terms.job,
        priority: lease.terms.priority,
        front: lease.terms.front,
        place: lease.terms.place,
        preemptible: lease.terms.preemptible,
        signal: lease.terms.signal,
        name: lease.terms.name.clone(),
        groups: lease.terms.groups.clone(),
        ..Terms::default()
    };
    Lease {
        kind: lease.kind.clone(),
        within: lease.within,
        wait_deadline: lease.wait_deadline,
        nomination: lease.nomination.clone(),
        grant: lease.grant.clone(),
        outcome: lease.outcome,
        ..Lease::new(lease.id, lease.user.clone(), lease.request.clone(), terms, lease.created)
    }
}
