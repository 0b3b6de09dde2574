//! What each queue holds, may hold and waits for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use hostler_api::Backlog;
use hostler_core::{
    Amount, Device, DeviceId, Holdings, Inventory, LeaseState, Ledger, Portion, Queue, WHOLE,
};
use hostler_engine::clock;

use super::samples::{Metric, SampleSet, gauge};

const LIMIT: [&str; 2] = ["queue", "key"];

const LEASES: Metric<2> = gauge("hostler_leases", ["queue", "state"], "Leases by state.");
const HELD: Metric<3> = gauge(
    "hostler_queue_held_devices",
    ["queue", "resource", "class"],
    "What a queue's leases hold, shares included.",
);
const WANTED: Metric<2> =
    gauge("hostler_queue_wanted_devices", ["queue", "class"], "What a queue's waiters ask for.");
const LONGEST_WAIT: Metric<1> = gauge(
    "hostler_queue_longest_wait_seconds",
    ["queue"],
    "How long a queue's oldest waiter has waited, or 0 if it has none.",
);
const LATE: Metric<1> = gauge(
    "hostler_queue_late_bookings",
    ["queue"],
    "Bookings whose start has passed, and that do not have their devices yet.",
);
const GUARANTEED: Metric<2> =
    gauge("hostler_queue_guaranteed_devices", LIMIT, "What a queue is guaranteed.");
const MAXIMUM: Metric<2> =
    gauge("hostler_queue_maximum_devices", LIMIT, "What a queue may hold at most.");
const PER_USER: Metric<2> =
    gauge("hostler_queue_per_user_devices", LIMIT, "What each user may hold in a queue.");
const COUNTED: Metric<2> = gauge(
    "hostler_queue_counted_devices",
    LIMIT,
    "What a queue holds of a class or resource that one of its limits names.",
);

/// What a request says of amounts.
type Amounts<'a> = (&'a BTreeMap<String, u32>, &'a BTreeSet<DeviceId>, Option<Portion>);

#[derive(Default)]
struct Sums<'a> {
    by_state: BTreeMap<&'static str, usize>,
    held: Holdings,
    /// Counts the waiters for each distinct request, so that equal requests are evaluated once.
    requests: BTreeMap<Amounts<'a>, u64>,
    longest_wait: Duration,
    late_bookings: usize,
}

pub fn show(samples: &mut SampleSet, ledger: &Ledger, backlog: &[Backlog]) {
    let now = clock::now();
    let waited = |now: SystemTime, since| now.duration_since(since).unwrap_or_default();
    let mut all: BTreeMap<&str, Sums> = BTreeMap::new();
    for lease in ledger.leases().filter(|lease| lease.within.is_none()) {
        let sums = all.entry(&ledger.queues().get(&lease.terms.queue).name).or_default();
        *sums.by_state.entry(lease.state().word()).or_default() += 1;
        sums.held.add_allocations(lease.devices());
        if lease.state() == LeaseState::Waiting {
            let amounts = (&lease.request.resources, &lease.request.devices, lease.request.part);
            *sums.requests.entry(amounts).or_default() += 1;
            sums.longest_wait = sums.longest_wait.max(waited(now, lease.created));
        }
        let is_due = lease.booking().is_some_and(|it| it.start <= clock::shown(now));
        sums.late_bookings += usize::from(is_due && lease.state() == LeaseState::Booked);
    }
    for Backlog { queue, request, waiting, created, .. } in
        backlog.iter().filter(|it| it.waiting > 0)
    {
        let sums = all.entry(&ledger.queues().get(queue).name).or_default();
        *sums.by_state.entry(LeaseState::Waiting.word()).or_default() += *waiting as usize;
        let amounts = (&request.resources, &request.devices, request.part);
        *sums.requests.entry(amounts).or_default() += u64::from(*waiting);
        sums.longest_wait = sums.longest_wait.max(waited(clock::shown(now), *created));
    }
    // Each class and resource, with the first device that it covers.
    let devices = ledger.inventory().devices().iter().rev();
    let examples = devices.flat_map(|it| [(&*it.class, it), (&*it.resource, it)]).collect();
    for queue in ledger.queues().iter() {
        let sums = all.remove(&*queue.name).unwrap_or_default();
        show_holders(samples, queue, &sums, &examples);
        show_waiters(samples, queue, &sums, &examples, ledger.inventory());
    }
}

type Examples<'a> = BTreeMap<&'a str, &'a Device>;

fn show_holders(samples: &mut SampleSet, queue: &Queue, sums: &Sums, examples: &Examples) {
    let name = &*queue.name;
    for state in LeaseState::ALL.iter().map(|state| state.word()) {
        samples.set(&LEASES, [name, state], sums.by_state.get(state).map_or(0.0, |&n| n as f64));
    }
    examples.values().for_each(|it| samples.set(&HELD, [name, &it.resource, &it.class], 0.0));
    for (resource, class, amount) in sums.held.iter() {
        samples.set(&HELD, [name, resource, class], amount.devices());
    }
    for (metric, limits) in
        [(&GUARANTEED, &queue.guaranteed), (&MAXIMUM, &queue.maximum), (&PER_USER, &queue.per_user)]
    {
        for (key, limit) in limits {
            samples.set(metric, [name, key], limit.devices());
            samples.set(&COUNTED, [name, key], sums.held.of(key).devices());
        }
    }
}

fn show_waiters(
    samples: &mut SampleSet,
    queue: &Queue,
    sums: &Sums,
    examples: &Examples,
    inventory: &Inventory,
) {
    samples.set(&LONGEST_WAIT, [&queue.name], sums.longest_wait.as_secs_f64());
    samples.set(&LATE, [&queue.name], sums.late_bookings as f64);

    let mut wanted = BTreeMap::from_iter(examples.values().map(|it| (&*it.class, Amount(0))));
    for (&amounts, waiters) in &sums.requests {
        for (class, amount) in wants(amounts, examples, inventory) {
            let sum = &mut wanted.entry(class).or_default().0;
            *sum = sum.saturating_add(amount.0.saturating_mul(*waiters));
        }
    }
    for (class, amount) in wanted {
        samples.set(&WANTED, [&queue.name, class], amount.devices());
    }
}

/// Returns amounts by class. Unknown resources are left out, so that users cannot create series.
fn wants<'a>(
    (resources, named, part): Amounts,
    examples: &Examples<'a>,
    inventory: &'a Inventory,
) -> impl Iterator<Item = (&'a str, Amount)> {
    let covered =
        |device: &Device| resources.iter().any(|(key, &n)| n > 0 && device.answers_to(key));
    let named = named.iter().filter_map(|id| inventory.get(id)).filter(|device| !covered(device));
    let counted =
        resources.iter().filter_map(|(key, &count)| Some((*examples.get(&**key)?, count)));
    let all = Vec::from_iter(counted.filter(|&(_, n)| n > 0).chain(named.map(|it| (it, 1))));
    let is_shared = hostler_core::subjects(all.iter().map(|&(device, _)| device));
    all.into_iter().map(move |(device, count)| {
        let share = if is_shared(device) { part.and_then(|part| part.of(device)) } else { None };
        (&*device.class, Amount(u64::from(count) * u64::from(share.unwrap_or(WHOLE))))
    })
}
