//! The state of the node and its daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::time::SystemTime;

use hostler_core::{Isolation, Labels, LeaseId, Maintenance, MaintenanceWindow, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Backlog, Device, Fence, Lease, Publication, Queue};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub version: String,
    /// The configuration file that the daemon watches. It need not exist.
    pub config: PathBuf,
    pub configuration: Configuration,
    pub plugin_dir: PathBuf,
    /// The simulated node, if the hardware is not real.
    pub simulation: Option<String>,
    /// The weakest isolation that a lease gets. A fence can raise it to `fenced`.
    pub isolation: Isolation,
    /// The kernel's mechanism, or why there is none.
    pub isolation_reason: String,
    pub maintenance: Option<Maintenance>,
    /// The maintenance that is scheduled, until it is over or an admin has taken it over.
    #[serde(default)]
    pub scheduled_maintenance: Option<MaintenanceWindow>,
    pub fence: Fence,
    /// What the operator should know, such as why a plugin found nothing.
    pub notes: Vec<String>,
    /// The same notes, each with its topic and with its remedy apart.
    #[serde(default)]
    pub problems: Vec<Problem>,
    /// Why the latest write to the store failed, if it did.
    pub store_error: Option<String>,
    /// The version of each vendor's library that the daemon has loaded.
    pub libraries: BTreeMap<String, String>,
    pub devices: Vec<Device>,
    pub leases: Vec<Lease>,
    /// The submitted jobs that have no lease yet.
    #[serde(default)]
    pub backlog: Vec<Backlog>,
    pub queues: Vec<Queue>,
    /// Null unless Kubernetes gets its devices through DRA.
    #[serde(default)]
    pub dra: Option<Publication>,
    /// The node's labels.
    pub labels: Labels,
}

impl Status {
    /// The devices, without the cards whose partitions are leased in their place.
    pub fn leaf_devices(&self) -> impl DoubleEndedIterator<Item = &Device> {
        let parents = BTreeSet::from_iter(self.devices.iter().filter_map(|it| it.parent.as_ref()));
        self.devices.iter().filter(move |device| !parents.contains(&device.id))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Configuration {
    /// When the active configuration was read.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub loaded: SystemTime,
    /// Why the files' present content has not been applied.
    pub error: Option<ConfigError>,
    /// The keys that have changed in the file, and keep their old values until a restart.
    pub needs_restart: Vec<String>,
    /// The values of the keys that are read only at start, except those that a flag overrides.
    pub fixed: BTreeMap<String, serde_json::Value>,
    /// The folder from which drop-in files are read. Null if the main file can have none.
    #[serde(default)]
    pub drop_in_dir: Option<String>,
    /// The drop-in files that are in force.
    #[serde(default)]
    pub drop_ins: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ConfigError {
    /// The file or folder that has the mistake. Null if the error is about none in particular.
    #[serde(default)]
    pub file: Option<String>,
    /// The line, counted from 1. Null if the error is about the whole file.
    pub line: Option<usize>,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    /// `devices`, `discovery`, `store`, `kernel-log`, `lease`, `lease-use`, `plugins`, `queues`,
    /// `configuration`, `fence`, `containers`, `kubernetes` or `slurm`. A later daemon may have more.
    pub topic: String,
    /// The lease that it is about.
    pub lease: Option<LeaseId>,
    pub text: String,
    /// What to do, unless `text` says so itself.
    pub remedy: Option<String>,
}

impl Problem {
    /// The topic of what containers lack.
    pub const CONTAINERS: &str = "containers";
    /// The topic of where Slurm's configuration and the node differ.
    pub const SLURM: &str = "slurm";
    /// The topic of a plugin that has yet to look at the hardware.
    pub const DISCOVERY: &str = "discovery";
    /// The topic of a lease that is idle, or uses more than its share.
    pub const LEASE_USE: &str = "lease-use";

    pub fn new(topic: &str, text: impl Into<String>) -> Self {
        Self { topic: topic.into(), lease: None, text: text.into(), remedy: None }
    }

    /// Something that containers lack, and what the operator can do about it.
    pub fn of_containers(text: String, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..Self::new(Self::CONTAINERS, text) }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}
