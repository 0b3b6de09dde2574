//! Looks for the plugins' vendor programs, which may be on a network file system that hangs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hostler_sandbox::{Hardware, MissingProgram, Plugin};
use tokio::time::timeout;

use crate::runtime::{lock, off_thread};

/// After this, the last search's result is shown.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct ProgramSearch {
    /// Held by the thread that searches, so that threads do not pile up behind one that is stuck.
    turn: Arc<tokio::sync::Mutex<()>>,
    missing: Arc<Mutex<BTreeMap<String, Vec<MissingProgram>>>>,
}

impl ProgramSearch {
    /// What the last search found missing for the plugin of this name.
    pub fn missing(&self, plugin: &str) -> Vec<MissingProgram> {
        lock(&self.missing).get(plugin).cloned().unwrap_or_default()
    }

    /// Brings [`Self::missing`] up to date.
    pub(crate) async fn refresh(&self, plugins: Vec<Plugin>, hardware: Hardware) {
        let search = async {
            let (turn, missing) = (self.turn.clone().lock_owned().await, self.missing.clone());
            off_thread(move || {
                let of = |it: &Plugin| (it.manifest().name.clone(), it.missing_programs(&hardware));
                let found = plugins.iter().map(of).collect();
                *lock(&missing) = found;
                drop(turn);
            })
            .await;
        };
        let _ = timeout(SEARCH_TIMEOUT, search).await;
    }
}
