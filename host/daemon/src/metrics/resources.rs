//! The node's totals for each resource.

use std::collections::BTreeMap;

use hostler_core::{Amount, Condition};

use super::devices::{State, booked};
use super::sheet::{Metric, Sheet, gauge};
use crate::books::Books;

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

pub fn show(sheet: &mut Sheet, books: &Books, states: &[State], utilisations: &[Option<f64>]) {
    let (mut by_resource, mut by_health) = (BTreeMap::<_, Vec<usize>>::new(), BTreeMap::new());
    for (at, device) in books.ledger().inventory().devices().iter().enumerate() {
        by_resource.entry([&*device.resource, &*device.class]).or_default().push(at);
        for &health in Condition::ALL {
            let counts = states[at] != State::Partitioned && books.health(at).condition == health;
            *by_health.entry([&*device.resource, health.word()]).or_insert(0.0) +=
                f64::from(counts);
        }
    }
    by_health.into_iter().for_each(|(labels, count)| sheet.set(&BY_HEALTH, labels, count));

    let free = books.ledger().available();
    for (labels @ [resource, class], positions) in by_resource {
        let all = || positions.iter().copied();
        for state in State::ALL {
            let count = all().filter(|&at| states[at] == state).count();
            sheet.set(&BY_STATE, [resource, class, state.word()], count as f64);
        }
        let leasable = all().filter(|&at| states[at] != State::Partitioned);
        let allocated = Amount(leasable.map(|at| booked(books, at).0).sum());
        let available = Amount(all().map(|at| u64::from(free[at])).sum());
        sheet.set(&CAPACITY, labels, all().filter(|&at| states[at].is_capacity()).count() as f64);
        sheet.set(&ALLOCATED, labels, allocated.devices());
        sheet.set(&AVAILABLE, labels, available.devices());

        let known = || all().filter_map(|at| utilisations[at]);
        let measured = known().count() as f64;
        sheet.set(&MEASURED, labels, measured);
        sheet.set(&UTILISATION, labels, (measured > 0.0).then(|| known().sum::<f64>() / measured));
    }
}
