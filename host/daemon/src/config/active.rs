//! The configuration in force, and whether the files differ from it.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use hostler_api::Configuration;
use hostler_core::awaits_restart;

use super::restart::Fixed;
use super::{Config, ConfigFiles};
use crate::notify::Notifier;

#[derive(Clone)]
pub struct ActiveConfig {
    pub config: Arc<Config>,
    pub files: Arc<ConfigFiles>,
    pub status: Configuration,
    /// Serves the `[notify]` tables. A reload hands it on.
    pub notifier: Arc<Notifier>,
}

impl ActiveConfig {
    /// Warns of a refused file, and of changes that need a restart.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let error = self.status.error.as_ref();
        let refusal = error.map(|it| format!("the configuration stays as it was: {}", it.message));
        refusal.into_iter().chain(awaits_restart(&self.status.needs_restart))
    }
}

impl ConfigFiles {
    /// The status of a configuration that has just been read.
    pub(crate) fn status(&self, fixed: Fixed, needs_restart: Vec<String>) -> Configuration {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        Configuration {
            loaded: SystemTime::now(),
            error: None,
            needs_restart,
            fixed,
            drop_in_dir: self.folder.as_deref().map(text),
            drop_ins: self.drop_ins.iter().map(|source| text(&source.path)).collect(),
        }
    }
}
