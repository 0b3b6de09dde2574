//! The last hour of each device's utilisation, kept in memory.

use std::collections::{BTreeMap, VecDeque};
use std::iter::repeat_n;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use hostler_api::UtilisationHistory;
use hostler_core::DeviceId;
use hostler_engine::runtime::lock;
use hostler_engine::{Engine, NodeState};
use hostler_linux::boot;
use tokio::time::{MissedTickBehavior, interval};

const STEP: Duration = Duration::from_secs(5);
const SAMPLES: usize = 720;
/// A plugin could report new devices at every discovery.
const MAX_DEVICES: usize = 1024;

#[derive(Default)]
pub struct Samples {
    times_ms: VecDeque<u64>,
    /// Each series is as long as `times_ms`, and has at least one value.
    devices: BTreeMap<DeviceId, VecDeque<Option<f32>>>,
}

impl Samples {
    fn add(&mut self, time_ms: u64, mut current: BTreeMap<DeviceId, f32>) {
        if self.times_ms.len() == SAMPLES {
            self.times_ms.pop_front();
            self.devices.values_mut().for_each(|values| _ = values.pop_front());
        }
        self.devices.retain(|id, values| {
            values.push_back(current.remove(id));
            values.iter().rev().any(Option::is_some)
        });
        for (id, value) in current.into_iter().take(MAX_DEVICES - self.devices.len()) {
            let earlier = repeat_n(None, self.times_ms.len());
            self.devices.insert(id, earlier.chain([Some(value)]).collect());
        }
        self.times_ms.push_back(time_ms);
    }

    pub fn last(&self, count: usize) -> UtilisationHistory {
        let first = self.times_ms.len().saturating_sub(count);
        let tail = |(id, values): (&DeviceId, &VecDeque<_>)| {
            (id.clone(), values.range(first..).copied().collect())
        };
        UtilisationHistory {
            step_ms: STEP.as_millis() as u64,
            times_ms: self.times_ms.range(first..).copied().collect(),
            devices: self.devices.iter().map(tail).collect(),
        }
    }
}

/// Samples the latest health checks' readings, and so never waits for a driver.
pub async fn run(engine: Arc<Engine>, samples: Arc<Mutex<Samples>>) {
    let mut ticks = interval(STEP);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let current = current(&engine.state());
        let now = boot::wall_clock().duration_since(UNIX_EPOCH).unwrap_or_default();
        lock(&samples).add(now.as_millis() as u64, current);
    }
}

fn current(state: &NodeState) -> BTreeMap<DeviceId, f32> {
    let mut current = BTreeMap::new();
    // A check that was under way when maintenance began leaves readings that nothing renews.
    if state.ledger().maintenance().is_some() {
        return current;
    }
    for (at, device) in state.ledger().inventory().devices().iter().enumerate() {
        let readings = state.devices.health.readings(state.ledger().inventory(), at);
        let ratio = |name| {
            let ratio = readings.get(name).filter(|ratio| (0.0..=1.0).contains(*ratio))?;
            Some((ratio * 1000.0).round() as f32 / 1000.0)
        };
        current.extend(ratio("utilisation").map(|ratio| (device.id.clone(), ratio)));
        if let Some((card, ratio)) = device.parent.clone().zip(ratio("card-utilisation")) {
            current.entry(card).or_insert(ratio);
        }
    }
    current
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(name: &str) -> DeviceId {
        name.parse().expect("a plain name")
    }

    #[test]
    fn unknown_reading_is_a_gap_and_not_zero() {
        let mut samples = Samples::default();
        samples.add(1, [(id("a"), 0.5)].into());
        samples.add(2, [(id("b"), 1.0)].into());
        samples.add(3, [(id("a"), 0.0)].into());
        let all = samples.last(usize::MAX);
        assert_eq!(all.devices[&id("a")], [Some(0.5), None, Some(0.0)]);
        assert_eq!(all.devices[&id("b")], [None, Some(1.0), None]);
        assert_eq!(samples.last(2).times_ms, [2, 3]);
        assert_eq!(samples.last(2).devices[&id("a")], [None, Some(0.0)]);
    }

    #[test]
    fn history_is_bounded_in_time_and_in_devices() {
        let mut samples = Samples::default();
        samples.add(0, (0..2 * MAX_DEVICES).map(|n| (id(&format!("gone{n}")), 1.0)).collect());
        assert_eq!(samples.last(1).devices.len(), MAX_DEVICES);
        (1..=SAMPLES).for_each(|time| samples.add(time as u64, [(id("stays"), 0.5)].into()));
        let all = samples.last(usize::MAX);
        assert_eq!((all.times_ms.len(), all.times_ms[0]), (SAMPLES, 1));
        assert_eq!(Vec::from_iter(all.devices.keys()), [&id("stays")]);
        assert_eq!(all.devices[&id("stays")].len(), SAMPLES);
    }
}
