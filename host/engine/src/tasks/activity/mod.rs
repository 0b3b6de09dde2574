//! A task for each vendor's plugin, which counts the processes that compute on its devices.
//!
//! A count follows each round of health checks, so that it shares their snapshot of the driver. A
//! request that could be granted asks for one more.

mod attribution;
mod drm_use;
mod quiet;
mod search;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hostler_core::{Device, DeviceId, DeviceSample};
use hostler_sandbox::{Plugin, ProcessLister};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use self::attribution::DeviceProcesses;
use self::drm_use::DrmMeters;
use self::quiet::QuietDevices;
use self::search::HolderSearch;
use crate::Engine;
use crate::devices::PauseCause;
use crate::processes::{ends, owners};
use crate::runtime::{Pending, off_thread};
use crate::state::NodeState;

/// A plugin that takes longer than this has failed to list the processes.
const LIST_TIMEOUT: Duration = Duration::from_secs(5);
/// Limits the counts after exits, so that a stream of short processes cannot keep the daemon busy.
const MIN_EXIT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    /// There are new readings.
    Round,
    /// There are new readings, and a caller waits for the result.
    Asked,
    NewDevice,
    /// A process without a lease has ended.
    ProcessExit,
    /// Free devices are about to be granted.
    Request,
}

/// A plugin's list of the processes on one device.
enum Listing {
    Pids(BTreeSet<u32>),
    Unsupported,
    Failed,
}

pub struct ProcessCounter {
    engine: Arc<Engine>,
    plugin: Plugin,
    lister: Arc<Mutex<ProcessLister>>,
    /// The plugin has no health checks, whose rounds would set the pace.
    has_own_timer: bool,
    search: HolderSearch,
    quiet: QuietDevices,
    drm: DrmMeters,
    /// For each device, the processes without a lease at the last count.
    unleased: HashMap<DeviceId, BTreeSet<u32>>,
    /// The processes that the driver lists and `/proc` does not.
    hidden: BTreeSet<u32>,
    /// Each task ends when a process without a lease does.
    exits: JoinSet<()>,
}

impl ProcessCounter {
    /// Returns `None` for a plugin that does not discover devices.
    pub fn new(engine: &Arc<Engine>, plugin: &Plugin, has_own_timer: bool) -> Option<Self> {
        Some(Self {
            lister: Arc::new(Mutex::new(plugin.process_lister(engine.machine.cached_hardware())?)),
            engine: engine.clone(),
            plugin: plugin.clone(),
            has_own_timer,
            search: HolderSearch::default(),
            quiet: QuietDevices::default(),
            drm: DrmMeters::default(),
            unleased: HashMap::new(),
            hidden: BTreeSet::new(),
            exits: JoinSet::new(),
        })
    }

    /// Runs until the sender of `rounds` is dropped.
    pub async fn run(
        mut self,
        mut rounds: mpsc::UnboundedReceiver<Vec<Pending>>,
        mut recounts: mpsc::UnboundedReceiver<Pending>,
    ) {
        let mut inventory_changes = self.engine.state().wakers.inventory_changes();
        inventory_changes.mark_changed();
        let (mut next_round, mut next_exit) = (Instant::now(), Instant::now());
        loop {
            let mut awaited = Vec::new();
            let exit = async {
                sleep_until(next_exit).await;
                self.exits.join_next().await
            };
            let cause = tokio::select! {
                request = rounds.recv() => {
                    let Some(first) = request else { return };
                    awaited.extend(first);
                    awaited.extend(std::iter::from_fn(|| rounds.try_recv().ok()).flatten());
                    if awaited.is_empty() { Cause::Round } else { Cause::Asked }
                }
                Some(request) = recounts.recv() => {
                    awaited.push(request);
                    Cause::Request
                }
                () = sleep_until(next_round), if self.has_own_timer => Cause::Round,
                Some(_) = exit => Cause::ProcessExit,
                _ = inventory_changes.changed() => Cause::NewDevice,
            };
            self.count(cause).await;
            // The interval may have been shortened.
            let latest = Instant::now() + self.engine.settings().health.interval;
            next_round = if cause == Cause::Round { latest } else { next_round.min(latest) };
            if cause == Cause::ProcessExit {
                next_exit = Instant::now() + MIN_EXIT_INTERVAL;
            }
        }
    }

