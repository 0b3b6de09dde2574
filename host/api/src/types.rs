//! Requests and responses. A request with an unknown field is refused; a response may gain fields.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use hostler_core::Condition as Health;
use hostler_core::{Amount, FrontEnd, Labels, Remedy, Workload};
use hostler_core::{Attributes, DeviceId, Isolation, LeaseId, LeaseState, Outcome, Request, Scope};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Configuration, Drain, Fence, Maintenance};

/// Holds back the answer about a lease for as long as it stays in a state.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Watch {
    #[serde(rename = "while")]
    pub state: Option<LeaseState>,
    pub timeout_ms: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Lease {
    pub id: LeaseId,
    pub state: LeaseState,
    pub user: String,
    pub uid: u32,
    pub isolation: Isolation,
    pub devices: Vec<DeviceId>,
    /// How much it has of each device that it does not have whole.
    pub shares: BTreeMap<DeviceId, Amount>,
    /// The CPUs near its devices, each list like `0-7,16-23`.
    pub cpus: Vec<String>,
    pub request: Request,
    pub queue: String,
    /// It is for all of its user's processes, and has no job.
    pub reservation: bool,
    /// Set if a pod or a container has it.
    pub workload: Option<Workload>,
    /// How long it may last from its grant.
    pub time_ms: Option<u64>,
    /// When that ends it.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<crate::Timestamp>")]
    pub ends: Option<SystemTime>,
    /// Why it waits, why it got these devices, or why it still has them.
    pub reason: String,
    /// The lease whose job asked for this one.
    pub within: Option<LeaseId>,
    /// The job's first process, once one has entered.
    pub pid: Option<i32>,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "crate::Timestamp")]
    pub created: SystemTime,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<crate::Timestamp>")]
    pub granted: Option<SystemTime>,
    /// While it is releasing: why it ended.
    pub outcome: Option<Outcome>,
    /// While it waits: from 1, among the waiters that want any of the same devices.
    pub position: Option<usize>,
    /// While it waits: the devices that are in use now could not meet it.
    pub stranded: bool,
    /// While it waits: the leases that have devices which it could use.
    pub holders: Vec<LeaseId>,
    /// While it is releasing: the first few processes that keep it so.
    pub blockers: Vec<Blocker>,
    /// For each of its devices.
    pub usage: Vec<crate::DeviceUse>,
    pub idle: Option<crate::Idle>,
    /// What its job should be told, such as that nothing is enforced.
    pub warnings: Vec<String>,
    /// Only for the process that is to use it, once it is active. Null removes a variable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<BTreeMap<String, Option<String>>>,
    /// With `environment`: the guarded nodes that the job should be able to open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<PathBuf>,
    pub simulated: bool,
}

