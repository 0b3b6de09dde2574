//! A thread for each discovery plugin, so that a slow one holds up only itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use hostler_core::{Device, Findings};
use hostler_sandbox::{Discoverer, Hardware};
use tokio::sync::{mpsc, oneshot};

use crate::Error;
use crate::node::Node;
use crate::plugins::Plugins;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const QUESTIONS_QUEUED: usize = 16;
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

/// Which processes compute on this device?
type Question = (Device, oneshot::Sender<Option<Vec<u32>>>);

/// A plugin's latest look at the hardware.
pub struct Report {
    plugin: String,
    /// `None` if it failed, which leaves the last findings standing.
    findings: Option<Findings>,
    first: bool,
}

pub struct Scouts(HashMap<String, SyncSender<Question>>);

impl Scouts {
    pub fn start(
        plugins: &Plugins,
        hardware: &Hardware,
        interval: Duration,
    ) -> Result<(Self, mpsc::Receiver<Report>), Error> {
        let (reporter, reports) = mpsc::channel(1);
        let mut scouts = HashMap::new();
        for (name, plugin) in plugins.loaded() {
            let Some(discoverer) = plugin.discoverer(hardware.clone()) else { continue };
            let (asker, questions) = sync_channel(QUESTIONS_QUEUED);
            let scout =
                Scout { plugin: name.into(), discoverer, questions, reporter: reporter.clone() };
            let started =
                std::thread::Builder::new().name(name.into()).spawn(move || scout.run(interval));
            started.map_err(|cause| Error::Unusable(format!("cannot start a thread: {cause}")))?;
            scouts.insert(name.into(), asker);
        }
        Ok((Self(scouts), reports))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The processes that compute on a device, if its plugin can say so promptly.
    pub async fn processes(&self, plugin: &str, device: Device) -> Option<Vec<u32>> {
        let (reply, answer) = oneshot::channel();
        self.0.get(plugin)?.try_send((device, reply)).ok()?;
        tokio::time::timeout(ANSWER_WITHIN, answer).await.ok()?.ok()?
    }
}

/// Brings the scouts' reports to the books.
pub async fn receive(node: Arc<Node>, mut reports: mpsc::Receiver<Report>) {
    while let Some(Report { plugin, findings, first }) = reports.recv().await {
        if let Some(findings) = findings {
            node.books().found(&plugin, findings);
        }
        node.undiscovered.send_modify(|left| *left -= usize::from(first));
    }
}

struct Scout {
    plugin: String,
    discoverer: Discoverer,
    questions: Receiver<Question>,
    reporter: mpsc::Sender<Report>,
}

impl Scout {
    fn run(mut self, interval: Duration) {
        let mut failures = 0u32;
        let mut first = true;
        loop {
            let found = self.discoverer.discover();
            let pause = match &found {
                Ok(_) => {
                    failures = 0;
                    interval
                }
                Err(error) => {
                    if failures == 0 {
                        tracing::warn!(plugin = self.plugin, "discovery failed: {error}");
                    }
                    failures = failures.saturating_add(1);
                    interval.min(FIRST_RETRY.saturating_mul(failures))
                }
            };
            let first = std::mem::take(&mut first);
            let report = Report { plugin: self.plugin.clone(), findings: found.ok(), first };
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
