//! Drains of devices, and maintenance of the whole node.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
