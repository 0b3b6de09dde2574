//! The part of the configuration that the engine follows. The daemon reads it from the file, and
//! `docs/reference/configuration.md` describes the keys.

mod activity;
mod bandwidth;
mod checks;
mod device_names;
mod driver;
mod partitioning;
mod pools;
mod preemption;
mod scheduling;
mod tables;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub use activity::*;
pub use bandwidth::Bandwidth;
pub use checks::{known_users, within};
pub use device_names::DeviceName;
pub use driver::Driver;
use hostler_sandbox::PluginConfig;
use hostler_sandbox::signing::TrustedKeys;
pub use partitioning::Partitioning;
pub use pools::{Pool, Selection};
pub use preemption::{Booking, Preemption};
pub use scheduling::*;
pub use tables::*;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub only_pinned_plugins: bool,
    pub trusted_keys: TrustedKeys,
    pub admin_group: Option<String>,
    pub discovery: Discovery,
    pub devices: Devices,
    pub health: Health,
    pub driver: Driver,
    pub nvml: Nvml,
    pub scheduling: Scheduling,
    pub queues: BTreeMap<String, QueueConfig>,
    pub preemption: Preemption,
    pub booking: Booking,
    pub sharing: Sharing,
    pub partitioning: Partitioning,
    pub labels: LabelTable,
    pub device_labels: BTreeMap<String, LabelTable>,
    pub bandwidth: Bandwidth,
    pub leases: Leases,
    pub history: History,
    pub idle: Idle,
    pub isolation: Isolation,
    pub fence: FenceConfig,
    pub plugins: BTreeMap<String, PluginConfig>,
    /// One for each cluster manager, whether it is on or off.
    pub pools: Vec<Pool>,
    /// The devices that the front ends' tables name.
    pub front_end_names: Vec<DeviceName>,
    /// Whether a front end makes leases for pods. The fence must then follow their cgroups.
    pub has_pods: bool,
}

impl Settings {
    pub fn plugin_rules(&self) -> PluginRules {
        PluginRules {
            only_pinned: self.only_pinned_plugins,
            trusted_keys: self.trusted_keys.clone(),
            tables: self.plugins.clone(),
        }
    }

    /// The age beyond which a reading is stale.
    pub fn reading_lifetime(&self) -> Duration {
        /// How much longer than two intervals a round of checks may take.
        const SLACK: Duration = Duration::from_secs(15);
        self.health.interval * 2 + SLACK
    }
}

/// The part of the configuration that says which plugins may run, and how.
#[derive(Debug, PartialEq)]
pub struct PluginRules {
    pub only_pinned: bool,
    pub trusted_keys: TrustedKeys,
    tables: BTreeMap<String, PluginConfig>,
}

impl PluginRules {
    pub fn of(&self, plugin: &str) -> PluginConfig {
        self.tables.get(plugin).cloned().unwrap_or_default()
    }
}

/// The daemon's paths, resolved from its flags, its configuration file and the defaults.
#[derive(Clone, Debug)]
pub struct Paths {
    /// The configuration file, which need not exist.
    pub config: PathBuf,
    pub state: PathBuf,
    pub cache: PathBuf,
    pub plugins: PathBuf,
    pub socket: PathBuf,
}
