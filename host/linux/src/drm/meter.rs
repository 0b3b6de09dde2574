//! Turns the clients' counters into what a set of processes uses of a device.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hostler_core::CountedUse;

use super::fdinfo::{Client, Engine, Memory};

/// What one process has open of one device.
#[derive(Clone, Debug, Default)]
pub struct Holding {
    pub clients: Vec<Client>,
    /// It may use the device in a way that its clients do not show: it has another of the device's
    /// nodes open, or a descriptor that cannot be read or that has no counters.
    pub is_opaque: bool,
}

/// Follows the clients of one device from one scan to the next.
#[derive(Default)]
pub struct Meter {
    last_scan: Option<Duration>,
    /// The engines of each client at that scan.
    counters: BTreeMap<u64, BTreeMap<String, Engine>>,
}

/// What the processes used of one device between two scans.
#[derive(Debug, Default)]
pub struct Interval {
    /// The ids of each process's clients. A process that holds nothing is left out.
    processes: BTreeMap<u32, Vec<u64>>,
    opaque: BTreeSet<u32>,
    clients: BTreeMap<u64, ClientUse>,
}

#[derive(Debug)]
struct ClientUse {
    /// The part of each group of engines that it kept busy, if that is known.
    engines: Option<BTreeMap<String, f64>>,
    memory: Option<Memory>,
    has_active_buffers: bool,
}

impl Meter {
    /// Takes a scan that was made at the time `now`.
    pub fn advance(&mut self, now: Duration, scan: BTreeMap<u32, Holding>) -> Interval {
        let (mut interval, mut counters) = (Interval::default(), BTreeMap::new());
        for (pid, Holding { clients, is_opaque }) in scan {
            interval.opaque.extend(is_opaque.then_some(pid));
            interval.processes.insert(pid, clients.iter().map(|client| client.id).collect());
            for mut client in clients {
                if counters.contains_key(&client.id) {
                    continue;
                }
                let engines = self.rates(now, &mut client);
                let Client { id, memory, has_active_buffers, .. } = client;
                interval.clients.insert(id, ClientUse { engines, memory, has_active_buffers });
                counters.insert(id, client.engines);
            }
        }
        (self.last_scan, self.counters) = (Some(now), counters);
        interval
    }

    /// Also raises each counter that has stepped back, which a driver's may do for a while.
    fn rates(&self, now: Duration, client: &mut Client) -> Option<BTreeMap<String, f64>> {
        let (then, before) = (self.last_scan?, &self.counters);
        let mut rates = Vec::new();
        for (name, engine) in &mut client.engines {
            // A new client has done all its work since the last scan.
            let own = before.get(&client.id).and_then(|engines| engines.get(name));
            let old = own.map_or(0, |it| it.busy);
            engine.busy = engine.busy.max(old);
            let span = match engine.clock {
                None => Some(now.saturating_sub(then).as_nanos() as f64),
                // All clients see one clock, which starts again when the device loses power.
                Some(clock) => {
                    let earlier = own.or_else(|| before.values().find_map(|it| it.get(name)));
                    earlier.and_then(|it| clock.checked_sub(it.clock?)).map(|ticks| ticks as f64)
                }
            };
            let rate = match (engine.busy - old, span) {
                (0, _) => Some(0.0),
                (busy, Some(span @ 1.0..)) => Some(busy as f64 / span / engine.capacity as f64),
                _ => None,
            };
            rates.push(rate.map(|rate| (name.clone(), rate)));
        }
        if rates.is_empty() { None } else { rates.into_iter().collect() }
    }
}

impl Interval {
    /// The processes that have the device open, or may have.
    pub fn processes(&self) -> BTreeSet<u32> {
        self.processes.keys().copied().collect()
    }

    /// What these processes used together. A client that several of them have open counts once.
    pub fn use_by(&self, pids: &BTreeSet<u32>) -> CountedUse {
        let ids = pids.iter().filter_map(|pid| self.processes.get(pid)).flatten();
        let ids = BTreeSet::from_iter(ids);
        let clients = Vec::from_iter(ids.into_iter().filter_map(|id| self.clients.get(id)));
        if !self.opaque.is_disjoint(pids) {
            return CountedUse::default();
        }
        CountedUse { utilisation: utilisation(&clients), memory: memory(&clients) }
    }
}

/// That of the busiest group of engines.
fn utilisation(clients: &[&ClientUse]) -> Option<f64> {
    let mut sums = BTreeMap::<&str, f64>::new();
    for client in clients {
        for (name, rate) in client.engines.as_ref()? {
            *sums.entry(name).or_default() += rate;
        }
    }
    let busiest = sums.into_values().fold(0.0, f64::max).min(1.0);
    // Some drivers count only when work leaves an engine, which a long job may not do for hours.
    let is_still = |client: &ClientUse| client.engines.iter().flatten().all(|(_, &it)| it == 0.0);
    let may_be_hidden = clients.iter().any(|it| it.has_active_buffers && is_still(it));
    (!may_be_hidden).then_some(busiest)
}

/// The clients may all share the same buffers, and a sum that is too high could end a job.
fn memory(clients: &[&ClientUse]) -> Option<u64> {
    let each: Vec<Memory> = clients.iter().map(|client| client.memory).collect::<Option<_>>()?;
    let shared = each.iter().map(|memory| memory.shared).max().unwrap_or(0);
    Some(each.iter().fold(shared, |sum, memory| sum.saturating_add(memory.private)))
}
