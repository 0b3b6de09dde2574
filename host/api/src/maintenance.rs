//! Drains of devices, and maintenance of the whole node.

use hostler_core::{LeaseId, MaintenanceWindow};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Lease;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Note {
    #[schemars(length(max = Note::MAX_LENGTH))]
    pub note: Option<String>,
}

impl Note {
    /// In characters.
    pub const MAX_LENGTH: usize = 256;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MaintenanceEnd {
    /// The devices that were reset, joined by commas.
    pub reset: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewMaintenanceWindow {
    /// When the maintenance begins, in milliseconds since 1970.
    pub start_ms: u64,
    /// How long it lasts. Without this, it lasts until an admin ends it.
    pub time_ms: Option<u64>,
    #[schemars(length(max = Note::MAX_LENGTH))]
    pub note: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ScheduledMaintenance {
    pub window: MaintenanceWindow,
    /// The leases that may still have devices when it begins. None of them is ended for it.
    pub in_the_way: Vec<Lease>,
    /// The waiting leases that can start only after it.
    pub delayed: Vec<LeaseId>,
    pub simulated: bool,
}
