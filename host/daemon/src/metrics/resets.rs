//! How the resets of each device have ended.

use hostler_core::ResetStage;
use hostler_engine::NodeState;

use super::samples::{Metric, SampleSet, counter};

const RESETS: Metric<5> = counter(
    "hostler_device_resets_total",
    ["device", "resource", "index", "trigger", "outcome"],
    "Resets of a device that have ended, by who ordered them and whether it was well afterwards.",
);

pub fn show(samples: &mut SampleSet, state: &NodeState) {
    for device in state.ledger().inventory().devices() {
        let (id, index) = (device.id.as_str(), &*device.index.to_string());
        let counts = state.counters.resets.get(&device.id);
        // Zeros are shown from the fault on, or Prometheus would not see the first reset.
        if counts.is_none() && state.devices.resets.resetter(device).is_none() {
            continue;
        }
        for (trigger, is_automatic) in [("operator", false), ("automatic", true)] {
            for outcome in [ResetStage::Done, ResetStage::Failed].map(ResetStage::word) {
                let count = counts.and_then(|it| it.get(&(is_automatic, outcome)));
                let labels = [id, &*device.resource, index, trigger, outcome];
                samples.set(&RESETS, labels, count.copied().unwrap_or(0) as f64);
            }
        }
    }
}
