//! A task for each health plugin, which has it judge its devices on a timer and on news.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hostler_core::{Device, DeviceId, Occasion, Trigger};
use hostler_linux::boot;
use hostler_sandbox::{Examiner, Plugin};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until, timeout};

use crate::activity::{Summons, Watcher};
use crate::books::Prompt;
use crate::discovery::Awaited;
use crate::news::{self, Channel, Item, Slot};
use crate::node::{Node, lock, off_thread};

/// How often a plugin is handed an item of news that it fails on.
const TRIES: u32 = 3;
/// Beyond its own deadline, a check can only be stuck in the kernel.
const STUCK: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Checkers(Vec<(Plugin, Summons, AbortHandle)>);

impl Checkers {
    /// Makes these the plugins that judge, and that count processes.
    pub fn follow(&mut self, node: &Arc<Node>, plugins: &[Plugin]) {
        self.0
            .extract_if(.., |(plugin, ..)| !plugins.contains(plugin))
            .for_each(|(.., task)| task.abort());
        for plugin in plugins {
            if self.0.iter().any(|(running, ..)| running == plugin) {
                continue;
            }
            let examiner = plugin.examiner(node.machine.hardware_at_once());
            let (census, summoned) = mpsc::unbounded_channel();
            let watcher = Watcher::new(node, plugin, examiner.is_none());
            let watching = watcher.map(|watcher| tokio::spawn(watcher.run(summoned)));
            if let Some(examiner) = examiner {
                let (asker, asked) = mpsc::unbounded_channel();
                let checker = Checker::new(node.clone(), plugin.clone(), examiner);
                // The watcher ends with the checker, which alone can summon it.
                let task = tokio::spawn(checker.run(asked, census));
                self.0.push((plugin.clone(), asker, task.abort_handle()));
            } else if let Some(task) = watching {
                self.0.push((plugin.clone(), census, task.abort_handle()));
            }
        }
    }

    /// Has every device checked now. Each plugin drops its `awaited` when it is through.
    pub fn check_now(&self, awaited: impl Fn() -> Awaited) {
        self.0.iter().for_each(|(_, asker, _)| drop(asker.send(vec![awaited()])));
    }
}

struct Checker {
    node: Arc<Node>,
    plugin: Plugin,
    examiner: Arc<Mutex<Examiner>>,
    events_read: HashMap<DeviceId, u64>,
    /// Events from before this were another version's to judge.
    events_before: u64,
    /// How often the next item of news for a device has failed, and whether in this round.
    failures: HashMap<DeviceId, (u32, bool)>,
    /// What the driver last listed.
    listed: Option<Vec<String>>,
}

impl Checker {
    fn new(node: Arc<Node>, plugin: Plugin, examiner: Examiner) -> Self {
        let events_before = *node.news.arrived.borrow();
        Self {
            node,
            plugin,
            examiner: Arc::new(Mutex::new(examiner)),
            events_read: HashMap::new(),
            events_before,
            failures: HashMap::new(),
            listed: None,
        }
    }

    async fn run(mut self, mut asked: mpsc::UnboundedReceiver<Vec<Awaited>>, census: Summons) {
        let mut arrived = self.node.news.arrived.subscribe();
        let mut stock = self.node.books().stock_changes();
        let (mut next_round, mut awaited) = (Instant::now(), Vec::new());
        loop {
            awaited.extend(std::iter::from_fn(|| asked.try_recv().ok()).flatten());
            let due = next_round <= Instant::now();
            let whole_round = due || !awaited.is_empty();
            if whole_round {
                self.failures.values_mut().for_each(|(_, in_this_round)| *in_this_round = false);
                self.ask_driver(&mut arrived).await;
            }
            let devices = self.devices();
            for device in &devices {
                let checked =
                    self.node.books().is_checked(&device.id, &self.plugin.manifest().name);
                if self.in_maintenance() || (checked && !whole_round) {
                    continue;
                }
                // Its own news first, or a device would count as checked with a fault unread.
                for _ in 0..2 * news::KEPT {
                    if !self.hear_news(std::slice::from_ref(device)).await {
                        break;
                    }
                }
                self.check(device, if due { Prompt::Due } else { Prompt::Asked }, None).await;
                if arrived.has_changed().is_ok_and(|changed| changed) {
                    arrived.mark_unchanged();
                    self.hear_news(&devices).await;
                }
            }
            // The interval may have been shortened.
            let latest = Instant::now() + self.node.config().health.interval;
            next_round = if due { latest } else { next_round.min(latest) };
            if whole_round {
                // A plugin that only judges has no census, and then these are dropped at once.
                drop(census.send(std::mem::take(&mut awaited)));
            }
            // One item for each device at a time, so that a flood takes turns with the timer.
            if self.hear_news(&devices).await {
                continue;
            }
            tokio::select! {
                () = sleep_until(next_round) => {}
                Some(asker) = asked.recv() => awaited.extend(asker),
                _ = arrived.changed() => {}
                _ = stock.changed() => {}
            }
        }
    }

