//! Jobs that wait for other jobs.

use hostler_core::{JobId, JobState, Refusal};
use hostler_engine::NodeState;
use hostler_engine::store::{BatchJob, Submission};
use hostler_linux::boot;

use crate::queue::Queue;
use crate::scheduler::Scheduler;

/// Whether a job, or any job of an array, has yet to end.
pub fn is_live(queue: &Queue, state: &NodeState, id: JobId) -> bool {
    queue.jobs_of(id).next().is_some()
        || state.ledger().get(id).is_some_and(|lease| lease.terms.job.is_none())
}

/// Says why a job or an array will never succeed, if that is certain.
pub fn failure(queue: &Queue, state: &NodeState, id: JobId) -> Result<Option<String>, Refusal> {
    if is_live(queue, state, id) && !queue.group(id).is_some_and(|group| group.has_failure) {
        return Ok(None);
    }
    let states = state.read(|store| store.job_states(id))?;
    let failed = states.iter().find(|&&(it, _)| it.is_over() && it != JobState::Succeeded);
    let how = match failed {
        None if states.is_empty() => "is no longer known",
        None => return Ok(None),
        Some((JobState::Cancelled, _)) => "was cancelled",
        Some((JobState::TimedOut, _)) => "reached its time limit",
        Some((JobState::Ended, _)) => "ended with an unknown exit status",
        Some(_) => "failed",
    };
    let is_array = states.iter().map(|(_, count)| count).sum::<u32>() > 1;
    Ok(Some(if is_array {
        format!("a job of array {id} {how}")
    } else {
        format!("job {id} {how}")
    }))
}

impl Scheduler {
    /// Drops the dependencies that are met, and cancels the jobs that have one which never will be.
    pub fn resolve_dependencies(&mut self, state: &mut NodeState) -> Result<(), Refusal> {
        let dependent = self.queue.groups().filter(|it| it.awaits_others() && !it.jobs.is_empty());
        // A job depends only on older ones, so one pass follows a whole chain.
        for id in Vec::from_iter(dependent.map(|group| group.submission.id)) {
            let Some(group) = self.queue.group(id) else { continue };
            let plan = &group.submission.plan;
            let mut failures = plan.after.iter().map(|&id| failure(&self.queue, state, id));
            if let Some(failure) = failures.find_map(Result::transpose).transpose()? {
                let reason = format!("it could start only after a success, but {failure}");
                let cancel = |job: &BatchJob| (cancelled(job, &reason), false);
                self.save(state, group.jobs.values().map(cancel).collect())?;
                continue;
            }
            let is_live = |id: &JobId| is_live(&self.queue, state, *id);
            if !plan.after.iter().chain(&plan.after_any).all(is_live) {
                let mut submission: Submission = group.submission.clone();
                submission.plan.after.retain(is_live);
                submission.plan.after_any.retain(is_live);
                state.write(|store| store.save_submission(&submission))?;
                if let Some(group) = self.queue.group_mut(id) {
                    group.submission = submission;
                }
            }
        }
        Ok(())
    }
}

/// For a job that has no lease.
pub fn cancelled(job: &BatchJob, reason: &str) -> BatchJob {
    let (reason, ended) = (Some(reason.into()), Some(boot::wall_clock()));
    BatchJob { state: JobState::Cancelled, reason, ended, ..job.clone() }
}
