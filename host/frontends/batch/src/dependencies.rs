//! Jobs that wait for other jobs.

use hostler_core::{JobId, JobState, Refusal};
use hostler_engine::NodeState;
use hostler_engine::store::BatchJob;
use hostler_linux::boot;

use crate::queue::{Group, Queue};

/// Whether a job, or any job of an array, has yet to end.
pub fn is_live(queue: &Queue, state: &NodeState, id: JobId) -> bool {
    queue.jobs_of(id).next().is_some() || is_lease_job(state, id)
}

/// Whether a job is live, and is a lease and no submitted job.
pub fn is_lease_job(state: &NodeState, id: JobId) -> bool {
    state.ledger().get(id).is_some_and(|lease| lease.terms.job.is_none())
}

/// Cancels the jobs that needed a job or an array to succeed, if it never will. If it has ended, the
/// others stop waiting for it.
pub fn review(queue: &mut Queue, state: &mut NodeState, awaited: JobId) -> Result<(), Refusal> {
    let mut doomed = Vec::new();
    if let Some(failure) = failure(state, awaited)? {
        let reason = format!("it could start only after a success, but {failure}");
        let needs_success = |group: &&Group| group.submission.plan.after.contains(&awaited);
        let groups = queue.dependents(awaited).filter(needs_success);
        doomed.extend(groups.flat_map(|it| it.jobs.values()).map(|job| cancelled(job, &reason)));
    }
    let has_ended = !is_live(queue, state, awaited);
    if has_ended || !doomed.is_empty() {
        state.write(|store| {
            store.save_batch_jobs(&doomed)?;
            if !has_ended {
                return Ok(());
            }
            let mut released = queue.dependents(awaited);
            released.try_for_each(|group| store.drop_dependency(&group.submission, awaited))
        })?;
    }
    queue.set_to_review(awaited, false);
    doomed.into_iter().for_each(|job| queue.put(job, false));
    if has_ended {
        queue.stop_awaiting(awaited);
    }
    Ok(())
}

/// Says why a job or an array will never succeed, if that is certain.
fn failure(state: &NodeState, id: JobId) -> Result<Option<String>, Refusal> {
    let Some((index, job_state)) = state.read(|store| store.first_failure(id))? else {
        let is_known = state.read(|store| store.has_job(id))?;
        return Ok((!is_known).then(|| format!("job {id} is no longer known")));
    };
    let how = match job_state {
        JobState::Cancelled => "was cancelled",
        JobState::TimedOut => "reached its time limit",
        JobState::Ended => "ended with an unknown exit status",
        _ => "failed",
    };
    let index = index.map(|index| format!("_{index}")).unwrap_or_default();
    Ok(Some(format!("job {id}{index} {how}")))
}

/// For a job that has no lease.
pub fn cancelled(job: &BatchJob, reason: &str) -> BatchJob {
    let (reason, ended) = (Some(reason.into()), Some(boot::wall_clock()));
    BatchJob { state: JobState::Cancelled, reason, ended, ..job.clone() }
}
