//! What the engine has counted since the daemon started.

use std::collections::BTreeSet;

use hostler_core::{Ledger, Outcome};
use hostler_engine::counters::{Counters, QueueCounters};

use super::samples::{Metric, SampleSet, counter, gauge, histogram};

const STARTED: Metric<0> =
    gauge("hostler_start_timestamp_seconds", [], "When the daemon started, and its counters did.");
const WAIT: Metric<1> =
    histogram("hostler_lease_wait_seconds", ["queue"], "From a request until its grant.");
const ALLOCATION: Metric<0> = histogram(
    "hostler_lease_allocation_seconds",
    [],
    "From a request's turn until its devices are chosen, recorded and enforced.",
);
const PREPARATION: Metric<0> = histogram(
    "hostler_lease_preparation_seconds",
    [],
    "From a grant until its plugins have the devices ready, where they must.",
);
const ENDED: Metric<2> =
    counter("hostler_leases_ended_total", ["queue", "outcome"], "Leases that have ended, by why.");
const USED: Metric<2> = counter(
    "hostler_queue_used_seconds_total",
    ["queue", "resource"],
    "Device-seconds that a queue's leases have kept busy.",
);
const MEASURED: Metric<2> = counter(
    "hostler_queue_measured_seconds_total",
    ["queue", "resource"],
    "Device-seconds that a queue's leases have held while their utilisation was known.",
);
const PREEMPTED: Metric<2> = counter(
    "hostler_queue_preempted_seconds_total",
    ["queue", "resource"],
    "Device-seconds that a queue's preempted leases had held, from their grant to their end.",
);

pub fn show(samples: &mut SampleSet, counters: &Counters, ledger: &Ledger) {
    samples.time(&STARTED, [], counters.started);
    samples.histogram(&ALLOCATION, [], &counters.allocations);
    samples.histogram(&PREPARATION, [], &counters.preparations);
    // Zeros are shown, or Prometheus would not see the first event as an increase.
    let zeros = QueueCounters::default();
    let resources = BTreeSet::from_iter(ledger.inventory().devices().iter().map(|it| &it.resource));
    for name in ledger.queues().iter().map(|queue| &*queue.name) {
        let QueueCounters { waits, ended, uses, preempted } =
            counters.queues.get(name).unwrap_or(&zeros);
        samples.histogram(&WAIT, [name], waits);
        // A reboot ends a lease before there is a daemon to count it.
        for outcome in Outcome::ALL.iter().filter(|&&outcome| outcome != Outcome::Reboot) {
            let count = ended.get(outcome.word()).copied().unwrap_or(0);
            samples.set(&ENDED, [name, outcome.word()], count as f64);
        }
        for resource in resources.iter().copied().chain(preempted.keys()) {
            samples.set(&PREEMPTED, [name, resource], *preempted.get(resource).unwrap_or(&0.0));
        }
        for (resource, tally) in uses {
            samples.set(&USED, [name, resource], tally.used_seconds);
            samples.set(&MEASURED, [name, resource], tally.measured_seconds);
        }
    }
}
