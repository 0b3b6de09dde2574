//! The handle through which tasks and front ends reach the node.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hostler_core::{LeaseId, LeaseState};
use hostler_linux::Isolator;
use hostler_sandbox::{CallError, Discoverer};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::accounts::Accounts;
use crate::device_events::DeviceEventLog;
use crate::hardware::Machine;
use crate::holder_search::HolderSearch;
use crate::isolation::FenceManager;
use crate::plugins::{Checkers, DiscoveryWorkers, PluginRegistry, ProgramSearch};
use crate::runtime::{Pending, lock};
use crate::settings::{Paths, Settings};
use crate::stamp::Stamp;
use crate::state::NodeState;
use crate::store::Disk;

pub struct Engine {
    pub paths: Paths,
    /// The simulated node's name, if the hardware is not real.
    pub simulation: Option<String>,
    pub machine: Machine,
    pub device_events: Arc<DeviceEventLog>,
    pub isolator: Arc<Isolator>,
    pub fence: FenceManager,
    pub programs: ProgramSearch,
    pub(crate) settings: watch::Sender<Arc<Settings>>,
    /// The configuration file's stamp when it was last read, even if it was invalid.
    pub(crate) config_stamp: watch::Sender<Option<Stamp>>,
    pub(crate) accounts: Mutex<Arc<Accounts>>,
    pub(crate) registry: Mutex<PluginRegistry>,
    pub(crate) discovery: Mutex<DiscoveryWorkers>,
    /// How many of the plugins that were present at start have not finished their first discovery.
    pub(crate) undiscovered: watch::Sender<usize>,
    /// Whether the front ends have recorded what their managers have running.
    pub(crate) started: watch::Sender<bool>,
    pub(crate) checkers: Mutex<Checkers>,
    pub(crate) changing_maintenance: tokio::sync::Mutex<()>,
    pub(crate) holder_search: HolderSearch,
    pub(crate) disk: Mutex<Disk>,
    /// How many of the store's changes are on the disk. The task that holds the lock does the sync.
    pub(crate) synced: tokio::sync::Mutex<Option<u64>>,
    pub(crate) state: Mutex<NodeState>,
}

impl Engine {
    /// Locks the node's state. Nothing slow may happen while the lock is held.
    pub fn state(&self) -> MutexGuard<'_, NodeState> {
        lock(&self.state)
    }

    /// Returns the current settings. A reload replaces them, so callers must not keep them for
    /// long.
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    pub fn accounts(&self) -> Arc<Accounts> {
        lock(&self.accounts).clone()
    }

    pub fn registry(&self) -> MutexGuard<'_, PluginRegistry> {
        lock(&self.registry)
    }

    pub(crate) fn discovery(&self) -> MutexGuard<'_, DiscoveryWorkers> {
        lock(&self.discovery)
    }

    pub fn set_accounts(&self, accounts: Accounts) {
        *lock(&self.accounts) = Arc::new(accounts);
    }

    /// Applies new settings. The caller must already have applied them to the fence.
    pub fn configure(&self, settings: Settings) {
        let before = self.settings.send_replace(Arc::new(settings));
        self.state().set_settings(self.settings());
        if self.settings().discovery != before.discovery {
            self.discovery().rediscover(|| None);
        }
    }

    pub fn config_stamp(&self) -> Option<Stamp> {
        *self.config_stamp.borrow()
    }

    /// Records which version of the configuration was read, and has each plugin validated again.
    pub fn set_config_stamp(&self, stamp: Option<Stamp>) {
        self.config_stamp.send_replace(stamp);
    }

    /// Ends the start, once the front ends have recorded what their managers have running.
    pub fn start_granting(&self) {
        self.started.send_replace(true);
        self.state().resume();
    }

    /// Whether a plugin that was present at start has not finished its first discovery.
    pub fn is_discovering(&self) -> bool {
        *self.undiscovered.borrow() > 0
    }

    /// Returns once [`Self::is_discovering`] is false.
    pub async fn discovered(&self) {
        Pending::all(&self.undiscovered).await;
    }

    /// Runs discovery and then the health checks, and waits at most `limit` for each.
    pub async fn rediscover(&self, limit: Duration) {
        let pending = watch::Sender::new(0);
        self.discovery().rediscover(|| Some(Pending::new(&pending)));
        // A slow plugin continues in the background.
        let _ = timeout(limit, Pending::all(&pending)).await;
        self.check_now(limit).await;
    }

    /// Looks again for the running plugins' vendor programs.
    pub async fn search_programs(&self) {
        let plugins = self.registry().running(&[]);
        self.programs.refresh(plugins, self.machine.cached_hardware()).await;
    }

    /// Runs the health checks, and waits at most `limit` for them.
    pub async fn check_now(&self, limit: Duration) {
        let pending = watch::Sender::new(0);
        for (_, requests, _) in &lock(&self.checkers).tasks {
            drop(requests.send(vec![Pending::new(&pending)]));
        }
        let _ = timeout(limit, Pending::all(&pending)).await;
    }

    /// Makes a call on a plugin's thread, after those that are already waiting there.
    pub async fn ask_plugin<T: Send + 'static>(
        &self,
        plugin: &str,
        call: impl FnOnce(&mut Discoverer) -> Result<T, CallError> + Send + 'static,
    ) -> Result<T, String> {
        let answer = self.discovery().call(plugin, call);
        let answer = answer.await.map_err(|_| format!("plugin {plugin} is not loaded"))?;
        answer.map_err(|error| error.to_string())
    }

    /// Returns once a lease is not in this state.
    pub async fn wait_while(&self, id: LeaseId, state: LeaseState) {
        while self.lease_changes(id, state).await {}
    }

    /// Returns true when a lease changes, or false at once if the lease is not in this state.
    pub async fn lease_changes(&self, id: LeaseId, lease_state: LeaseState) -> bool {
        let mut watch = {
            let mut state = self.state();
            if state.ledger().state(id) != Some(lease_state) {
                return false;
            }
            state.watch(id)
        };
        // Nothing is ever sent: the change drops the sender.
        let _ = watch.changed().await;
        true
    }
}
