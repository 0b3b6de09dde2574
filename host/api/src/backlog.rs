//! Submitted jobs that the ledger does not have yet.

use std::time::SystemTime;

use hostler_core::{JobId, Request, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
    /// When the next of them would start if every job before it ran to its time limit.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub estimated_start: Option<SystemTime>,
    /// Why there is no `estimated_start`, unless `reason` says so.
    pub no_estimate: Option<String>,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub created: SystemTime,
}
