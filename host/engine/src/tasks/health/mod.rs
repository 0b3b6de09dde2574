//! A task for each health plugin, which checks its devices on a timer and on device events.

mod call;
mod events;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use hostler_core::{Device, DeviceId, LeaseState, Trigger};
use hostler_linux::boot;
use hostler_sandbox::{HealthChecker, Plugin};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use self::call::Check;
use self::events::Cursor;
use super::activity::ProcessCounter;
use crate::Engine;
use crate::device_events::Position;
use crate::devices::{CheckTrigger, PauseMark};
use crate::plugins::CheckRequests;
use crate::runtime::{Pending, lock, off_thread};

/// Starts and stops tasks, so that exactly these plugins check health and count processes.
pub fn follow(engine: &Arc<Engine>, plugins: &[Plugin]) {
    let mut checkers = lock(&engine.checkers);
    let gone = checkers.tasks.extract_if(.., |(plugin, ..)| !plugins.contains(plugin));
    gone.for_each(|(.., task)| task.abort());
    for plugin in plugins {
        if checkers.tasks.iter().any(|(running, ..)| running == plugin) {
            continue;
        }
        let health_checker = plugin.health_checker(engine.machine.cached_hardware());
        let (counts, count_requests) = mpsc::unbounded_channel();
        let counter = ProcessCounter::new(engine, plugin, health_checker.is_none());
        let counting = counter.map(|counter| {
            let recounts = checkers.recounts.subscribe(&plugin.manifest().name);
            tokio::spawn(counter.run(count_requests, recounts))
        });
        if let Some(health_checker) = health_checker {
            let (checks, check_requests) = mpsc::unbounded_channel();
            let checker = Checker::new(engine.clone(), plugin.clone(), health_checker);
            // The counter ends with the checker, which holds its only sender.
            let task = tokio::spawn(checker.run(check_requests, counts));
            checkers.tasks.push((plugin.clone(), checks, task.abort_handle()));
        } else if let Some(task) = counting {
            checkers.tasks.push((plugin.clone(), counts, task.abort_handle()));
        }
    }
}

struct Checker {
    engine: Arc<Engine>,
    plugin: Plugin,
    health_checker: Arc<Mutex<HealthChecker>>,
    cursors: HashMap<DeviceId, Cursor>,
    /// Driver events before this position were for an earlier version of the plugin.
    events_from: Position,
    /// What the driver last listed.
    listed: Option<Vec<String>>,
    /// The pauses that had ended when the last round began, and so before the driver was asked.
    round_began: PauseMark,
}

impl Checker {
    fn new(engine: Arc<Engine>, plugin: Plugin, health_checker: HealthChecker) -> Self {
        let events_from = engine.device_events.backlog().end();
        let health_checker = Arc::new(Mutex::new(health_checker));
        Self {
            engine,
            plugin,
            health_checker,
            cursors: HashMap::new(),
            events_from,
            listed: None,
            round_began: PauseMark::default(),
        }
    }

    async fn run(
        mut self,
        mut requests: mpsc::UnboundedReceiver<Vec<Pending>>,
        counts: CheckRequests,
    ) {
        let mut arrived = self.engine.device_events.arrived.subscribe();
        let mut inventory_changes = self.engine.state().wakers.inventory_changes();
        let (mut next_round, mut awaited) = (Instant::now(), Vec::new());
        let mut saw_maintenance = false;
        loop {
            awaited.extend(std::iter::from_fn(|| requests.try_recv().ok()).flatten());
            let due = next_round <= Instant::now();
            // After a maintenance the driver's last snapshot is out of date, so a round is needed.
            let maintenance_ended = saw_maintenance && !self.in_maintenance();
            let full_round = due || maintenance_ended || !awaited.is_empty() || self.any_resumed();
            saw_maintenance = self.in_maintenance();
            if full_round {
                self.round_began = self.engine.state().devices.pauses.mark();
                self.cursors.values_mut().for_each(|cursor| cursor.paused = false);
                self.engine.device_events.backlog().expire(std::time::Instant::now());
                self.ask_driver(&mut arrived).await;
            }
            let devices = self.devices();
            for device in &devices {
                let name = &self.plugin.manifest().name;
                let checked = self.engine.state().devices.health.is_checked(&device.id, name);
                let can_wait = checked && (!full_round || self.is_being_prepared(device));
                saw_maintenance |= self.in_maintenance();
                if can_wait || saw_maintenance || self.is_starting(device) {
                    continue;
                }
                // The device's events come first, or it would count as checked with a fault unread.
                let end = self.engine.device_events.backlog().end();
                while self.is_behind(device, end) {
                    self.check_events(&devices).await;
                }
                if self.is_paused(device) {
                    continue;
                }
                let trigger = if due { CheckTrigger::Scheduled } else { CheckTrigger::OnDemand };
                self.check(device, trigger).await;
                if arrived.has_changed().is_ok_and(|changed| changed) {
                    arrived.mark_unchanged();
                    self.check_events(&devices).await;
                }
            }
            // The interval may have been shortened.
            let latest = Instant::now() + self.engine.settings().health.interval;
            next_round = if due { latest } else { next_round.min(latest) };
            if full_round {
                // A plugin that does no discovery has no counter, so the requests are dropped.
                drop(counts.send(std::mem::take(&mut awaited)));
            }
            // Each device gets one batch at a time, so that a flood takes turns with the timer.
            if self.check_events(&devices).await || self.any_resumed() {
                continue;
            }
            tokio::select! {
                () = sleep_until(next_round) => {}
                Some(request) = requests.recv() => awaited.extend(request),
                _ = arrived.changed() => {}
                _ = inventory_changes.changed() => {}
            }
        }
    }

