//! Devices, as the API shows them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

pub use hostler_core::Condition as Health;
use hostler_core::{
    Amount, Attributes, DeviceId, Drain, Labels, LeaseId, Occupant, Remedy, Scope, Timestamp, words,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{FrontEnd, Reset};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Device {
    pub id: DeviceId,
    pub index: u32,
    /// The short name that messages use, like `gpu 3`.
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
    /// The plugin that reported its health.
    pub health_source: Option<String>,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub health_since: Option<SystemTime>,
    /// What will end its fault.
    #[serde(deserialize_with = "crate::compat::if_known")]
    pub remedy: Option<Remedy>,
    pub drain: Option<Drain>,
    /// The plugin that can reset it. It is looked for only while the device has a fault.
    pub resetter: Option<String>,
    /// Why a reset of it would be refused. This too is known only while the device has a fault.
    pub reset_refusal: Option<String>,
    /// The reset that takes it down, until that is over.
    pub reset: Option<Reset>,
    /// When the daemon will order a reset by itself.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<Timestamp>")]
    pub next_reset: Option<SystemTime>,
    /// Whether it can be leased, or else the first reason why not.
    #[serde(default, deserialize_with = "crate::compat::if_known")]
    pub state: Option<DeviceState>,
    /// Why it cannot be leased, as words that complete "the device is".
    pub withheld: Option<String>,
    /// The first few processes that compute on it without a lease. It is not leased meanwhile.
    pub occupants: Vec<Occupant>,
    /// The readings of its last health check. A reading that could not be taken is absent.
    pub readings: BTreeMap<String, f64>,
    pub nodes: Vec<DeviceNode>,
    pub attributes: Attributes,
    /// The node's labels together with the device's own.
    pub labels: Labels,
    /// The cluster manager that owns the device. Null if it is leased to users directly.
    #[serde(deserialize_with = "crate::compat::if_known")]
    pub owner: Option<FrontEnd>,
    pub shareable: bool,
    /// What its plugin runs around each lease: `prepare`, `clean-up`, both or neither.
    pub steps: Option<Vec<String>>,
    /// Whether its plugin is cleaning it now. Its health is not checked meanwhile.
    #[serde(default)]
    pub cleaning: bool,
    /// The leases that hold the device or a share of it.
    pub leases: Vec<LeaseId>,
    /// How much of the device those leases hold together.
    pub booked: Amount,
    pub simulated: bool,
}

words! {
    DeviceState {
        /// Its partitions are leased in its place.
        Partitioned = "partitioned",
        Maintenance = "maintenance",
        Unhealthy = "unhealthy",
        Drained = "drained",
        Excluded = "excluded",
        /// It is being reset or repartitioned, or is kept free for that.
        Resetting = "resetting",
        Occupied = "occupied",
        /// It is being checked or cleaned.
        Checking = "checking",
        Usable = "usable",
    }
}

impl Device {
    /// The `health_source` of the fault that a failed clean-up leaves.
    pub const CLEAN_UP: &str = hostler_core::Health::CLEAN_UP;

    /// Only `hostler clear` ends that fault, although its remedy is `reset`.
    pub fn has_failed_clean_up(&self) -> bool {
        self.health_source.as_deref() == Some(Self::CLEAN_UP)
    }

    /// What the operator can do about a fault, a drain or an occupant. It quotes no user's text,
    /// so a port that hides names may show it.
    pub fn advice(&self) -> Option<String> {
        let Self { id, plugin, .. } = self;
        Some(match (self.health, self.remedy) {
            _ if self.reset.is_some() => {
                format!("a reset has been ordered; to follow it: hostler reset {id}")
            }
            (Health::Healthy, _) if self.drain.is_some() => {
                format!("when it is ready: hostler undrain {id}")
            }
            (Health::Healthy, _) if self.occupants.is_empty() => return None,
            (Health::Healthy, _) => {
                "ask its user to end it, and to use `hostler run` or `hostler reserve`".into()
            }
            _ if self.has_failed_clean_up() => format!(
                "it may hold the last job's data; clean it yourself, and then: hostler clear {id}"
            ),
            (Health::Unknown, _) => "its checks fail; see `hostler plugin list`".into(),
            _ if self.next_reset.is_some() => {
                format!("the daemon will reset it by itself; to do that now: hostler reset {id}")
            }
            (_, Some(Remedy::Reset)) if self.resetter.is_some() => {
                format!("reset it: hostler reset {id}")
            }
            (_, Some(Remedy::Reset)) if self.reset_refusal.is_some() => {
                format!("its reset is refused; once the cause is gone: hostler reset {id}")
            }
            (Health::Unhealthy, Some(Remedy::Time)) if self.resetter.is_some() => format!(
                "it returns by itself once its checks are clean; if it does not, read the kernel's \
                 log, and reset it: hostler reset {id}"
            ),
            (Health::Unhealthy, Some(Remedy::Time)) => {
                "it returns by itself once its checks are clean; if it does not, read the kernel's \
                 log, and reset the device after `hostler maintenance begin`, or reboot"
                    .into()
            }
            (_, Some(Remedy::Time)) => "it returns by itself once its checks are clean".into(),
            (_, Some(Remedy::Reset)) => format!(
                "reset it between `hostler maintenance begin` and `end --reset {id}`, or reboot"
            ),
            (_, Some(Remedy::Repair)) => format!(
                "have it repaired, because a reset does not end this fault; \
                 if it is healthy but does not return: hostler clear {id}"
            ),
            (_, None) => {
                format!("fix that; it returns when plugin {plugin} next looks for devices")
            }
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DeviceNode {
    pub path: PathBuf,
    pub scope: Scope,
}