    /// Then only news is judged, since that touches no device.
    fn in_maintenance(&self) -> bool {
        self.node.books().maintenance().is_some()
    }

    fn devices(&self) -> Vec<Device> {
        let (books, manifest) = (self.node.books(), self.plugin.manifest());
        let inventory = books.ledger().inventory();
        let judged =
            |at: &usize| manifest.capabilities.judge || inventory.plugin(*at) == manifest.name;
        (0..inventory.devices().len())
            .filter(judged)
            .map(|at| inventory.devices()[at].clone())
            .collect()
    }

    /// Brings the driver's snapshot up to date, and hears news meanwhile.
    async fn ask_driver(&mut self, arrived: &mut tokio::sync::watch::Receiver<u64>) {
        let devices = self.devices();
        if !self.plugin.manifest().capabilities.nvml || devices.is_empty() || self.in_maintenance()
        {
            return;
        }
        let machine = self.node.machine.clone();
        let mut asking = std::pin::pin!(off_thread(move || machine.ask_driver()));
        let snapshot = loop {
            tokio::select! {
                biased;
                snapshot = &mut asking => break snapshot,
                _ = arrived.changed() => {
                    if self.hear_news(&devices).await {
                        arrived.mark_changed();
                    }
                }
            }
        };
        let gpus = snapshot.iter().flat_map(|snapshot| &snapshot.gpus);
        let listed = gpus
            .flat_map(|gpu| gpu.instances.iter().map(|instance| &instance.uuid).chain([&gpu.uuid]));
        let listed: Vec<String> = listed.cloned().collect();
        if self.listed.replace(listed.clone()).is_some_and(|before| before != listed) {
            self.node.scouts().look_again(|| None);
        }
    }

    fn news_for(&self, device: &Device) -> Option<(Channel, Item)> {
        let slot = Slot::all_in(device.pci.as_ref()?).next()?;
        if self.failures.get(&device.id).is_some_and(|&(_, in_this_round)| in_this_round) {
            return None;
        }
        let log_read = self.node.books().log_read(&device.id, &self.plugin.manifest().name);
        let events_read = self.events_read.get(&device.id).copied().unwrap_or(self.events_before);
        let next = |channel, read| Some((channel, self.node.news.next(channel, slot, read)?));
        let event = || {
            next(Channel::Driver, Some(events_read))
                .filter(|_| self.plugin.manifest().capabilities.nvml)
        };
        next(Channel::KernelLog, log_read).or_else(event)
    }

    /// Hands each device its next item, and says whether there was any.
    async fn hear_news(&mut self, devices: &[Device]) -> bool {
        let mut any = false;
        for device in devices {
            if let Some(news) = self.news_for(device) {
                self.check(device, Prompt::News, Some(news)).await;
                any = true;
            }
        }
        any
    }

    async fn check(&mut self, device: &Device, prompt: Prompt, news: Option<(Channel, Item)>) {
        let (node, name) = (self.node.clone(), self.plugin.manifest().name.clone());
        let (trigger, time) = match &news {
            Some((_, item)) => (item.trigger.clone(), item.microseconds),
            None => (Trigger::Timer, boot::monotonic().as_micros() as u64),
        };
        let (record, occasion) = {
            let books = node.books();
            let (boot, maintenances) = (books.boot().into(), books.maintenances());
            (books.judgement(&device.id, &name), Occasion { trigger, time, boot, maintenances })
        };
        let (examiner, subject, before) = (self.examiner.clone(), device.clone(), record.clone());
        let call =
            move || lock(&examiner).check(&subject, &occasion, before.previous(), &before.state);
        let mut call = std::pin::pin!(off_thread(call));
        let patience =
            Duration::from_millis(self.plugin.config().limits.wall_ms.get().into()) + STUCK;
        let report = match timeout(patience, &mut call).await {
            Ok(report) => report,
            Err(_) => {
                let why = format!("plugin {name} is stuck in a check of {}", device.label());
                self.devices().iter().for_each(|each| {
                    node.books().judged(each, &name, Err(why.clone()), Prompt::Asked, None)
                });
                call.await
            }
        };
        // An operator cleared the device meanwhile, so the answer rests on what is forgotten.
        if node.books().judgement(&device.id, &name).state != record.state {
            return;
        }
        let mut read = news.as_ref().map(|(channel, item)| (*channel, item.sequence));
        if read.is_some() {
            let tries = self.failures.remove(&device.id).map_or(1, |(tries, _)| tries + 1);
            if report.is_err() && tries < TRIES {
                self.failures.insert(device.id.clone(), (tries, true));
                read = None;
            }
        }
        if let Some((Channel::Driver, sequence)) = read {
            self.events_read.insert(device.id.clone(), sequence);
        }
        let log_read = read
            .filter(|(channel, _)| *channel == Channel::KernelLog)
            .map(|(_, sequence)| sequence);
        node.books().judged(
            device,
            &name,
            report.map_err(|error| error.to_string()),
            prompt,
            log_read,
        );
    }
}
