//! Jobs: submitting them, listing them, and acting on several at once.

use std::collections::BTreeMap;
use std::time::SystemTime;

use hostler_core::{DeviceId, JobId, JobState, LeaseId, Request, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
}

/// The jobs of one submission that have not ended and have no lease yet. Only the next few jobs of
/// a user wait as leases.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Backlog {
    /// The id that `hostler submit` printed.
    pub id: JobId,
    pub job_name: String,
    pub user: String,
    pub uid: u32,
    pub queue: String,
    #[serde(deserialize_with = "crate::compat::request")]
    pub request: Request,
    pub waiting: u32,
    pub held: u32,
    /// Why they have no lease yet.
    pub reason: String,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub created: SystemTime,
}

/// How far a job or an array has come.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    /// How many of its jobs are in each state.
    pub states: BTreeMap<String, u32>,
}
