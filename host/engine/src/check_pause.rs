//! Keeps the health checks away from devices during a step that may reset them.

use std::time::Duration;

use hostler_core::DeviceId;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::Engine;
use crate::devices::PauseCause;
use crate::runtime::{Pending, lock};

/// The checks resume when this is dropped, which locks the node's state. Log lines wait until then.
#[must_use]
pub(crate) struct CheckPause<'a> {
    engine: &'a Engine,
    devices: Vec<DeviceId>,
    cause: PauseCause,
}

impl Engine {
    pub(crate) fn pause_checks(&self, devices: Vec<DeviceId>, cause: PauseCause) -> CheckPause<'_> {
        let mut state = self.state();
        devices.iter().for_each(|id| state.devices.pauses.begin(id, cause));
        CheckPause { engine: self, devices, cause }
    }
}

impl CheckPause<'_> {
    /// Resumes the checks, and waits at most `limit` until the plugins have judged the devices and
    /// the lines that were logged meanwhile.
    pub async fn end(self, limit: Duration) {
        let engine = self.engine;
        let judges = {
            let state = engine.state();
            let inventory = state.ledger().inventory();
            let positions = self.devices.iter().filter_map(|id| inventory.position(id));
            let judges =
                positions.flat_map(|at| state.plugins.health_plugins_for(inventory.plugin(at)));
            Vec::from_iter(judges.map(String::from))
        };
        drop(self);
        let pending = watch::Sender::new(0);
        for (plugin, requests, _) in &lock(&engine.checkers).tasks {
            if judges.contains(&plugin.manifest().name) {
                drop(requests.send(vec![Pending::new(&pending)]));
            }
        }
        // A slow plugin continues in the background.
        let _ = timeout(limit, Pending::all(&pending)).await;
    }
}

impl Drop for CheckPause<'_> {
    fn drop(&mut self) {
        let mut state = self.engine.state();
        self.devices.iter().for_each(|id| state.devices.pauses.end(id, self.cause));
        self.engine.device_events.arrived.send_replace(());
    }
}
