//! The configuration in force, and whether the file differs from it.

use std::sync::Arc;

use hostler_api::Configuration;
use hostler_core::awaits_restart;

use super::{Config, Source};
use crate::notify::Notifier;

#[derive(Clone)]
pub struct ActiveConfig {
    pub config: Arc<Config>,
    pub source: Arc<Source>,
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
