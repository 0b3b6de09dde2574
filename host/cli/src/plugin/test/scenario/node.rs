//! A simulated node with its plugins, on a clock that moves only when a scenario waits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, ensure};
use hostler_core::partitions::Site;
use hostler_core::{
    Availability, Device, DeviceId, Findings, Inventory, Now, Reach, ResetAttempts, Uptime, span,
};
use hostler_daemon::Workbench;
use hostler_linux::kernel_log::Reader;
use hostler_sandbox::{Discoverer, Hardware, Interface, Plugin, Source};
use hostler_sim::Simulation;

use super::health::{Judges, Round};
use super::jobs::Jobs;
use super::script::FileChange;
use super::trace::Trace;

/// Every round of checks is really run, so one wait may have only this many.
const MAX_ROUNDS: u32 = 20_000;

pub struct Vendor {
    pub plugin: Plugin,
    pub discoverer: Discoverer,
    found: Findings,
}

pub struct Node {
    pub bench: Workbench,
    pub simulation: Arc<Simulation>,
    pub hardware: Hardware,
    /// The bundled plugins, and last the one that is tested.
    pub plugins: Vec<Plugin>,
    pub vendors: Vec<Vendor>,
    pub inventory: Arc<Inventory>,
    pub judges: Judges,
    pub jobs: Jobs,
    pub trace: Trace,
    pub now: Now,
    pub on_reset: Vec<FileChange>,
    pub reset_attempts: BTreeMap<DeviceId, ResetAttempts>,
    /// For each card whose automatic reset waits for a job, all that the reset will reach.
    pub waiting_resets: BTreeMap<DeviceId, Reach>,
    /// For each card, the parts that the scenario has made.
    pub own_parts: BTreeMap<DeviceId, BTreeSet<Site>>,
    log: Reader,
    next_round: Uptime,
    next_discovery: Uptime,
}

impl Node {
    /// Finds the devices and checks them, as a daemon does when it starts.
    pub fn start(bench: Workbench, source: Source, time: SystemTime) -> anyhow::Result<Self> {
        let simulation = bench.simulation().context("a scenario needs a simulated node")?;
        let (trace, mut hardware) = (Trace::default(), bench.hardware.clone());
        hardware.observer = Some(trace.observer(simulation.clone()));
        // Nothing real is at stake, and `plugin test` without a scenario checks the grant.
        let tested = bench.load(source, true).context("cannot load the plugin")?;
        let mut plugins = bench.bundled(&[Interface::Discovery, Interface::Health])?;
        plugins.retain(|bundled| bundled.manifest().name != tested.manifest().name);
        plugins.push(tested.clone());
        plugins.iter().for_each(Plugin::disable_quarantine);
        let vendor = |plugin: &Plugin| {
            let discoverer = plugin.discoverer(hardware.clone())?;
            Some(Vendor { plugin: plugin.clone(), discoverer, found: Findings::default() })
        };

        let clean_checks = bench.settings().health.clean_checks.get();
        let mut judges = Judges::new(&plugins, &hardware, clean_checks, &trace);
        let (mut log, mut uptime) = (Reader::open(&bench.kernel_log)?, Duration::from_hours(1));
        // A recording's lines keep their times, and the scenario begins after the last of them.
        while let Some(record) = log.read()? {
            uptime = uptime.max(Duration::from_micros(record.microseconds));
            if record.is_from_kernel() {
                judges.add_line(record);
            }
        }
        let now = Now { uptime: Uptime(uptime), time };
        let mut node = Self {
            vendors: plugins.iter().filter_map(vendor).collect(),
            jobs: Jobs::new(&bench, &tested),
            inventory: Arc::default(),
            on_reset: Vec::new(),
            reset_attempts: BTreeMap::new(),
            waiting_resets: BTreeMap::new(),
            own_parts: BTreeMap::new(),
            next_round: now.uptime.after(bench.settings().health.interval),
            next_discovery: now.uptime.after(bench.settings().discovery.interval),
            bench,
            simulation,
            hardware,
            plugins,
            judges,
            trace,
            now,
            log,
        };
        node.discover();
        node.check(Round::Timed)?;
        Ok(node)
    }

    pub fn tested(&self) -> &Plugin {
        &self.plugins[self.plugins.len() - 1]
    }

