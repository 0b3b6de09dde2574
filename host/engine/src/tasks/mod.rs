//! The engine's background tasks.

mod activity;
pub mod fence;
mod health;
pub mod history;
pub mod hotplug;
pub mod job_inspection;
pub mod plugin_reloader;
pub mod read_ahead;
pub mod stopped_waiters;
pub mod upkeep;

use std::sync::Arc;

use tokio::sync::mpsc;

use crate::Engine;
use crate::plugins::Report;

/// Applies the discovery threads' reports to the node's state.
pub async fn receive_findings(engine: Arc<Engine>, mut reports: mpsc::Receiver<Report>) {
    while let Some(report) = reports.recv().await {
        // A plugin that has been replaced may report late.
        if !engine.discovery().has(&report.plugin) {
            continue;
        }
        let (mut state, name) = (engine.state(), &report.plugin.manifest().name);
        match report.found {
            Some(Ok(findings)) => {
                state.record_findings(name, report.plugin.fingerprint(), findings)
            }
            Some(Err(error)) => state.record_discovery_error(name, error.to_string()),
            None => {}
        }
    }
}
