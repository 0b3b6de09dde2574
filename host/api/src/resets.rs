//! Resets of devices.

use std::time::SystemTime;

pub use hostler_core::ResetStage;
use hostler_core::{DeviceId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Reset {
    /// The card. Its partitions are reset with it.
    pub device: DeviceId,
    /// The card's short name, like `gpu 3`.
    pub label: String,
    /// The other devices that its plugin must reset with it.
    pub companions: Vec<DeviceId>,
    /// The plugin that resets it.
    pub plugin: String,
    /// Who ordered it. Null if the daemon did, because of `health.auto-reset`.
    pub user: Option<String>,
    #[serde(deserialize_with = "crate::compat::if_known")]
    pub stage: Option<ResetStage>,
    /// When it reached that stage.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Timestamp")]
    pub since: SystemTime,
    /// What holds it up, as words that complete "it waits for".
    pub waits_for: Option<String>,
    /// Why it failed.
    pub error: Option<String>,
    pub simulated: bool,
}
