//! Gives the next jobs their leases.

use std::collections::BTreeMap;

use hostler_core::{Code, Input, JobId, LeaseId, LeaseState, Refusal};
use hostler_engine::{NodeState, clock};

use super::Scheduler;
use crate::queue::{Group, Line};

/// How many equal jobs of one user wait as leases. That is enough for the ledger to fill devices
/// that become free together, and it keeps a large array from costing a lease for each job.
const WAITING_LEASES: usize = 8;
/// How many leases one pass makes, so that requests are answered in between.
const LEASED_AT_ONCE: usize = 32;

impl Scheduler {
    /// Gives the oldest jobs that may have one a lease. Returns true if it has stopped early.
    pub(super) fn lease_next(&mut self, state: &mut NodeState) -> Result<bool, Refusal> {
        let mut waiting = BTreeMap::<Line, usize>::new();
        for (group, job) in self.queue.leased() {
            let lease_state = job.lease.and_then(|id| state.ledger().state(id));
            *waiting.entry(group.line.clone()).or_default() +=
                usize::from(lease_state == Some(LeaseState::Waiting));
        }
        for _ in 0..LEASED_AT_ONCE {
            let has_room = |line: &Line| {
                // Submitted jobs leave half of a user's leases for `hostler run`.
                state.ledger().count_for(line.0) < state.settings.leases.per_user.div_ceil(2)
                    && waiting.get(line).is_none_or(|&count| count < WAITING_LEASES)
                    && !self.refusals.contains_key(line)
                    && self.runners.keys().any(|runner| runner.0 == line.0)
            };
            let may_start =
                |it: &&Group| !it.is_at_its_limit() && self.runners.contains_key(&it.runner);
            let lines = self.queue.startable().filter(|(line, _)| has_room(line));
            let firsts = lines.filter_map(|(_, mut groups)| groups.find(may_start));
            let Some(group) = firsts.min_by_key(|group| group.submission.id) else {
                return Ok(false);
            };
            let line = group.line.clone();
            let lease = self.lease_first(state, group.submission.id)?;
            if lease.and_then(|id| state.ledger().state(id)) == Some(LeaseState::Waiting) {
                *waiting.entry(line).or_default() += 1;
            }
        }
        Ok(true)
    }

    /// Makes a lease for the first ready job of a group, or notes why the node refuses one.
    fn lease_first(
        &mut self,
        state: &mut NodeState,
        group: JobId,
    ) -> Result<Option<LeaseId>, Refusal> {
        let first = self.queue.group(group).and_then(|it| self.queue.job(*it.ready.first()?));
        let Some((found, job)) = first else { return Ok(None) };
        let (mut job, id) = (job.clone(), job.lease.unwrap_or_else(|| state.next_id()));
        let (lease, line) = (found.submission.lease(job.id, id, clock::now()), found.line.clone());
        if job.lease.replace(id).is_none() {
            self.save(state, vec![(job.clone(), false)])?;
            state.reserve_ids_through(id);
        }
        match state.handle(Input::Submit { lease, wait: true }) {
            Ok(()) => self.queue.put(job, true),
            Err(refusal) if refusal.code == Code::Failed => return Err(refusal),
            Err(refusal) => {
                self.refusals.insert(line, refusal.error);
                return Ok(None);
            }
        }
        Ok(Some(id))
    }
}
