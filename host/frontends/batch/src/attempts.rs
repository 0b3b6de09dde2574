//! Decides what becomes of a job once its lease has closed.

use std::time::SystemTime;

use hostler_core::{JobState, Lease, Outcome};
use hostler_engine::store::BatchJob;

/// A job that itself makes devices fail must not be sent to every one of them.
const MOST_EXCUSED: u32 = 3;
/// How many leases in a row may end before the job's command starts.
const MOST_FALSE_STARTS: u32 = 3;

/// How a job's attempt ended, before any retry.
pub fn state_after(job: &BatchJob, lease: &Lease) -> JobState {
    let lease = as_reported(job, lease);
    match JobState::after(lease.ending().outcome, true, lease.exit) {
        // It may have saved its state and exited with 0, but its work is not done.
        JobState::Succeeded | JobState::Ended if job.reason.is_some() => JobState::Failed,
        JobState::Preempted if job.cancelled => JobState::Cancelled,
        state => state,
    }
}

/// Adds what the job's runner knows. The job may have exited while the daemon was down, and before
/// a reboot.
fn as_reported(job: &BatchJob, lease: &Lease) -> Lease {
    let has_exited = job.exit.is_some() && lease.outcome == Some(Outcome::Reboot);
    let outcome = if has_exited { Some(Outcome::Exited) } else { lease.outcome };
    Lease { exit: job.exit.or(lease.exit), outcome, ..lease.clone() }
}

/// For a job whose command may have started. `fault` describes a failed device of the lease.
pub fn after_attempt(
    job: &BatchJob,
    lease: &Lease,
    retries: u32,
    fault: Option<String>,
    now: SystemTime,
) -> BatchJob {
    let (state, reported) = (state_after(job, lease), as_reported(job, lease));
    let (ending, exit) = (reported.ending(), reported.exit);
    // After a reboot the devices' health says nothing about the job.
    let fault = fault.filter(|_| state == JobState::Failed && ending.outcome != Outcome::Reboot);
    let mut how = match &job.reason {
        _ if job.error.is_some() => "could not start".into(),
        Some(cause) if state == JobState::Failed => cause.clone(),
        _ => ending.to_string(),
    };
    if let Some(fault) = fault.as_ref().filter(|_| ending.outcome != Outcome::Evicted) {
        how += &format!(", and {fault}");
    }
    let is_excused = fault.is_some() && job.excused < MOST_EXCUSED;
    let has_retry = job.attempts - job.excused - job.preemptions <= retries;
    let is_preempted = state == JobState::Preempted;
    if is_preempted || (state == JobState::Failed && !job.cancelled && (is_excused || has_retry)) {
        return BatchJob {
            attempts: job.attempts,
            excused: job.excused + u32::from(is_excused),
            preemptions: job.preemptions + u32::from(is_preempted),
            priority: job.priority,
            front: job.front,
            place: lease.terms.place,
            lease: None,
            error: job.error.clone(),
            reason: Some(format!("attempt {} {how}", job.attempts)),
            ..BatchJob::new(job.id, job.submission, job.array_index, JobState::Waiting)
        };
    }
    let reason = if state == JobState::Cancelled { ending.of_job() } else { format!("it {how}") };
    BatchJob { state, exit, reason: Some(reason), ended: Some(now), ..job.clone() }
}

/// Whether a lease ended for a reason that would probably end the job's next lease too. That is
/// so for a lease that expired only if the runner had started a process for it.
pub fn is_false_start(lease: &Lease, was_launched: bool) -> bool {
    use Outcome::*;
    match lease.ending().outcome {
        Released | Withdrawn | Reboot | Evicted | Preempted => false,
        Expired => was_launched,
        _ => true,
    }
}

