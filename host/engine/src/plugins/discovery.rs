//! A thread for each discovery plugin, so that a slow one holds up only itself. A plugin whose
//! hardware is absent gets its thread only once that appears.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, TryRecvError, channel};
use std::time::{Duration, Instant};

use hostler_core::Findings;
use hostler_sandbox::{CallError, Discoverer, Hardware, Plugin};
use tokio::sync::{Mutex, Notify, mpsc, oneshot, watch};

use crate::runtime::{Pending, off_thread};
use crate::settings::Settings;

const FIRST_RETRY: Duration = Duration::from_secs(1);

enum Message {
    Discover(Option<Pending>),
    Call(Box<dyn FnOnce(&mut Discoverer) + Send>),
}

struct Mailbox {
    sender: Sender<Message>,
    /// Wakes a worker that has no thread yet.
    arrived: Arc<Notify>,
}

impl Mailbox {
    fn send(&self, message: Message) {
        drop(self.sender.send(message));
        self.arrived.notify_one();
    }
}

/// The result of a plugin's latest discovery.
pub struct Report {
    pub plugin: Plugin,
    /// This is `None` while discovery is paused. After an error, the last findings stay in effect.
    pub found: Option<Result<Findings, CallError>>,
    _awaited: Vec<Pending>,
}

pub struct DiscoveryWorkers {
    /// Dropping a mailbox ends its worker, once the call that it is in returns.
    running: Vec<(Plugin, Mailbox)>,
    reporter: mpsc::Sender<Report>,
    paused: Arc<AtomicBool>,
    hardware: Hardware,
    settings: watch::Receiver<Arc<Settings>>,
}

impl DiscoveryWorkers {
    pub fn new(
        hardware: Hardware,
        settings: watch::Receiver<Arc<Settings>>,
        paused: bool,
    ) -> (Self, mpsc::Receiver<Report>) {
        let (reporter, reports) = mpsc::channel(1);
        let paused = Arc::new(AtomicBool::new(paused));
        (Self { running: Vec::new(), reporter, paused, hardware, settings }, reports)
    }

    /// Gives exactly these plugins a worker. Each new one counts as `pending` until its first
    /// report.
    pub fn follow(&mut self, plugins: &[Plugin], pending: Option<&watch::Sender<usize>>) {
        self.running.retain(|(plugin, _)| plugins.contains(plugin));
        for plugin in plugins {
            if self.has(plugin) {
                continue;
            }
            let Some(discoverer) = plugin.discoverer(self.hardware.clone()) else { continue };
            let (sender, messages) = channel();
            let worker = DiscoveryWorker {
                plugin: plugin.clone(),
                discoverer,
                messages,
                first_call: None,
                awaited: Vec::from_iter(pending.map(Pending::new)),
                reporter: self.reporter.clone(),
                paused: self.paused.clone(),
            };
            let arrived = Arc::new(Notify::new());
            tokio::spawn(worker.start(arrived.clone(), self.settings.clone()));
            self.running.push((plugin.clone(), Mailbox { sender, arrived }));
        }
    }

    /// Starts each plugin's discovery now. Its `awaited` is dropped once its report is applied.
    pub fn rediscover(&self, awaited: impl Fn() -> Option<Pending>) {
        self.running.iter().for_each(|(_, worker)| worker.send(Message::Discover(awaited())));
    }

    /// Pauses or resumes discovery. Calls to prepare and clean devices still run.
    pub fn set_paused(&self, paused: bool) {
        self.paused.store(paused, Ordering::Relaxed);
    }

    /// Makes a call on a plugin's thread, after those that are already waiting there. The answer is
    /// dropped if the plugin is not loaded.
    pub fn call<T: Send + 'static>(
        &self,
        plugin: &str,
        call: impl FnOnce(&mut Discoverer) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        let message = Message::Call(Box::new(move |discoverer| {
            if !reply.is_closed() {
                drop(reply.send(call(discoverer)));
            }
        }));
        let worker = self.running.iter().find(|(running, _)| running.manifest().name == plugin);
        if let Some((_, worker)) = worker {
            worker.send(message);
        }
        answer
    }

    pub fn has(&self, plugin: &Plugin) -> bool {
        self.running.iter().any(|(running, _)| running == plugin)
    }
}

