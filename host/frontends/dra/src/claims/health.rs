//! Tells kubelet the health of the devices that claims have, which it shows in their pods' status.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hostler_core::{Availability, Condition, DeviceId};
use hostler_engine::{Engine, NodeState};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};

use super::record;
use crate::kubelet::DeviceHealth;

/// kubelet takes 30 seconds of silence for unknown health.
const REPEAT_INTERVAL: Duration = Duration::from_secs(10);

/// Sends a report whenever it differs from the last, until kubelet hangs up.
pub async fn stream(engine: Arc<Engine>, reports: mpsc::Sender<Vec<DeviceHealth>>) {
    let mut availability = engine.state().wakers.availability_changes();
    let (mut events, mut ticks) = (engine.state().journal.changes(), interval(REPEAT_INTERVAL));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last = Vec::new();
    loop {
        let is_due = tokio::select! {
            _ = ticks.tick() => true,
            _ = availability.changed() => false,
            _ = events.changed() => false,
            () = reports.closed() => return,
        };
        let is_discovering = engine.is_discovering();
        let now = report(&engine.state(), is_discovering);
        if is_due || now != last {
            last.clone_from(&now);
            // If kubelet has hung up, the next round sees that.
            drop(reports.send(now).await);
        }
    }
}

fn report(state: &NodeState, is_discovering: bool) -> Vec<DeviceHealth> {
    let given = record::live(state).into_values().flat_map(|record| record.given);
    // Several claims may have shares of one device.
    let devices = BTreeMap::from_iter(given.map(|it| ((it.pool, it.name), it.devices)));
    let health = |((pool, name), ids): ((String, String), Vec<DeviceId>)| {
        let worst = ids.iter().map(|id| health_of(state, id, is_discovering)).max();
        worst.map(|(condition, message)| DeviceHealth { pool, name, condition, message })
    };
    devices.into_iter().filter_map(health).collect()
}

fn health_of(state: &NodeState, id: &DeviceId, is_discovering: bool) -> (Condition, String) {
    let Some(at) = state.ledger().inventory().position(id) else {
        let condition = if is_discovering { Condition::Unknown } else { Condition::Unhealthy };
        return (condition, format!("the node does not list {id} now"));
    };
    let health = state.devices.health.of(at);
    match (health.condition, state.ledger().availability(at)) {
        (Condition::Healthy, Availability::Checking) => {
            (Condition::Unknown, "it has not been checked yet".into())
        }
        (condition, _) => (condition, health.reason.clone().unwrap_or_default()),
    }
}