/// For a job whose command did not start. `false_starts` includes this lease, if it is one.
pub fn after_no_attempt(
    job: &BatchJob,
    lease: &Lease,
    false_starts: u32,
    now: SystemTime,
) -> BatchJob {
    let ending = lease.ending();
    let state = if job.cancelled || ending.outcome == Outcome::Released {
        JobState::Cancelled
    } else if false_starts >= MOST_FALSE_STARTS {
        JobState::Failed
    } else {
        // A lease that had devices keeps its id for the history.
        let keeps_id = lease.grant.is_none() && ending.outcome != Outcome::Reboot;
        return BatchJob {
            lease: keeps_id.then_some(lease.id),
            place: lease.terms.place,
            ..job.clone()
        };
    };
    let reason = match ending.outcome {
        Outcome::Expired if state == JobState::Failed => {
            "it could not start, because its folder or its output file does not answer".into()
        }
        _ => ending.of_job(),
    };
    BatchJob { state, reason: Some(reason), ended: Some(now), ..job.clone() }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use hostler_core::{Exit, Grant, LeaseId, Request, Terms, User};

    use super::*;

    fn closed(outcome: Outcome, exit: Option<Exit>) -> Lease {
        let user = User { uid: 1, name: "alice".into() };
        let lease = Lease::new(LeaseId(7), user, Request::default(), Terms::default(), UNIX_EPOCH);
        Lease { outcome: Some(outcome), exit, ..lease }
    }

    fn waiting() -> BatchJob {
        BatchJob::new(LeaseId(7), LeaseId(7), None, JobState::Waiting)
    }

    /// Runs a job whose attempts all end like `lease`, and returns its last state and its attempts.
    fn run_to_the_end(lease: &Lease, retries: u32, faults: u32) -> (JobState, u32) {
        let mut job = waiting();
        while !job.state.is_over() {
            let fault = (job.attempts < faults).then(|| "gpu 0 is unhealthy".into());
            let running = BatchJob { attempts: job.attempts + 1, reason: None, ..job };
            job = after_attempt(&running, lease, retries, fault, UNIX_EPOCH);
        }
        (job.state, job.attempts)
    }

    #[test]
    fn failed_job_is_retried_as_often_as_it_asks_and_once_more_for_each_failed_device() {
        let failure = closed(Outcome::Exited, Some(Exit::Code(1)));
        let attempts = [(0, 0), (2, 0), (0, 1), (2, 2), (1, 99)]
            .map(|(retries, faults)| run_to_the_end(&failure, retries, faults));
        assert_eq!(attempts, [1, 3, 2, 5, 2 + MOST_EXCUSED].map(|n| (JobState::Failed, n)));
    }

    #[test]
    fn job_that_did_not_fail_is_never_run_again() {
        for (lease, state) in [
            (closed(Outcome::Exited, Some(Exit::SUCCESS)), JobState::Succeeded),
            (closed(Outcome::Exited, None), JobState::Ended),
            (closed(Outcome::OutOfTime, Some(Exit::Signal(15))), JobState::TimedOut),
            (closed(Outcome::Released, Some(Exit::SUCCESS)), JobState::Cancelled),
        ] {
            assert_eq!(run_to_the_end(&lease, 5, 99), (state, 1));
        }
    }

    #[test]
    fn preempted_job_waits_again_in_its_place_and_uses_up_no_retry() {
        let mut preempted = closed(Outcome::Preempted, Some(Exit::SUCCESS));
        preempted.terms.place = Some(LeaseId(3));
        let running = BatchJob { attempts: 1, ..waiting() };
        let again = after_attempt(&running, &preempted, 0, None, UNIX_EPOCH);
        assert_eq!((again.state, again.place), (JobState::Waiting, Some(LeaseId(3))));

        let failure = closed(Outcome::Exited, Some(Exit::Code(1)));
        let second = BatchJob { attempts: 2, reason: None, ..again };
        let states =
            [0, 1].map(|retries| after_attempt(&second, &failure, retries, None, UNIX_EPOCH).state);
        assert_eq!(states, [JobState::Failed, JobState::Waiting]);

        let cancelled = BatchJob { cancelled: true, ..running };
        assert_eq!(
            after_attempt(&cancelled, &preempted, 0, None, UNIX_EPOCH).state,
            JobState::Cancelled
        );
    }

    #[test]
    fn reboot_uses_up_a_retry() {
        assert_eq!(run_to_the_end(&closed(Outcome::Reboot, None), 1, 99), (JobState::Failed, 2));
    }

    #[test]
    fn exit_before_a_reboot_counts_and_exit_because_of_one_does_not() {
        let exited = BatchJob { exit: Some(Exit::SUCCESS), ..waiting() };
        assert_eq!(state_after(&exited, &closed(Outcome::Reboot, None)), JobState::Succeeded);
        let cut_short = BatchJob { reason: Some("was ended by a shutdown".into()), ..waiting() };
        let lease = closed(Outcome::Exited, Some(Exit::SUCCESS));
        assert_eq!(state_after(&cut_short, &lease), JobState::Failed);
    }

    #[test]
    fn job_that_is_cancelled_while_it_fails_is_not_retried() {
        let job = BatchJob { attempts: 1, cancelled: true, ..waiting() };
        let lease = closed(Outcome::Exited, Some(Exit::Code(1)));
        assert_eq!(after_attempt(&job, &lease, 5, None, UNIX_EPOCH).state, JobState::Failed);
    }

    #[test]
    fn withdrawn_job_keeps_its_lease_id_unless_its_lease_had_devices() {
        let mut lease = closed(Outcome::Withdrawn, None);
        assert_eq!(after_no_attempt(&waiting(), &lease, 0, UNIX_EPOCH), waiting());
        lease.grant = Some(Grant::of(Vec::new(), String::new(), UNIX_EPOCH));
        assert_eq!(after_no_attempt(&waiting(), &lease, 0, UNIX_EPOCH).lease, None);
    }

    #[test]
    fn job_that_never_gets_as_far_as_its_command_fails() {
        let lease = closed(Outcome::Failed, None);
        let states = [2, 3].map(|n| after_no_attempt(&waiting(), &lease, n, UNIX_EPOCH).state);
        assert_eq!(states, [JobState::Waiting, JobState::Failed]);
    }
}