    /// During maintenance only events are checked, because that touches no device.
    fn in_maintenance(&self) -> bool {
        self.engine.state().ledger().maintenance().is_some()
    }

    /// A pause lasts for this plugin until its next round, because the driver's snapshot may be from
    /// the middle of the step.
    fn is_paused(&self, device: &Device) -> bool {
        self.engine.state().devices.pauses.overlaps(device, self.round_began)
    }

    /// Whether a pause of one of this plugin's devices has ended since the last round began.
    fn any_resumed(&self) -> bool {
        let resumed = |it| self.engine.state().devices.pauses.has_ended_since(it, self.round_began);
        let any_ended = self.engine.state().devices.pauses.mark() != self.round_began;
        any_ended && self.devices().iter().any(resumed)
    }

    /// A check would find a starting device missing, and `health.evict` would end its job. While
    /// the driver is closed for a reset, its snapshot shows nothing of the present.
    fn is_starting(&self, device: &Device) -> bool {
        let machine = &self.engine.machine;
        self.plugin.manifest().capabilities.nvml
            && (machine.is_driver_closed() || machine.is_starting(&device.id.to_string()))
    }

    /// Whether another plugin is preparing a device. That may reset the device, as loading an FPGA
    /// does, and this plugin would take the dropped link for a fault.
    fn is_being_prepared(&self, device: &Device) -> bool {
        let state = self.engine.state();
        let (ledger, inventory) = (state.ledger(), state.ledger().inventory());
        let is_preparing =
            |id| ledger.get(id).is_some_and(|it| it.state() == LeaseState::Preparing);
        device.steps.prepare
            && inventory.position(&device.id).is_some_and(|at| {
                inventory.plugin(at) != self.plugin.manifest().name
                    && ledger.holders(at).any(is_preparing)
            })
    }

    fn devices(&self) -> Vec<Device> {
        let (state, manifest) = (self.engine.state(), self.plugin.manifest());
        let inventory = state.ledger().inventory();
        let is_checked = |at| manifest.capabilities.judge || inventory.plugin(at) == manifest.name;
        let all = inventory.devices().iter().enumerate();
        all.filter(|&(at, _)| is_checked(at)).map(|(_, device)| device.clone()).collect()
    }

    /// Refreshes the driver's snapshot, and checks device events meanwhile.
    async fn ask_driver(&mut self, arrived: &mut watch::Receiver<()>) {
        let devices = self.devices();
        if !self.plugin.manifest().capabilities.nvml || devices.is_empty() || self.in_maintenance()
        {
            return;
        }
        let machine = self.engine.machine.clone();
        let mut asking = std::pin::pin!(off_thread(move || machine.ask_driver()));
        let snapshot = loop {
            tokio::select! {
                biased;
                snapshot = &mut asking => break snapshot,
                _ = arrived.changed() => {
                    if self.check_events(&devices).await {
                        arrived.mark_changed();
                    }
                }
            }
        };
        let listed = snapshot.map(|snapshot| snapshot.outline()).unwrap_or_default();
        if self.listed.replace(listed.clone()).is_some_and(|before| before != listed) {
            self.engine.discovery().rediscover(|| None);
        }
    }

    async fn check(&mut self, device: &Device, trigger: CheckTrigger) {
        let time = boot::monotonic().as_micros() as u64;
        let run = move |mut check: Check| check.on(Trigger::Timer, time);
        if let Some(report) = self.call(device, run).await {
            self.record(device, report, trigger, None);
        }
    }
}
