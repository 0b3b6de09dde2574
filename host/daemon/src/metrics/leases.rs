//! What each lease holds and uses. A waiter has no series of its own.

use hostler_core::{Amount, Lease, Workload};
use hostler_engine::{NodeState, clock};

use super::samples::{Metric, SampleSet, counter, gauge};

/// How many pairs of a lease and a device are shown. Only tiny shares can reach it.
const MAX_HOLDINGS: usize = 1024;

const LEASE: [&str; 7] = ["lease", "user", "queue", "namespace", "pod", "application", "container"];
const HOLDING: [&str; 9] = [
    "lease",
    "user",
    "queue",
    "namespace",
    "pod",
    "application",
    "container",
    "device",
    "resource",
];

const GRANTED: Metric<7> =
    gauge("hostler_lease_granted_timestamp_seconds", LEASE, "When a lease got its devices.");
const IDLE: Metric<7> = gauge("hostler_lease_idle", LEASE, "1 if a lease has been found idle.");
const DEVICE_IDLE: Metric<9> = gauge(
    "hostler_lease_device_idle",
    HOLDING,
    "1 if a lease has been found to leave a device idle.",
);
const HELD: Metric<9> =
    gauge("hostler_lease_held_ratio", HOLDING, "How much of a device a lease holds.");
const UTILISATION: Metric<9> = gauge(
    "hostler_lease_utilisation_ratio",
    HOLDING,
    "How busy a lease's own processes keep a device, from 0 to 1.",
);
const MEMORY_USED: Metric<9> = gauge(
    "hostler_lease_memory_used_bytes",
    HOLDING,
    "The memory that a lease's own processes use on a device.",
);
const MEMORY_BOOKED: Metric<9> =
    gauge("hostler_lease_memory_booked_bytes", HOLDING, "The memory that a share stands for.");
const USED: Metric<9> = counter(
    "hostler_lease_used_seconds_total",
    HOLDING,
    "A lease's utilisation of a device over time: a minute at 50% is 30 seconds.",
);
const MEASURED: Metric<9> = counter(
    "hostler_lease_measured_seconds_total",
    HOLDING,
    "For how long a lease's utilisation of a device was known.",
);
const OMITTED: Metric<0> = gauge(
    "hostler_omitted_leases",
    [],
    "Leases that hold devices and have no series in this scrape, for being too many.",
);

pub fn show(samples: &mut SampleSet, state: &NodeState) {
    let (mut holdings, mut omitted) = (0, 0.0);
    // An inner lease is skipped, because its outer lease already counts its devices.
    for lease in state.ledger().holding().filter(|lease| lease.within.is_none()) {
        holdings += lease.devices().len();
        if holdings <= MAX_HOLDINGS {
            show_one(samples, state, lease);
        } else {
            omitted += 1.0;
        }
    }
    samples.set(&OMITTED, [], omitted);
}

fn show_one(samples: &mut SampleSet, state: &NodeState, lease: &Lease) {
    let queue = &*state.ledger().queues().get(&lease.terms.queue).name;
    let (id, user) = (&*lease.id.to_string(), &*lease.user.name);
    let names = lease.terms.workload.as_ref().map(Workload::names).unwrap_or_default();
    let [namespace, pod, application, container] = names.map(Option::unwrap_or_default);
    let labels = [id, user, queue, namespace, pod, application, container];
    lease.grant.iter().for_each(|grant| samples.time(&GRANTED, labels, clock::shown(grant.time)));
    samples.flag(&IDLE, labels, state.usage.idle(lease).is_some());
    let idle = state.usage.idle_devices(lease);
    for (held, usage) in lease.devices().iter().zip(state.usage.of(lease)) {
        let (device, resource) = (held.id.as_str(), &*held.resource);
        let labels = [id, user, queue, namespace, pod, application, container, device, resource];
        samples.set(&HELD, labels, Amount(held.share.into()).devices());
        samples.flag(&DEVICE_IDLE, labels, idle.contains_key(&held.id));
        samples.set(&UTILISATION, labels, usage.utilisation);
        samples.set(&MEMORY_USED, labels, usage.memory.map(|bytes| bytes as f64));
        samples.set(&MEMORY_BOOKED, labels, held.memory.map(|bytes| bytes as f64));
        if usage.measured_seconds > 0.0 {
            samples.set(&USED, labels, usage.used_seconds);
            samples.set(&MEASURED, labels, usage.measured_seconds);
        }
    }
}