    async fn count(&mut self, cause: Cause) {
        let name = self.plugin.manifest().name.clone();
        let (devices, any_new) = devices_to_count(&self.engine.state(), &name);
        let is_frozen =
            self.plugin.manifest().capabilities.nvml && self.engine.machine.is_driver_closed();
        if devices.is_empty() || is_frozen || (cause == Cause::NewDevice && !any_new) {
            return;
        }
        let has_readings = matches!(cause, Cause::Round | Cause::Asked);
        let fresh = self.has_own_timer || !has_readings;
        let idle_memory = |device: &Device| {
            let readings = self.engine.state().devices.health.readings_by(&device.id, &name);
            DeviceSample { readings: &readings, listed: None, unseen: false }.resting()
        };
        let idle_memory = Vec::from_iter(devices.iter().map(idle_memory));
        let is_quiet = |(device, &memory): (&Device, _)| {
            cause == Cause::Round && self.quiet.is_still_empty(&device.id, memory)
        };
        let quiet = Vec::from_iter(devices.iter().zip(&idle_memory).map(is_quiet));
        let mut listings = self.list(&devices, &quiet, fresh).await;

        // A listed process that `/proc` lacks has just ended, or is hidden from the daemon. Only
        // a list that was made afterwards tells which.
        let listed = all_pids(&listings);
        let mut missing = off_thread(move || owners::missing(listed)).await;
        if !missing.is_subset(&self.hidden) {
            listings = self.list(&devices, &quiet, true).await;
            missing = &missing & &all_pids(&listings);
        }
        self.hidden = missing;
        for at in (0..devices.len()).filter(|&at| !quiet[at]) {
            let empty = matches!(&listings[at], Listing::Pids(pids) if pids.is_empty());
            self.quiet.record(&devices[at].id, if empty { idle_memory[at] } else { None });
        }

        let unlisted = devices.iter().zip(&listings);
        let unlisted = unlisted.filter(|(_, listing)| !matches!(listing, Listing::Pids(_)));
        let unlisted = Vec::from_iter(unlisted.map(|(device, _)| device));
        let mut open = self.search.holders(&self.engine, &unlisted, cause != Cause::Round).await;

        // Leases are looked up last, so that a process that is listed has its lease by now.
        let mut found = Vec::new();
        for (device, listing) in devices.into_iter().zip(listings) {
            let mut candidates = open.remove(&device.id).unwrap_or_default();
            let listed = match listing {
                Listing::Pids(pids) => Some(pids),
                Listing::Unsupported => None,
                Listing::Failed => {
                    candidates.extend(self.unleased.get(&device.id).into_iter().flatten());
                    None
                }
            };
            candidates.extend(listed.iter().flatten());
            let state = self.engine.state();
            let readings = state.devices.health.readings_by(&device.id, &name);
            let claimants = owners::claimants(&state, &device.id);
            let Device { id, nodes, .. } = device;
            found.push(DeviceProcesses { id, nodes, readings, listed, candidates, claimants });
        }
        // NVML has figures for every process, and its driver has no counters.
        let needs_counters = has_readings && !self.plugin.manifest().capabilities.nvml;
        let counted = if needs_counters { self.drm.measure(&found).await } else { HashMap::new() };
        let (hidden, known) = (self.hidden.clone(), std::mem::take(&mut self.unleased));
        let services = self.engine.settings().isolation.system_services.clone();
        let attribute = move |device: DeviceProcesses| {
            let counted = counted.get(&device.id);
            device.attribute(counted, &hidden, &known, &services)
        };
        let answers: Vec<_> = off_thread(move || found.into_iter().map(attribute).collect()).await;

        let (mut samples, mut watched) = (Vec::new(), JoinSet::new());
        for (sample, unleased, first) in answers {
            self.unleased.insert(sample.device.clone(), unleased);
            // Watching one process is enough, because the device is not free before it ends.
            if let Some(process) = first {
                watched.spawn(async move { ends(&process).await });
            }
            samples.push(sample);
        }
        self.exits = watched;
        self.engine.state().record_processes(samples, has_readings);
    }

    /// Returns a listing for each device. The plugin is not asked about the `quiet` ones.
    async fn list(&self, devices: &[Device], quiet: &[bool], fresh: bool) -> Vec<Listing> {
        if fresh && self.plugin.manifest().capabilities.nvml {
            let machine = self.engine.machine.clone();
            drop(off_thread(move || machine.ask_driver()).await);
        }
        let lister = self.lister.clone();
        let to_query = Vec::from_iter(devices.iter().cloned().zip(quiet.iter().copied()));
        let asking = off_thread(move || {
            // The last call may still be stuck, and threads must not pile up behind it.
            let mut lister = lister.try_lock().ok()?;
            let ask = |(device, is_quiet): &(Device, bool)| {
                if *is_quiet {
                    return Listing::Pids(BTreeSet::new());
                }
                match lister.processes(device) {
                    Ok(Some(pids)) => Listing::Pids(pids.into_iter().collect()),
                    Ok(None) => Listing::Unsupported,
                    Err(_) => Listing::Failed,
                }
            };
            Some(Vec::from_iter(to_query.iter().map(ask)))
        });
        let listings = timeout(LIST_TIMEOUT, asking).await.ok().flatten();
        listings.unwrap_or_else(|| devices.iter().map(|_| Listing::Failed).collect())
    }
}

/// A plugin's devices that can be used now, and whether one of them has yet to be counted.
/// The processes of a partitioned card are counted with its partitions.
fn devices_to_count(state: &NodeState, plugin: &str) -> (Vec<Device>, bool) {
    if state.ledger().maintenance().is_some() {
        return (Vec::new(), false);
    }
    let inventory = state.ledger().inventory();
    let all = inventory.devices().iter().enumerate();
    let own = all.filter(|&(at, _)| inventory.plugin(at) == plugin).map(|(_, device)| device);
    let parents = BTreeSet::from_iter(own.clone().filter_map(|device| device.parent.as_ref()));
    let is_counted = |it: &&Device| {
        !parents.contains(&it.id) && state.devices.pauses.cause(it) != Some(PauseCause::Resetting)
    };
    let devices = Vec::from_iter(own.filter(is_counted).cloned());
    let any_new = devices.iter().any(|device| !state.devices.occupants.is_counted(&device.id));
    (devices, any_new)
}

fn all_pids(listings: &[Listing]) -> BTreeSet<u32> {
    let pids = listings.iter().filter_map(|listing| match listing {
        Listing::Pids(pids) => Some(pids),
        _ => None,
    });
    pids.flatten().copied().collect()
}