    /// A device and its position, by its id, its PCI address, or a label like `gpu:3`.
    pub fn find(&self, name: &str) -> anyhow::Result<(usize, &Device)> {
        let device = self.inventory.find(name).map_err(|unknown| {
            let all =
                self.inventory.devices().iter().map(|it| format!("{} ({})", it.label(), it.id));
            let all = crate::output::some_of(all, 8);
            let problem = unknown.to_string();
            let problem = problem.trim_end_matches("; `hostler devices` lists them");
            anyhow!(
                "{problem}\n  the node has {}",
                if all.is_empty() { "no devices" } else { &all }
            )
        })?;
        Ok((self.inventory.position(&device.id).context("it has vanished")?, device))
    }

    /// A partition's card if that is listed, and otherwise the device itself.
    pub fn card_of(&self, at: usize) -> (usize, Device) {
        let card = self.inventory.devices()[at].parent.as_ref();
        let at = card.and_then(|id| self.inventory.position(id)).unwrap_or(at);
        (at, self.inventory.devices()[at].clone())
    }

    /// No job gets a device that a waiting reset needs, or that reset might wait for good.
    pub fn availability(&self, at: usize) -> Availability {
        let availability = self.judges.availability(&self.inventory, at);
        let is_needed =
            self.waiting_resets.values().any(|it| it.covers(&self.inventory.devices()[at]));
        if is_needed && availability.is_leasable() {
            return Availability::Resetting("about to be reset".into());
        }
        availability
    }

    /// A plugin that fails keeps its last devices.
    pub fn discover(&mut self) {
        for vendor in &mut self.vendors {
            match vendor.discoverer.discover() {
                Ok(found) => vendor.found = found,
                Err(error) => self.trace.fail(error),
            }
        }
        let (last, first): (Vec<_>, Vec<_>) =
            self.vendors.iter().partition(|it| it.plugin.gives_way());
        let others = Vec::from_iter(first.iter().map(|it| &it.found));
        let rest = Vec::from_iter(last.iter().map(|it| it.found.giving_way_to(&others, |_| false)));
        let names = first.iter().chain(&last).map(|it| it.plugin.manifest().name.as_str());
        let found = others.iter().copied().chain(rest.iter().map(|found| &**found));
        let mut inventory = Inventory::join(names.zip(found));
        self.bench.annotate(&mut inventory);
        if inventory != *self.inventory {
            self.inventory = Arc::new(inventory);
            self.jobs.state.ledger.set_inventory(self.inventory.clone());
        }
    }

    /// Takes in the lines that the kernel has logged, as of the scenario's time.
    pub fn read_log(&mut self) -> anyhow::Result<()> {
        while let Some(mut record) = self.log.read()? {
            record.microseconds = self.now.uptime.0.as_micros() as u64;
            self.judges.add_line(record);
        }
        Ok(())
    }

    /// Has the plugins judge the devices, and then lets the jobs follow.
    pub fn check(&mut self, round: Round) -> anyhow::Result<()> {
        self.read_log()?;
        self.judges.check(&self.inventory, round, self.now);
        self.serve()
    }

    /// Runs, in order, all that falls due within this time.
    pub fn wait(&mut self, time: Duration) -> anyhow::Result<()> {
        let settings = self.bench.settings();
        let (interval, discovery_interval) =
            (settings.health.interval, settings.discovery.interval);
        let longest = interval.min(discovery_interval) * MAX_ROUNDS;
        ensure!(
            time <= longest,
            "one wait may last {} with these intervals, since every check is really run\n  \
             help: raise them, as with `set health.interval = \"10m\"` and \
             `set discovery.interval = \"1h\"`",
            span(longest)
        );
        let end = self.now.uptime.after(time);
        let mut next_reset = self.reset_automatically()?;
        while self.now.uptime < end {
            let tick = self.jobs.state.next_tick(self.now).filter(|&due| due > self.now.uptime);
            let next = self.next_round.min(self.next_discovery).min(end);
            let next = tick.into_iter().chain(next_reset).fold(next, Uptime::min);
            self.now = Now { uptime: next, time: self.now.time + (next.0 - self.now.uptime.0) };
            if next == self.next_discovery {
                self.next_discovery = next.after(discovery_interval);
                self.discover();
            }
            let round = if next == self.next_round { Round::Timed } else { Round::NewDevices };
            if round == Round::Timed {
                self.next_round = next.after(interval);
            }
            self.check(round)?;
            next_reset = self.reset_automatically()?;
        }
        Ok(())
    }
}
