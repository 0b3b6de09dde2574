//! A job as its user sees it: what it is called, and how it ended.

use crate::words::words;
use crate::{Ending, Exit, Lease, LeaseId, LeaseState, Outcome, printable};

/// Jobs and leases draw on one series of ids. A job has the id of its first lease.
pub type JobId = LeaseId;

/// The most characters in a job's name.
pub const LONGEST_JOB_NAME: usize = 100;
/// The most bytes of a command line that are kept for showing.
const LONGEST_COMMAND: usize = 8 << 10;

pub fn is_job_name(name: &str) -> bool {
    (1..=LONGEST_JOB_NAME).contains(&name.chars().count()) && printable(name) == name
}

/// Cuts a command line to the length that is kept, and marks the cut with an ellipsis.
pub fn shortened_command(words: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    let (mut kept, mut left) = (Vec::new(), LONGEST_COMMAND);
    for word in words {
        let word = word.as_ref();
        // JSON spends up to six bytes on a control character, and three between two words.
        let size = |text: &str| text.len() + 5 * text.matches(char::is_control).count() + 3;
        let Some(rest) = left.checked_sub(size(word)) else {
            let end = word.floor_char_boundary(left / 6);
            kept.push(format!("{}…", &word[..end]));
            break;
        };
        kept.push(word.into());
        left = rest;
    }
    kept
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
        /// It gave way to other work. A submitted job waits again instead.
        Preempted = "preempted",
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
            (Preempted, _) => Self::Preempted,
            (Released | Withdrawn | Expired | TimedOut | Moved | Idle | Lapsed, _) => {
                Self::Cancelled
            }
        }
    }

    /// The state of a job that has only this lease. It runs until the lease has `closed`.
    pub fn of(lease: &Lease, closed: bool) -> Self {
        match lease.state() {
            _ if closed => Self::after(lease.ending().outcome, lease.job_has_run(), lease.exit),
            LeaseState::Waiting | LeaseState::Booked | LeaseState::Preparing => Self::Waiting,
            LeaseState::Releasing if !lease.was_usable() => Self::Waiting,
            LeaseState::Active | LeaseState::Releasing => Self::Running,
        }
    }
}

impl Ending {
    /// How a job with this ending ended, as a sentence. Of a release, only who asked for it matters.
    pub fn of_job(&self) -> String {
        match (self.outcome, &self.detail) {
            (Outcome::Released, Some(cause)) => cause.clone(),
            _ => format!("it {self}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_command_line_is_cut_and_marked() {
        assert_eq!(shortened_command(["a", "", "b"]), ["a", "", "b"]);
        for words in [vec!["é".repeat(9000)], vec![String::new(); 9000], vec!["\u{1}".repeat(4000)]]
        {
            let kept = shortened_command(words);
            assert!(format!("{kept:?}").len() < 2 * LONGEST_COMMAND && kept.concat().len() < 4000);
            assert!(kept.last().unwrap().ends_with('…'));
        }
    }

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
