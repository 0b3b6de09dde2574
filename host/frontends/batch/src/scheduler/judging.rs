//! Finds the jobs whose lease has closed, and judges each once all that matters is known.

use std::time::{Duration, Instant};

use hostler_core::{JobState, Lease, Outcome, Refusal};
use hostler_engine::NodeState;
use hostler_linux::boot;

use super::{CLOSING_TIME, Pending, Scheduler};
use crate::attempts;

/// How long a runner has to report how a job ended.
const REPORT_TIME: Duration = Duration::from_secs(10);

impl Scheduler {
    pub(super) fn judge_closed(&mut self, state: &mut NodeState) -> Result<Pending, Refusal> {
        let (mut pending, mut judged, now) = (Pending::default(), Vec::new(), boot::wall_clock());
        for (group, job) in self.queue.leased() {
            if job.lease.is_some_and(|id| state.ledger().get(id).is_some()) {
                continue;
            }
            let id = job.lease.unwrap_or(job.id);
            // A short `history.keep` may have dropped the lease.
            let lease = state.read(|store| store.lease(id))?.unwrap_or_else(|| Lease {
                outcome: Some(Outcome::Exited),
                ..group.submission.lease(job, id, now)
            });
            let was_launched =
                self.runners.get(&group.runner).is_some_and(|it| it.launched.contains(&id));
            if job.state != JobState::Running {
                if lease.outcome == Some(Outcome::Expired) && !was_launched {
                    // The runner is stopped or stuck. It counts as running again when it next calls.
                    self.runners.remove(&group.runner);
                    pending.work = true;
                }
                let count = self.false_starts.entry(job.id).or_default();
                *count += u32::from(attempts::is_false_start(&lease, was_launched));
                judged.push((attempts::after_no_attempt(job, &lease, *count, now), false));
                continue;
            }
            let closed = *self.closed.entry(job.id).or_insert_with(Instant::now);
            // A runner may know more than the kernel told the daemon: that a success came from a
            // shutdown, or how a job ended that the daemon did not see end.
            let awaits_report = job.exit.is_none()
                && job.reason.is_none()
                && (self.expected.contains(&group.runner)
                    || was_launched && closed.elapsed() < REPORT_TIME);
            // A runner that has stopped may have saved the exit status, and tells it when it is back.
            let awaits_runner = job.exit.or(lease.exit).is_none()
                && matches!(lease.outcome, Some(Outcome::Exited | Outcome::Reboot))
                && job.reason.is_none()
                && !job.cancelled
                && !self.runners.contains_key(&group.runner)
                && closed.elapsed() < CLOSING_TIME;
            let needs_check =
                lease.outcome != Some(Outcome::Reboot) && self.checked.is_none_or(|at| at < closed);
            match attempts::state_after(job, &lease) {
                _ if awaits_report => pending.report = true,
                _ if awaits_runner => {}
                JobState::Failed if needs_check => {
                    pending.check = true;
                }
                _ => {
                    let (retries, fault) =
                        (group.submission.plan.retries, state.fault_under(&lease));
                    let ended = state.read(|store| store.lease_end(id))?.unwrap_or(now);
                    let ended = ended.max(job.started.unwrap_or(ended));
                    judged
                        .push((attempts::after_attempt(job, &lease, retries, fault, ended), false));
                }
            }
        }
        self.save(state, judged)?;
        self.closed.retain(|&id, _| self.queue.is_leased(id));
        self.false_starts.retain(|&id, count| {
            *count > 0 && self.queue.job(id).is_some_and(|(_, it)| it.state != JobState::Running)
        });
        Ok(pending)
    }
}
