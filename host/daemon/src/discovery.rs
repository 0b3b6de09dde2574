//! A thread for each discovery plugin, so that a slow one holds up only itself.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use hostler_core::{Device, Findings};
use hostler_sandbox::{Discoverer, Hardware, Plugin};
use tokio::sync::{mpsc, oneshot, watch};

use crate::node::Node;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const QUESTIONS_QUEUED: usize = 16;
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

/// Which processes compute on this device?
type Question = (Device, oneshot::Sender<Option<Vec<u32>>>);

/// Something that the daemon began at start, and that may yet bring devices.
pub struct Awaited(watch::Sender<usize>);

impl Awaited {
    pub fn new(node: &Node) -> Self {
        node.undiscovered.send_modify(|count| *count += 1);
        Self(node.undiscovered.clone())
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// A plugin's latest look at the hardware.
pub struct Report {
    plugin: Plugin,
    /// `None` if it failed, which leaves the last findings standing.
    findings: Option<Findings>,
    _awaited: Option<Awaited>,
}

pub struct Scouts {
    /// Dropping a sender ends its thread, once the call that it is in returns.
    running: Vec<(Plugin, SyncSender<Question>)>,
    reporter: mpsc::Sender<Report>,
}

impl Scouts {
    pub fn new() -> (Self, mpsc::Receiver<Report>) {
        let (reporter, reports) = mpsc::channel(1);
        (Self { running: Vec::new(), reporter }, reports)
    }

    /// Makes these the plugins that have a scout. While the daemon is `starting`, requests for
    /// devices that it does not know wait for the new scouts' first reports.
    pub fn follow(&mut self, node: &Node, plugins: &[Plugin], hardware: &Hardware, starting: bool) {
        self.running.retain(|(plugin, _)| plugins.contains(plugin));
        for plugin in plugins {
            let discoverer = plugin.discoverer(hardware.clone()).filter(|_| !self.has(plugin));
            let Some(discoverer) = discoverer else { continue };
            let (asker, questions) = sync_channel(QUESTIONS_QUEUED);
            let scout = Scout {
                plugin: plugin.clone(),
                discoverer,
                questions,
                reporter: self.reporter.clone(),
            };
            let (interval, awaited) =
                (node.config.discovery.interval, starting.then(|| Awaited::new(node)));
            let name = &plugin.manifest().name;
            match std::thread::Builder::new()
                .name(name.clone())
                .spawn(move || scout.run(interval, awaited))
            {
                Ok(_) => self.running.push((plugin.clone(), asker)),
                Err(error) => tracing::error!(plugin = name, "cannot start its thread: {error}"),
            }
        }
    }

    fn has(&self, plugin: &Plugin) -> bool {
        self.running.iter().any(|(running, _)| running == plugin)
    }
}

/// The processes that compute on a device, if its plugin can say so promptly.
pub async fn processes(node: &Node, plugin: &str, device: Device) -> Option<Vec<u32>> {
    let (reply, answer) = oneshot::channel();
    let named = |(running, _): &&(Plugin, _)| running.manifest().name == plugin;
    node.scouts().running.iter().find(named)?.1.try_send((device, reply)).ok()?;
    tokio::time::timeout(ANSWER_WITHIN, answer).await.ok()?.ok()?
}

/// Brings the scouts' reports to the books.
pub async fn receive(node: Arc<Node>, mut reports: mpsc::Receiver<Report>) {
    while let Some(report) = reports.recv().await {
        // A plugin that has been replaced may report late.
        if let Some(findings) = report.findings.filter(|_| node.scouts().has(&report.plugin)) {
            node.books().found(&report.plugin.manifest().name, findings);
        }
    }
}

struct Scout {
    plugin: Plugin,
    discoverer: Discoverer,
    questions: Receiver<Question>,
    reporter: mpsc::Sender<Report>,
}

impl Scout {
    fn run(mut self, interval: Duration, mut awaited: Option<Awaited>) {
        let mut failures = 0u32;
        loop {
            let found = self.discoverer.discover();
            let pause = match &found {
                Ok(_) => {
                    failures = 0;
                    interval
                }
                Err(error) => {
                    if failures == 0 {
                        tracing::warn!("{error}");
                    }
                    failures = failures.saturating_add(1);
                    interval.min(FIRST_RETRY.saturating_mul(failures))
                }
            };
            let report = Report {
                plugin: self.plugin.clone(),
                findings: found.ok(),
                _awaited: awaited.take(),
            };
            if self.reporter.blocking_send(report).is_err() || !self.answer_for(pause) {
                return;
            }
        }
    }

    /// False once the daemon is stopping.
    fn answer_for(&mut self, pause: Duration) -> bool {
        let until = Instant::now() + pause;
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            match self.questions.recv_timeout(left) {
                Ok((_, reply)) if reply.is_closed() => {}
                Ok((device, reply)) => {
                    drop(reply.send(self.discoverer.processes(&device).ok().flatten()))
                }
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return false,
            }
        }
        true
    }
}
