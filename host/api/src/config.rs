//! How the daemon's configuration stands.

use std::collections::BTreeMap;
use std::time::SystemTime;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Configuration {
    /// When the one in force was read.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "crate::Timestamp")]
    pub loaded: SystemTime,
    /// Why the file as it is now is not in force.
    pub error: Option<ConfigError>,
    /// The keys that have changed in the file, and keep their old values until a restart.
    pub needs_restart: Vec<String>,
    /// The values of the keys that are read only at start, except those that a flag overrides.
    pub fixed: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ConfigError {
    /// From 1. Null if it is about the whole file.
    pub line: Option<usize>,
    pub message: String,
}
