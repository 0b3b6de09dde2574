//! A job as its user sees it: what it is called, and how it ended.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::words::words;
use crate::{Lease, LeaseId, LeaseState, Outcome};

/// Jobs and leases draw on one series of ids. A job has the id of its first lease.
pub type JobId = LeaseId;

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Exit {
    Code(u8),
    Signal(u8),
}

impl Exit {
    pub const SUCCESS: Self = Self::Code(0);

    pub fn of(code: Option<u8>, signal: Option<u8>) -> Option<Self> {
        signal.map(Self::Signal).or(code.map(Self::Code))
    }

    pub fn code(self) -> Option<u8> {
        if let Self::Code(code) = self { Some(code) } else { None }
    }

    pub fn signal(self) -> Option<u8> {
        if let Self::Signal(signal) = self { Some(signal) } else { None }
    }
}

words! {
    JobState {
        Waiting = "waiting",
        /// It does not start until somebody resumes it.
        Held = "held",
        Running = "running",
        /// Its command exited with code 0.
        Succeeded = "succeeded",
        Failed = "failed",
        Cancelled = "cancelled",
        /// It reached its time limit.
        TimedOut = "timed-out",
        /// It is over, but its exit status is unknown.
        Ended = "ended",
    }
}

impl JobState {
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Waiting | Self::Held | Self::Running)
    }

    /// The state of a job whose lease is over. A job that was cut short never counts as a success,
    /// even if it handled the signal and exited with 0.
    pub fn after(outcome: Outcome, has_run: bool, exit: Option<Exit>) -> Self {
        use Outcome::*;
        match (outcome, exit) {
            (Exited | Reboot | Moved, _) if !has_run => Self::Cancelled,
            (Exited, Some(Exit::SUCCESS)) => Self::Succeeded,
            (Exited, None) => Self::Ended,
            (Exited | Evicted | Overran | Failed | Reboot, _) => Self::Failed,
            (OutOfTime, _) => Self::TimedOut,
            (Released | Withdrawn | Expired | TimedOut | Moved | Idle, _) => Self::Cancelled,
        }
    }

    /// The state of a job that has only this lease. It runs until the lease has `closed`.
    pub fn of(lease: &Lease, closed: bool) -> Self {
        match lease.state() {
            _ if closed => Self::after(lease.ending().outcome, lease.job_has_run(), lease.exit),
            LeaseState::Waiting | LeaseState::Preparing => Self::Waiting,
            LeaseState::Releasing if !lease.was_usable() => Self::Waiting,
            LeaseState::Active | LeaseState::Releasing => Self::Running,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_that_ran_and_exited_by_itself_with_zero_has_succeeded() {
        let exits = [None, Some(Exit::SUCCESS), Some(Exit::Code(3)), Some(Exit::Signal(9))];
        let mut successes = Vec::new();
        for &outcome in Outcome::ALL {
            for (has_run, exit) in exits.iter().flat_map(|&exit| [(true, exit), (false, exit)]) {
                if JobState::after(outcome, has_run, exit) == JobState::Succeeded {
                    successes.push((outcome, has_run, exit));
                }
            }
        }
        assert_eq!(successes, [(Outcome::Exited, true, Some(Exit::SUCCESS))]);
        assert_eq!(JobState::after(Outcome::Exited, true, None), JobState::Ended);
    }
}
