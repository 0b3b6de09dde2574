//! What a user's runner and the daemon tell each other.
//!
//! The daemon decides when a submitted job starts, and the runner starts it. The daemon names the
//! job only by a key, and the runner takes the command from the user's own files.

use std::time::Duration;

use hostler_core::{Exit, JobId, LeaseId};
use hyper::Method;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::client::to_json;
use crate::{Client, Error, Lease, Progress};

/// A runner of the caller's that has work left.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Runner {
    pub runner: String,
    /// Its process, if it is running.
    pub pid: Option<i32>,
}

/// Asks for work. The answer is delayed until there is some, or for `timeout_ms`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WorkRequest {
    pub runner: String,
    /// Take over from the process that is this runner now, if there is one.
    pub take_over: bool,
    /// The leases that the runner has started a process for.
    pub launched: Vec<LeaseId>,
    /// The finished submissions that it has been told of, and has yet to close.
    pub closing: Vec<JobId>,
    pub timeout_ms: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Work {
    pub launches: Vec<Launch>,
    pub finished: Vec<FinishedSubmission>,
    /// This process is no longer the runner, because no work is left or another has taken over.
    pub done: bool,
}

/// A job whose lease has been granted, and needs a process.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Launch {
    pub lease: LeaseId,
    pub job: JobId,
    pub submission: JobId,
    pub key: String,
    pub array_index: Option<u32>,
    /// Counted from 1.
    pub attempt: u32,
    /// Whether no job of the submission has started yet.
    pub first: bool,
}

/// A submission whose jobs have all ended.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FinishedSubmission {
    pub id: JobId,
    pub key: String,
    pub progress: Progress,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunnerReport {
    pub exits: Vec<LaunchExit>,
    /// Finished submissions that the runner needs to hear no more of.
    pub closed: Vec<JobId>,
}

/// The end of a process that the runner started for a lease.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LaunchExit {
    pub job: JobId,
    pub lease: LeaseId,
    pub pid: u32,
    pub exit: Option<Exit>,
    /// Why there is no such process.
    pub error: Option<String>,
    /// The process has not ended yet, but a shutdown or a logout is ending it.
    #[serde(default)]
    pub shutdown: bool,
}

/// Makes the calling process a submitted job's attempt.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobStart {
    pub lease: LeaseId,
    /// The calling process, as its runner numbers it.
    pub pid: u32,
    /// Why it cannot become the job's command. The attempt then fails.
    #[serde(default)]
    pub error: Option<String>,
}

impl Client {
    pub async fn runners(&mut self) -> Result<Vec<Runner>, Error> {
        self.get("/v1/runners").await
    }

    pub async fn work(&mut self, request: &WorkRequest) -> Result<Work, Error> {
        let wait = Duration::from_millis(request.timeout_ms);
        self.call(Method::POST, "/v1/runners/work", to_json(request)?, wait).await
    }

    pub async fn report(&mut self, report: &RunnerReport) -> Result<(), Error> {
        self.post::<IgnoredAny>("/v1/runners/report", report).await.map(drop)
    }

    /// Only one process ever gets the lease's `environment`. It may ask more than once.
    pub async fn start_job(&mut self, start: &JobStart) -> Result<Lease, Error> {
        self.post("/v1/runners/start", start).await
    }
}