impl Lease {
    /// Its pod, or else its user.
    pub fn holder(&self) -> &str {
        self.workload.as_ref().and_then(|it| it.pod.as_ref()).unwrap_or(&self.user)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Blocker {
    pub pid: i32,
    pub name: String,
    pub user: Option<String>,
    /// It is no part of the job, but has one of its devices open. It is never signalled.
    pub outside: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Device {
    pub id: DeviceId,
    pub index: u32,
    /// Its name in sentences, like `gpu 3`.
    pub label: String,
    pub resource: String,
    pub class: String,
    pub model: String,
    pub pci: Option<String>,
    pub numa_node: Option<u32>,
    pub parent: Option<DeviceId>,
    pub plugin: String,
    pub health: Health,
    /// Why it is not healthy.
    pub reason: Option<String>,
    /// The plugin that says so.
    pub health_source: Option<String>,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<crate::Timestamp>")]
    pub health_since: Option<SystemTime>,
    /// What ends its fault.
    pub remedy: Option<Remedy>,
    pub drain: Option<Drain>,
    /// Why it cannot be leased, to follow "it is".
    pub withheld: Option<String>,
    /// The first few processes that compute on it without a lease. It is not leased meanwhile.
    pub occupants: Vec<crate::Occupant>,
    /// From its last check. One that could not be taken is absent.
    pub readings: BTreeMap<String, f64>,
    pub nodes: Vec<DeviceNode>,
    pub attributes: Attributes,
    /// The node's, and its own.
    pub labels: Labels,
    /// The cluster manager that has it to itself. Null if it is the people's.
    pub owner: Option<FrontEnd>,
    pub shareable: bool,
    /// The oldest of `leases`.
    pub lease: Option<LeaseId>,
    /// Those that have it, or a share of it.
    pub leases: Vec<LeaseId>,
    /// How much of it they have together.
    pub booked: Amount,
    pub simulated: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DeviceNode {
    pub path: PathBuf,
    pub scope: Scope,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PluginState {
    #[default]
    Loading,
    Active,
    /// The latest call of one of its functions failed.
    Failing,
    /// It failed repeatedly, and is not called for a while.
    Quarantined,
    /// It could not be loaded.
    Refused,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Plugin {
    pub name: String,
    /// Null for a bundled plugin.
    pub file: Option<String>,
    /// Of what runs, which is not the file if that was refused.
    pub version: Option<String>,
    pub digest: Option<String>,
    pub exports: Vec<String>,
    pub state: PluginState,
    /// Why its file was refused, or its latest failure.
    pub error: Option<String>,
    /// Its file or the configuration has changed, and the daemon has yet to act on that.
    pub pending: bool,
    pub calls: Vec<Calls>,
    /// The latest few different requests that it was denied.
    pub denied: Vec<String>,
}

impl Plugin {
    pub fn is_file(&self, path: &Path) -> bool {
        self.file.as_deref() == Some(&path.to_string_lossy())
    }
}

/// The calls of one function since the plugin was loaded.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Calls {
    pub function: String,
    pub count: u64,
    pub failures: u64,
    pub mean_us: u64,
    pub max_us: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub version: String,
    /// The file that the daemon follows. It need not exist.
    pub config: PathBuf,
    pub configuration: Configuration,
    pub plugin_dir: PathBuf,
    /// The simulated node, if the hardware is not real.
    pub simulation: Option<String>,
    /// What a lease has at least. A fence can make it `fenced`.
    pub isolation: Isolation,
    /// The kernel's mechanism, or why there is none.
    pub isolation_reason: String,
    pub maintenance: Option<Maintenance>,
    pub fence: Fence,
    /// What the operator should know, such as why a plugin found nothing.
    pub notes: Vec<String>,
    /// Why the latest write to the store failed, if it did.
    pub store_error: Option<String>,
    /// The version of each vendor's library that the daemon has loaded.
    pub libraries: BTreeMap<String, String>,
    pub devices: Vec<Device>,
    pub leases: Vec<Lease>,
    pub queues: Vec<crate::Queue>,
    /// The node's.
    pub labels: Labels,
}

/// The body of every error.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error, JsonSchema)]
#[error("{error}")]
pub struct Refusal {
    pub code: Code,
    /// A sentence for people.
    pub error: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    Invalid,
    TooLarge,
    /// The user has as many leases or connections as one may.
    TooMany,
    Forbidden,
    NotFound,
    WrongMethod,
    /// The devices are taken.
    Busy,
    /// The lease cannot be entered as things stand.
    Conflict,
    /// Somebody moved the caller to another cgroup. A new request is confined below that one.
    Moved,
    /// Waiting would not help.
    Impossible,
    Ended,
    /// The lease waited as long as it was asked to.
    TimedOut,
    /// The store, the kernel or a plugin let the daemon down.
    #[serde(other)]
    Failed,
}

impl From<Outcome> for Code {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::TimedOut => Self::TimedOut,
            Outcome::Moved => Self::Moved,
            _ => Self::Ended,
        }
    }
}
