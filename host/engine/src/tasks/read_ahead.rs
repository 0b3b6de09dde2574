//! Reads the descriptors of resting processes while devices are leased, so that the search for
//! holders at a lease's end need not.

use std::sync::Arc;
use std::time::Duration;

use hostler_core::{DeviceNode, Ledger};
use hostler_linux::boot;

use crate::Engine;
use crate::polling::{NEARLY_A_SECOND, sleep_to_tick};
use crate::runtime::{lock, off_thread};

/// The pause is this many times as long as the processor time of the last reading.
const PAUSE_FACTOR: u32 = 200;
const MAX_PAUSE: Duration = Duration::from_secs(120);

pub async fn follow(engine: Arc<Engine>) {
    let mut cost = Duration::ZERO;
    loop {
        sleep_to_tick((cost * PAUSE_FACTOR).clamp(NEARLY_A_SECOND, MAX_PAUSE)).await;
        cost = Duration::ZERO;
        if engine.state().ledger().holding().all(|lease| lease.devices().is_empty()) {
            continue;
        }
        let (nodes, cache) = (stand_ins(engine.state().ledger()), engine.holder_search.cache());
        cost = off_thread(move || {
            let began = boot::thread_time();
            if let Err(error) = lock(&cache).read_ahead(&nodes) {
                tracing::warn!("{error}");
            }
            boot::thread_time().saturating_sub(began)
        })
        .await;
    }
}

/// The cache remembers every character device without being told.
fn stand_ins(ledger: &Ledger) -> Vec<DeviceNode> {
    let nodes = ledger.inventory().devices().iter().flat_map(|device| &device.nodes);
    nodes.filter(|node| node.number.is_none()).cloned().collect()
}
