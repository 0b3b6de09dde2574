//! Keeps most of a long queue out of the ledger, where a waiter costs kilobytes.
//!
//! The scheduler looks no further than the first few of a user's equal requests. The others wait
//! here as bare ids, and each enters the ledger, in its own place, when one of those few has left.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hostler_core::{LeaseId, Situation};

use super::workload::Job;

/// Equal requests of one user.
#[derive(Default)]
struct Line {
    in_ledger: BTreeSet<LeaseId>,
    deferred: VecDeque<LeaseId>,
}

pub struct Backlog {
    lines: BTreeMap<(u32, u32, Option<Duration>), Line>,
    in_ledger: usize,
    /// How many of a line the ledger keeps.
    kept: usize,
}

impl Backlog {
    /// A job with a priority uses the turns of its user's other waiters, however far back those are.
    /// So if any job has one, the ledger keeps every waiter.
    pub fn new(has_priorities: bool) -> Self {
        let kept = if has_priorities { usize::MAX } else { Situation::MOST_EQUAL_WAITERS };
        Self { lines: BTreeMap::new(), in_ledger: 0, kept }
    }

    /// How many waiters the ledger has.
    pub fn in_ledger(&self) -> usize {
        self.in_ledger
    }

    /// Adds a new waiter, and returns whether the ledger must keep it.
    pub fn join(&mut self, id: LeaseId, job: &Job) -> bool {
        let line = self.lines.entry((job.user, job.template, job.limit)).or_default();
        let is_needed = line.in_ledger.len() < self.kept;
        if is_needed {
            line.in_ledger.insert(id);
            self.in_ledger += 1;
        } else {
            line.deferred.push_back(id);
        }
        is_needed
    }

    /// Removes a waiter that has been served, and returns the one that must now enter the ledger.
    pub fn leave(&mut self, id: LeaseId, job: &Job) -> Option<LeaseId> {
        let key = (job.user, job.template, job.limit);
        let line = self.lines.get_mut(&key)?;
        if !line.in_ledger.remove(&id) {
            return None;
        }
        let next = line.deferred.pop_front();
        line.in_ledger.extend(next);
        self.in_ledger -= usize::from(next.is_none());
        if line.in_ledger.is_empty() {
            self.lines.remove(&key);
        }
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ledger_has_the_first_few_of_each_line_and_gets_the_rest_in_order() {
        let job = |user| Job {
            user,
            template: 0,
            arrives: Duration::ZERO,
            runs: Duration::ZERO,
            limit: None,
        };
        let (mut backlog, ann, bob) = (Backlog::new(false), job(0), job(1));
        let kept = Vec::from_iter((0..7).filter(|&id| backlog.join(LeaseId(id), &ann)));
        assert_eq!(kept, [0, 1, 2, 3]);
        assert!(backlog.join(LeaseId(7), &bob));
        assert_eq!(backlog.in_ledger(), 5);

        // A lease that was nominated leaves a second time when it is granted.
        let next = [2, 2, 0, 4, 1].map(|id| backlog.leave(LeaseId(id), &ann).map(|it| it.0));
        assert_eq!(next, [Some(4), None, Some(5), Some(6), None]);
        assert_eq!(backlog.in_ledger(), 4);
    }
}