struct DiscoveryWorker {
    plugin: Plugin,
    discoverer: Discoverer,
    messages: Receiver<Message>,
    /// A call that came before the worker had its thread.
    first_call: Option<Message>,
    /// These are dropped with the next report, which wakes the tasks that wait for it.
    awaited: Vec<Pending>,
    reporter: mpsc::Sender<Report>,
    paused: Arc<AtomicBool>,
}

impl DiscoveryWorker {
    async fn start(self, arrived: Arc<Notify>, settings: watch::Receiver<Arc<Settings>>) {
        let Some(worker) = self.until_needed(&arrived, &settings).await else { return };
        let name = worker.plugin.manifest().name.clone();
        loop {
            // A thread that cannot be started drops what it was given, so the worker follows later.
            let ((hand_over, handed), settings) = (channel::<Self>(), settings.clone());
            let thread = std::thread::Builder::new().name(name.clone());
            match thread.spawn(move || handed.recv().map(|worker| worker.run(&settings))) {
                Ok(_) => return drop(hand_over.send(worker)),
                Err(error) => tracing::error!(plugin = name, "cannot start its thread: {error}"),
            }
            tokio::time::sleep(FIRST_RETRY).await;
        }
    }

    /// Reports no devices for as long as the hardware is absent. `None` if the plugin is unloaded.
    async fn until_needed(
        mut self,
        arrived: &Notify,
        settings: &watch::Receiver<Arc<Settings>>,
    ) -> Option<Self> {
        // The workers look one at a time, or the pool would start a thread for each after all.
        static TURN: Mutex<()> = Mutex::const_new(());
        loop {
            while self.first_call.is_none() {
                match self.messages.try_recv() {
                    Ok(Message::Discover(awaited)) => self.awaited.extend(awaited),
                    Ok(call) => self.first_call = Some(call),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return None,
                }
            }
            // A look that asks NVML can be slow, so nobody waits behind it.
            let asks_nvml = self.plugin.manifest().capabilities.nvml;
            let turn = if asks_nvml { None } else { Some(TURN.lock().await) };
            let is_idle;
            (is_idle, self) = off_thread(move || (self.discoverer.is_idle(), self)).await;
            drop(turn);
            if !is_idle || self.first_call.is_some() {
                return Some(self);
            }
            let found = (!self.paused.load(Ordering::Relaxed)).then(|| Ok(Findings::default()));
            let report = self.report(found);
            self.reporter.send(report).await.ok()?;
            let interval = settings.borrow().discovery.interval;
            let _ = tokio::time::timeout(interval, arrived.notified()).await;
        }
    }

    fn report(&mut self, found: Option<Result<Findings, CallError>>) -> Report {
        Report { plugin: self.plugin.clone(), found, _awaited: std::mem::take(&mut self.awaited) }
    }

    fn run(mut self, settings: &watch::Receiver<Arc<Settings>>) {
        let mut failures = 0u32;
        loop {
            let found = (!self.paused.load(Ordering::Relaxed)).then(|| self.discoverer.discover());
            let interval = settings.borrow().discovery.interval;
            let delay = match &found {
                Some(Err(error)) => {
                    if failures == 0 {
                        tracing::warn!("{error}");
                    }
                    failures = failures.saturating_add(1);
                    interval.min(FIRST_RETRY.saturating_mul(failures))
                }
                _ => {
                    failures = 0;
                    interval
                }
            };
            let report = self.report(found);
            if self.reporter.blocking_send(report).is_err() || !self.handle_messages(delay) {
                return;
            }
        }
    }

    /// Serves calls until the next discovery is due. Returns false once the plugin is unloaded.
    fn handle_messages(&mut self, delay: Duration) -> bool {
        let mut until = Instant::now() + delay;
        loop {
            let left = until.saturating_duration_since(Instant::now());
            match self.first_call.take().map_or_else(|| self.messages.recv_timeout(left), Ok) {
                Ok(Message::Call(call)) => call(&mut self.discoverer),
                Ok(Message::Discover(awaited)) => {
                    self.awaited.extend(awaited);
                    until = Instant::now();
                }
                Err(RecvTimeoutError::Timeout) => return true,
                Err(RecvTimeoutError::Disconnected) => return false,
            }
        }
    }
}
