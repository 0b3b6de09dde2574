//! How each plugin is doing.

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
