//! What the steps of each lease have noticed about its processes. None of it is stored.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use hostler_core::{Blocker, DeviceId, LeaseId};
use hostler_linux::MemoryCap;
use tokio::sync::Mutex;

/// What the daemon knows of one lease's caps.
#[derive(Default)]
pub(crate) struct LeaseCaps {
    /// Held while they are being set, read or lifted.
    pub turn: Arc<Mutex<()>>,
    /// `None` until the first attempt has ended.
    pub found: Option<BTreeMap<DeviceId, MemoryCap>>,
    /// Whether the lease was active under an earlier daemon, so that its command may be running.
    pub is_restored: bool,
}

#[derive(Default)]
pub struct LeaseNotes {
    pub(crate) blockers: HashMap<LeaseId, Vec<Blocker>>,
    warnings: HashMap<LeaseId, String>,
    pub(crate) stuck: HashSet<LeaseId>,
    pub(crate) caps: HashMap<LeaseId, LeaseCaps>,
}

impl LeaseNotes {
    /// The processes that keep a lease releasing.
    pub fn blockers(&self, id: LeaseId) -> &[Blocker] {
        self.blockers.get(&id).map_or(&[], Vec::as_slice)
    }

    /// Whether processes outside a lease that has ended have long kept its devices open.
    pub fn is_stuck(&self, id: LeaseId) -> bool {
        self.stuck.contains(&id)
    }

    /// What is wrong with a running job.
    pub fn warning(&self, id: LeaseId) -> Option<&String> {
        self.warnings.get(&id)
    }

    pub fn warnings(&self) -> &HashMap<LeaseId, String> {
        &self.warnings
    }

    pub(crate) fn set_warning(&mut self, id: LeaseId, warning: Option<String>) {
        let earlier = self.warnings.remove(&id);
        if let Some(warning) = warning {
            if earlier.as_ref() != Some(&warning) {
                tracing::warn!(lease = id.0, "{warning}");
            }
            self.warnings.insert(id, warning);
        }
    }

    pub(crate) fn forget(&mut self, id: LeaseId) {
        self.blockers.remove(&id);
        self.warnings.remove(&id);
        self.stuck.remove(&id);
        self.caps.remove(&id);
    }
}
