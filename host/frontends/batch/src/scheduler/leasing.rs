//! Gives the next jobs their leases.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hostler_core::{Applicant, ApplicationKind, Code, Input, LeaseId, LeaseState, Refusal};
use hostler_engine::store::BatchJob;
use hostler_engine::{NodeState, clock};

use super::Scheduler;
use crate::queue::{Group, Line, Rank};

/// A job gets a lease only while fewer equal jobs of its user than this wait ahead of it. That is
/// enough for the ledger to fill devices that become free together, and it keeps a large array from
/// costing a lease for each job.
const WAITING_LEASES: usize = 8;
/// How many leases one pass makes, so that requests are answered in between.
const LEASED_AT_ONCE: usize = 32;
/// An admission plugin may change its mind with time alone, so it is asked again after this.
const READMIT_AFTER: Duration = Duration::from_secs(5);

impl Scheduler {
    /// Gives the first jobs that may have one a lease. Returns true if it has stopped early.
    pub(super) fn lease_next(&mut self, state: &mut NodeState) -> Result<bool, Refusal> {
        if self.readmit.take_if(|due| *due <= Instant::now()).is_some() {
            self.refusals.clear();
        }
        let mut waiting = BTreeMap::<Line, Vec<Rank>>::new();
        for (group, job) in self.queue.leased().filter(|(_, job)| is_in_line(state, job.lease)) {
            waiting.entry(group.line.clone()).or_default().push(Rank::of(job));
        }
        for _ in 0..LEASED_AT_ONCE {
            let is_open = |line: &Line| {
                // Submitted jobs leave half of a user's leases for `hostler run`.
                state.ledger().count_for(line.0) < state.settings.leases.per_user.div_ceil(2)
                    && !self.refusals.contains_key(line)
                    && self.runners.keys().any(|runner| runner.0 == line.0)
            };
            let is_near = |(group, job): &(&Group, &BatchJob)| {
                let equal = waiting.get(&group.line).into_iter().flatten();
                equal.filter(|&&other| other < Rank::of(job)).count() < WAITING_LEASES
            };
            let may_start = |(group, _): &(&Group, &BatchJob)| {
                !group.is_at_its_limit() && self.runners.contains_key(&group.runner)
            };
            let lines = self.queue.startable().filter(|(line, _)| is_open(line));
            let firsts = lines.filter_map(|(_, jobs)| jobs.take_while(is_near).find(may_start));
            let Some((group, job)) = firsts.min_by_key(|(_, job)| Rank::of(job)) else {
                return Ok(false);
            };
            let (line, rank) = (group.line.clone(), Rank::of(job));
            let lease = self.lease(state, job.clone())?;
            if is_in_line(state, lease) {
                waiting.entry(line).or_default().push(rank);
            }
        }
        Ok(true)
    }

    /// Makes a lease for a job, or notes why the node refuses one.
    fn lease(
        &mut self,
        state: &mut NodeState,
        mut job: BatchJob,
    ) -> Result<Option<LeaseId>, Refusal> {
        let Some(group) = self.queue.group(job.submission) else { return Ok(None) };
        let id = job.lease.unwrap_or_else(|| state.next_id());
        let (mut lease, line) =
            (group.submission.lease(&job, id, clock::now()), group.line.clone());
        let applicant = Applicant::new(ApplicationKind::Attempt, group.submission.plan.admin);
        if let Err(refusal) = state.judge(&mut lease, applicant) {
            self.refusals.insert(line, refusal.error);
            self.readmit.get_or_insert_with(|| Instant::now() + READMIT_AFTER);
            return Ok(None);
        }
        if job.lease.replace(id).is_none() {
            self.save(state, vec![(job.clone(), false)])?;
            state.reserve_ids_through(id);
        }
        let is_narrowed = !lease.terms.admission.is_empty();
        match state.handle(Input::Submit { lease, wait: true }) {
            Ok(()) => self.queue.put(job, true),
            Err(refusal) if refusal.code == Code::Failed => return Err(refusal),
            Err(refusal) => {
                self.refusals.insert(line, refusal.error);
                if is_narrowed {
                    self.readmit.get_or_insert_with(|| Instant::now() + READMIT_AFTER);
                }
                return Ok(None);
            }
        }
        Ok(Some(id))
    }
}

/// A lease that waits only for the jobs that it has preempted is as good as granted.
fn is_in_line(state: &NodeState, lease: Option<LeaseId>) -> bool {
    let lease = lease.and_then(|id| state.ledger().get(id));
    lease.is_some_and(|it| it.state() == LeaseState::Waiting && it.nomination.is_none())
}
