//! Leases, as the API shows them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use hostler_core::{
    Amount, Blocker, DeviceId, DeviceUse, Idle, Isolation, LeaseId, LeaseState, Obstacle, Outcome,
    Request, Timestamp, WarningSignal,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{FrontEnd, Workload};

/// Delays the answer about a lease for as long as the lease stays in a state.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Watch {
    #[serde(rename = "while")]
    pub state: Option<LeaseState>,
    pub timeout_ms: Option<u64>,
}

/// What holds a lease to its share of one device's memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MemoryCap {
    /// True if the job's processes cannot take more than the share, and its user cannot change that.
    pub enforced: bool,
    /// The cap that is in place, in bytes. There may be one although it is not `enforced`.
    pub limit: Option<u64>,
    /// Unless it is `enforced`: why the share is only watched.
    pub reason: Option<String>,
}

impl MemoryCap {
    pub fn word(&self) -> &'static str {
        if self.enforced { "enforced" } else { "watched" }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Lease {
    pub id: LeaseId,
    pub state: LeaseState,
    pub user: String,
    pub uid: u32,
    pub isolation: Isolation,
    pub devices: Vec<DeviceId>,
    /// Its devices that have no guarded node. With any of these, the lease is only advisory.
    #[serde(default)]
    pub unguarded: Vec<DeviceId>,
    /// How much it has of each device that it does not have whole.
    pub shares: BTreeMap<DeviceId, Amount>,
    /// For each of `shares`, whether its memory is enforced or only watched.
    #[serde(default)]
    pub memory_caps: BTreeMap<DeviceId, MemoryCap>,
    /// The CPUs near its devices, each list like `0-7,16-23`.
    pub cpus: Vec<String>,
    #[serde(deserialize_with = "crate::compat::request")]
    pub request: Request,
    /// The request in words, with the labels of the devices that it names.
    #[serde(default)]
    pub wants: String,
    pub queue: String,
    /// True if the lease is for all of its user's processes, and has no job.
    pub reservation: bool,
    /// The name of its job.
    #[serde(default)]
    pub job_name: Option<String>,
    /// The submitted job that it is an attempt of.
    #[serde(default)]
    pub job: Option<LeaseId>,
    /// Set if a pod or a container has it.
    #[serde(deserialize_with = "crate::compat::if_known")]
    pub workload: Option<Workload>,
    /// Its order among its user's waiting requests. The highest goes first.
    #[serde(default)]
    pub priority: i32,
    /// True if an admin has moved it to the front of the queue.
    #[serde(default)]
    pub front: bool,
    /// True if it may be ended for other work, because it or its queue says so.
    #[serde(default)]
    pub preemptible: bool,
    /// The signal that warns its job, and how long before the end, like `USR1@120s`.
    #[serde(default)]
    pub signal: Option<WarningSignal>,
    /// While it waits: the leases that it has preempted, and that have yet to end.
    #[serde(default)]
    pub preempting: Vec<LeaseId>,
    /// While it waits for those: the devices that it will get, and that nobody else can have.
    #[serde(default)]
    pub promised: Vec<DeviceId>,
    /// Set if it is a reservation that was booked ahead, also once it has begun.
    #[serde(default)]
    pub booking: Option<Booking>,
    /// How long it may last from its grant.
    pub time_ms: Option<u64>,
    /// When the time limit will end the lease.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub ends: Option<SystemTime>,
    /// Why it waits, why it got these devices, or why it still has them.
    pub reason: String,
    /// The lease whose job asked for this one.
    pub within: Option<LeaseId>,
    /// The job's first process, once one has entered.
    pub pid: Option<i32>,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub created: SystemTime,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub granted: Option<SystemTime>,
    /// While it is releasing: why it ended.
    #[serde(deserialize_with = "crate::compat::if_known")]
    pub outcome: Option<Outcome>,
    /// While it waits: its position, counted from 1, among the waiting leases that want any of the
    /// same devices.
    pub position: Option<usize>,
    /// While it waits: when it would start if every job before it ran to its time limit.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub estimated_start: Option<SystemTime>,
    /// While it waits: why there is no `estimated_start`. Both may be null for a few seconds after
    /// the request, in an answer about this lease alone.
    #[serde(default)]
    pub no_estimate: Option<String>,
    /// While it waits: the node could not meet the request at present, even if every other lease
    /// ended.
    pub stranded: bool,
    /// While it waits: the main reason why it cannot be granted.
    #[serde(default, deserialize_with = "crate::compat::if_known")]
    pub obstacle: Option<Obstacle>,
    /// While it waits: its process is stopped or frozen, so it is skipped until that runs again.
    #[serde(default)]
    pub stopped: bool,
    /// While it waits: the oldest 16 of the leases that have devices which it could use.
    pub holders: Vec<LeaseId>,
    /// While it is releasing: the first few processes that keep its devices from being freed.
    pub blockers: Vec<Blocker>,
    /// What the lease uses of each of its devices.
    pub usage: Vec<DeviceUse>,
    /// Set while it leaves all its GPUs idle.
    pub idle: Option<Idle>,
    /// The idle devices that its user has been warned of, whether or not it works on others.
    #[serde(default)]
    pub idle_devices: BTreeMap<DeviceId, Idle>,
    /// What admission plugins have changed in the request, and why.
    #[serde(default)]
    pub admission: Vec<String>,
    /// What its job should be told, such as that nothing is enforced.
    pub warnings: Vec<String>,
    /// The variables to set, which are sent only to the process that will use the active lease.
    /// Null removes a variable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<BTreeMap<String, Option<String>>>,
    /// Sent with `environment`: the guarded device nodes that the job should be able to open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<PathBuf>,
    pub simulated: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Booking {
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub start: SystemTime,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub end: SystemTime,
    /// The devices that it will get. They change if one fails.
    pub devices: Vec<DeviceId>,
    /// How much it will get of each device that it has not booked whole.
    #[serde(default)]
    pub shares: BTreeMap<DeviceId, Amount>,
    /// The leases without a time limit that have these devices. It begins only once they have ended.
    pub in_the_way: Vec<LeaseId>,
}

impl Lease {
    /// Names the holder as the daemon's messages do. A pod has no user.
    pub fn holder(&self) -> String {
        match &self.workload {
            Some(pod) if pod.front_end == FrontEnd::Kubernetes => pod.to_string(),
            _ => self.user.clone(),
        }
    }

    /// A shorter name than [`Self::holder`], for tables.
    pub fn pod_or_user(&self) -> &str {
        self.workload.as_ref().and_then(|it| it.pod.as_ref()).unwrap_or(&self.user)
    }
}
