//! Jobs: submitting them, listing them, and acting on several at once.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use hostler_core::{DeviceId, JobId, JobState, LeaseId, Request, Timestamp};
use hyper::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::client::query;
use crate::{Client, Error, NewJobs};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Job {
    pub id: JobId,
    pub name: String,
    pub user: String,
    pub uid: u32,
    pub state: JobState,
    /// Why it waits, or how it ended.
    pub reason: String,
    /// Null until it has ended, if a signal ended it, and if the exit status is unknown.
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    /// The command and its arguments. Only its user and admins get them.
    pub command: Option<Vec<String>>,
    /// The file that has a submitted job's output. Only its user and admins get it.
    pub output: Option<String>,
    /// True if it came from `hostler submit`.
    pub batch: bool,
    /// The id of its array, if it is in one.
    pub array: Option<JobId>,
    pub array_index: Option<u32>,
    /// How many times its command has been started.
    pub attempts: u32,
    /// How many times it has been preempted.
    #[serde(default)]
    pub preemptions: u32,
    #[serde(default)]
    pub preemptible: bool,
    /// Its order among its user's waiting jobs. The highest goes first.
    #[serde(default)]
    pub priority: i32,
    /// True if an admin has moved it to the front of the queue.
    #[serde(default)]
    pub front: bool,
    /// Its current or last lease.
    pub lease: Option<LeaseId>,
    /// The lease in which it ran, if it ran inside another job or on a reservation.
    pub within: Option<LeaseId>,
    pub queue: String,
    #[serde(deserialize_with = "crate::compat::request")]
    pub request: Request,
    /// Its time limit.
    pub time_ms: Option<u64>,
    pub devices: Vec<DeviceId>,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub created: SystemTime,
    /// When its last attempt began.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub started: Option<SystemTime>,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub ended: Option<SystemTime>,
    /// While it waits: when it would start if every job before it ran to its time limit.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub estimated_start: Option<SystemTime>,
    /// While it waits: why there is no `estimated_start`.
    pub no_estimate: Option<String>,
    /// The mean utilisation of its devices, from 0 to 1. Null if that was never measured.
    pub utilisation: Option<f64>,
    /// The most memory that it was seen to use on any one device, in bytes.
    pub peak_memory: Option<u64>,
    #[serde(default)]
    pub simulated: bool,
}

/// How far a job or an array has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    /// How many of its jobs are in each state.
    pub states: BTreeMap<String, u32>,
    /// Whether all of them have ended.
    pub ended: bool,
}

impl Progress {
    pub fn of(states: &[(JobState, u32)]) -> Self {
        Self {
            states: states.iter().map(|&(state, count)| (state.word().into(), count)).collect(),
            ended: states.iter().all(|(state, _)| state.is_over()),
        }
    }

    pub fn has_succeeded(&self) -> bool {
        self.states.keys().eq([JobState::Succeeded.word()])
    }
}

/// Delays the answer about a job or an array until it has ended.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobWatch {
    pub timeout_ms: Option<u64>,
}

/// The most jobs that a list has of those that have ended, and also of those that have not.
pub const MOST_JOBS_LISTED: u32 = 20_000;
/// The most submitted jobs that one user may have waiting, held or running.
pub const MOST_JOBS_PER_USER: usize = 50_000;
/// The most bytes in the body of a submission.
pub const LARGEST_SUBMISSION: usize = 8 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobFilter {
    /// One job, or the jobs of one array.
    pub id: Option<JobId>,
    pub array_index: Option<u32>,
    /// A user's name or uid. The default is every user.
    pub user: Option<String>,
    pub name: Option<String>,
    /// One state, or several with commas between them.
    pub state: Option<String>,
    /// Leave out the jobs that had ended by this time, in milliseconds since 1970.
    pub since_ms: Option<u64>,
    /// Leave out the jobs that were submitted after this time, in milliseconds since 1970.
    pub until_ms: Option<u64>,
    /// The most jobs that have ended, and also the most that have not. At most 20,000.
    pub limit: Option<u32>,
}

/// Selects jobs that have not ended. It needs `ids`, `name`, `waiting` or `all`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobSelection {
    /// Jobs and arrays. Without any, the selection is among the jobs of `user`.
    pub ids: Vec<JobId>,
    /// Only the jobs with this name.
    pub name: Option<String>,
    /// Only the jobs that are not running.
    pub waiting: bool,
    pub all: bool,
    /// A user's name or uid. The default is the caller, and only an admin may name another.
    pub user: Option<String>,
}

/// Gives jobs a new place in the queue. It needs either `priority` or `front`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Reordering {
    pub jobs: JobSelection,
    /// Their order among their user's jobs. This also takes them from the front.
    pub priority: Option<i32>,
    /// Put them before every other user's jobs too. Only an admin may.
    pub front: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ChangedJobs {
    pub jobs: Vec<JobId>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Submitted {
    /// The id of the job, or of the array.
    pub id: JobId,
    pub jobs: u32,
    /// The time limit of each, which may come from the queue.
    pub time_ms: Option<u64>,
    /// What admission plugins have changed in the request, and why.
    #[serde(default)]
    pub admission: Vec<String>,
    pub simulated: bool,
}

/// Fills in a pattern for the path of a job's output: `%j` is the job's id, `%A` that of its array,
/// `%a` its index there, and `%%` a percent sign.
pub fn output_path(pattern: &str, job: JobId, submission: JobId, index: Option<u32>) -> String {
    let fill = |part: &str| {
        let part = part.replace("%j", &job.to_string()).replace("%A", &submission.to_string());
        part.replace("%a", &index.unwrap_or(0).to_string())
    };
    Vec::from_iter(pattern.split("%%").map(fill)).join("%")
}

impl Client {
    pub async fn submit(&mut self, jobs: &NewJobs) -> Result<Submitted, Error> {
        self.post("/v1/jobs", jobs).await
    }

    pub async fn jobs(&mut self, filter: &JobFilter) -> Result<Vec<Job>, Error> {
        self.get(&format!("/v1/jobs?{}", query(filter)?)).await
    }

    /// Answers once a job or an array has ended, or after `timeout`.
    pub async fn progress(&mut self, id: JobId, timeout: Duration) -> Result<Progress, Error> {
        let route = format!("/v1/jobs/{id}/progress?timeout_ms={}", timeout.as_millis());
        self.call(Method::GET, &route, Vec::new(), timeout).await
    }

    pub async fn cancel(&mut self, selection: &JobSelection) -> Result<ChangedJobs, Error> {
        self.post("/v1/jobs/cancel", selection).await
    }

    pub async fn hold(&mut self, selection: &JobSelection) -> Result<ChangedJobs, Error> {
        self.post("/v1/jobs/hold", selection).await
    }

    pub async fn reorder(&mut self, reordering: &Reordering) -> Result<ChangedJobs, Error> {
        self.post("/v1/jobs/reorder", reordering).await
    }

    pub async fn resume(&mut self, selection: &JobSelection) -> Result<ChangedJobs, Error> {
        self.post("/v1/jobs/resume", selection).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubled_percent_sign_in_an_output_pattern_starts_no_field() {
        let path = output_path("/100%%j/%A_%a-%j%%", LeaseId(12), LeaseId(9), Some(2));
        assert_eq!(path, "/100%j/9_2-12%");
    }
}
