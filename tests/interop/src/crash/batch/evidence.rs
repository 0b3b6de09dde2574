//! What submitted jobs and their users leave for the checker.

use std::collections::BTreeSet;

use hostler_core::JobState;
use serde::{Deserialize, Serialize};

use crate::crash::evidence::{Terms, Time};

/// One call of `hostler submit`, for a job or an array.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Submission {
    pub name: String,
    pub jobs: usize,
    /// The thousandths of each GPU that each job asks for.
    pub share: u32,
    pub terms: Terms,
    pub retries: u32,
    /// The id that `submit` printed, if it got as far as that.
    pub id: Option<u64>,
    pub dependency: Option<Dependency>,
    /// Whether its user tried to cancel any of its jobs.
    pub may_be_cancelled: bool,
    /// If it was submitted with `--hold`: when the user first tried to resume it.
    pub held_until: Option<Time>,
    pub bans: Vec<Ban>,
    pub starts: Vec<Start>,
    /// The jobs with this name that the last daemon listed.
    pub listed: Vec<Listed>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Dependency {
    pub on: u64,
    pub needs_success: bool,
}

/// An acknowledged order that keeps jobs from starting.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ban {
    pub order: Order,
    pub jobs: BTreeSet<u64>,
    pub acknowledged: Time,
    /// When the user first tried to resume the jobs.
    pub lifted: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    Cancel,
    CancelWaiting,
    Hold,
}

/// What a job's command noted about itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Start {
    pub job: u64,
    pub lease: u64,
    pub attempt: u32,
    /// Its `HOSTLER_RESTART_COUNT`.
    pub restarts: u32,
    pub pid: u32,
    /// The process was forked no sooner than this.
    pub forked: Time,
    /// When the command began.
    pub began: Time,
    /// `None` if the command did not get to its end.
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Finish {
    pub time: Time,
    pub code: u8,
}

/// The part of `hostler jobs --json` that is checked.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listed {
    pub id: u64,
    pub name: String,
    pub array: Option<u64>,
    pub state: JobState,
    pub reason: String,
    pub attempts: u32,
    pub preemptions: u32,
    pub exit_code: Option<u8>,
}
