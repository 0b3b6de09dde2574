//! The node's totals for each resource.

use std::collections::BTreeMap;

use hostler_api::DeviceState;
use hostler_core::{Amount, Condition};
use hostler_engine::NodeState;

use super::samples::{Metric, SampleSet, gauge};
use crate::views::booked;

const RESOURCE: [&str; 2] = ["resource", "class"];

const BY_HEALTH: Metric<2> = gauge(
    "hostler_devices",
    ["resource", "health"],
    "Devices by health, with partitions in place of their card.",
);
const BY_STATE: Metric<3> = gauge(
    "hostler_resource_devices",
    ["resource", "class", "state"],
    "Devices by whether they can be leased, or why not.",
);
const CAPACITY: Metric<2> =
    gauge("hostler_resource_capacity_devices", RESOURCE, "What the node can lease in all.");
const ALLOCATED: Metric<2> =
    gauge("hostler_resource_allocated_devices", RESOURCE, "What leases hold, shares included.");
const AVAILABLE: Metric<2> =
    gauge("hostler_resource_available_devices", RESOURCE, "What is free to be granted now.");
const UTILISATION: Metric<2> = gauge(
    "hostler_resource_utilisation_ratio",
    RESOURCE,
    "The mean utilisation of the devices that have one, from 0 to 1.",
);
const MEASURED: Metric<2> =
    gauge("hostler_resource_measured_devices", RESOURCE, "Devices whose utilisation is known.");

pub fn show(
    samples: &mut SampleSet,
    state: &NodeState,
    states: &[DeviceState],
    utilisations: &[Option<f64>],
) {
    let (mut by_resource, mut by_health) = (BTreeMap::<_, Vec<usize>>::new(), BTreeMap::new());
    for (at, device) in state.ledger().inventory().devices().iter().enumerate() {
        by_resource.entry([&*device.resource, &*device.class]).or_default().push(at);
        for &health in Condition::ALL {
            let counts = states[at] != DeviceState::Partitioned
                && state.devices.health.of(at).condition == health;
            *by_health.entry([&*device.resource, health.word()]).or_insert(0.0) +=
                f64::from(counts);
        }
    }
    by_health.into_iter().for_each(|(labels, count)| samples.set(&BY_HEALTH, labels, count));

    let free = state.ledger().available();
    for (labels @ [resource, class], positions) in by_resource {
        let all = || positions.iter().copied();
        for &wanted in DeviceState::ALL {
            let count = all().filter(|&at| states[at] == wanted).count();
            samples.set(&BY_STATE, [resource, class, wanted.word()], count as f64);
        }
        let leasable = all().filter(|&at| states[at] != DeviceState::Partitioned);
        let allocated = Amount(leasable.map(|at| booked(state, at).0).sum());
        let available = Amount(all().map(|at| u64::from(free[at])).sum());
        samples.set(&CAPACITY, labels, all().filter(|&at| is_capacity(states[at])).count() as f64);
        samples.set(&ALLOCATED, labels, allocated.devices());
        samples.set(&AVAILABLE, labels, available.devices());

        let known = || all().filter_map(|at| utilisations[at]);
        let measured = known().count() as f64;
        samples.set(&MEASURED, labels, measured);
        samples.set(
            &UTILISATION,
            labels,
            (measured > 0.0).then(|| known().sum::<f64>() / measured),
        );
    }
}

/// Whether a device can be leased now, or later without an operator's help.
fn is_capacity(state: DeviceState) -> bool {
    use DeviceState::{Checking, Occupied, Resetting, Usable};
    matches!(state, Occupied | Resetting | Checking | Usable)
}
