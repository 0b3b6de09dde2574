//! What a campaign leaves for the checker.

use std::collections::{BTreeMap, BTreeSet};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::batch::evidence::Submission;

/// Microseconds on the clock that all processes share.
pub type Time = i64;
/// Minor numbers.
pub type Gpus = BTreeSet<u32>;
/// The ids of the leases that a daemon listed.
pub type Listing = Observation<BTreeSet<u64>>;

pub fn now() -> Time {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec * 1_000_000 + time.tv_nsec / 1000
}

#[derive(Default, Serialize, Deserialize)]
pub struct Evidence {
    /// Each `hostler run`, and each attempt of a submitted job.
    pub jobs: Vec<Job>,
    pub submissions: Vec<Submission>,
    /// The observations of a process that is behind the fence and has no lease.
    pub outsider: Vec<Observation<Gpus>>,
    pub listings: Vec<Listing>,
    /// What was still there, or still missing, once every job had ended.
    pub leaks: Vec<String>,
    /// How often each kind of fault was injected.
    pub done: BTreeMap<String, u32>,
}

/// A fact that held at some moment between two times.
#[derive(Clone, Serialize, Deserialize)]
pub struct Observation<T> {
    pub from: Time,
    pub until: Time,
    pub what: T,
}

impl<T> Observation<T> {
    pub fn of<E>(look: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        let from = now();
        let what = look()?;
        Ok(Self { from, until: now(), what })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    /// The thousandths of each GPU that it asked for.
    pub share: u32,
    /// The lease that the job's environment named, if the job ran.
    pub lease: Option<Lease>,
    /// What its first process could open, in order.
    pub first: Vec<Observation<Gpus>>,
    /// The same for a child that ignores SIGTERM.
    pub straggler: Vec<Observation<Gpus>>,
    /// The standard error of `hostler run`, or the output of a submitted job.
    pub stderr: String,
    pub outcome: Outcome,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Lease {
    pub id: u64,
    pub gpus: Gpus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The job exited with this code, or was ended by a signal that its user did not send.
    Exited(Option<i32>),
    /// Its user killed or released it.
    Ended,
    /// The request was never granted.
    Hung,
}
