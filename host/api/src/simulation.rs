//! What can be done to simulated hardware.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Injection {
    Log { line: String },
    Write { path: String, value: String },
    Fault { device: String, fault: SimFault },
    Use(SimUse),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SimFault {
    Lost,
    Hang,
    Ecc,
    Clear,
}

/// Makes a real process compute on a simulated device.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SimUse {
    pub device: String,
    pub pid: i32,
    /// From 0 to 1.
    #[serde(default)]
    pub utilisation: f64,
    /// In bytes.
    #[serde(default)]
    pub memory: u64,
    /// The driver lists the process, but only the device's totals show what it uses.
    #[serde(default)]
    pub no_figures: bool,
    #[serde(default)]
    pub stop: bool,
}
