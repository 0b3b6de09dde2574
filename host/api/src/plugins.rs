//! The state of each plugin.

use std::path::Path;

use hostler_core::words;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

words! {
    #[derive(Default)]
    PluginState {
        #[default]
        Loading = "loading",
        Active = "active",
        /// The latest call of one of its functions failed.
        Failing = "failing",
        /// It failed repeatedly, and is not called for a while.
        Quarantined = "quarantined",
        /// It could not be loaded.
        Refused = "refused",
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Plugin {
    pub name: String,
    /// Null for a bundled plugin.
    pub file: Option<String>,
    /// The version that is running, which is not the file's version if the file was refused.
    pub version: Option<String>,
    pub digest: Option<String>,
    /// The names of the trusted keys that have signed the running version.
    #[serde(default)]
    pub signed_by: Vec<String>,
    /// Where the daemon keeps its copy of the running version. Null for a bundled plugin.
    #[serde(default)]
    pub kept_copy: Option<String>,
    pub exports: Vec<String>,
    pub state: PluginState,
    /// Why its file was refused, or its latest failure.
    pub error: Option<String>,
    /// True if its file or the configuration has changed, and the daemon has not yet applied that.
    pub pending: bool,
    pub calls: Vec<Calls>,
    /// The latest few distinct requests that the sandbox denied it.
    pub denied: Vec<String>,
    /// The vendor programs that its manifest names and that the daemon cannot run.
    #[serde(default)]
    pub missing_programs: Vec<MissingProgram>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MissingProgram {
    /// The executable's file name.
    pub program: String,
    pub problem: String,
    pub remedy: String,
    /// Whether the plugin works without it until an operator orders a reset.
    pub only_for_reset: bool,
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
