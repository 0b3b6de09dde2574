//! kubelet's side of the driver: each claim that kubelet has prepared is one external lease.

mod allocation;
mod calls;
mod containers;
mod health;
mod leasing;
mod parameters;
mod pods;
mod record;
mod specs;
mod sweep;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use hostler_api::Problem;
use hostler_cdi::SpecWriter;
use hostler_core::{DeviceId, Lease, LeaseId};
use hostler_engine::Error;
use hostler_engine::polling::{NEARLY_A_SECOND, sleep_to_tick};
use hostler_engine::runtime::lock;
use hostler_kubernetes::kubelet::is_stopped;
use hostler_kubernetes::{Config, MANAGER};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use self::calls::Attempt;
use self::record::Record;
use crate::driver::Driver;
use crate::kubelet::{Call, Server};

const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

pub struct Claims {
    driver: Arc<Driver>,
    specs: Arc<SpecWriter<specs::Specs>>,
    attempts: Mutex<Vec<Weak<Attempt>>>,
    pods: tokio::sync::Mutex<pods::Pods>,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    /// kubelet's folder as it was last configured, for the claims that outlast the configuration.
    folder: Option<PathBuf>,
    /// The uids of the claims that kubelet's record last had.
    recorded: BTreeSet<String>,
    /// When the API server was last asked about each lease that is in doubt.
    asked: BTreeMap<LeaseId, Instant>,
    /// What follows if kubelet's record cannot be read.
    unreadable: Option<String>,
    /// Why kubelet cannot call the driver.
    unreachable: Option<String>,
}

/// Whether the scheduler counts a lease as a share of a device, even if the share is all of it.
pub fn is_share_of(lease: &Lease, device: &DeviceId) -> bool {
    let mut given = Record::of(lease).into_iter().flat_map(|record| record.given);
    given.any(|it| it.share_id.is_some() && !it.admin && it.devices.contains(device))
}

impl Claims {
    pub fn new(driver: &Arc<Driver>) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            driver: driver.clone(),
            specs: SpecWriter::new(&driver.engine, specs::Specs::new(driver))?,
            attempts: Mutex::default(),
            pods: tokio::sync::Mutex::default(),
            notes: Mutex::default(),
        }))
    }

    pub async fn start(self: &Arc<Self>) {
        self.specs.settle().await;
        tokio::spawn(self.specs.clone().run());
        tokio::spawn(self.clone().run());
    }

    pub fn problems(&self) -> Vec<Problem> {
        let notes = lock(&self.notes);
        let texts = notes.unreachable.iter().chain(&notes.unreadable);
        let own = texts.map(|text| Problem::new(MANAGER.name, text.clone()));
        own.chain(self.specs.problems()).collect()
    }

    /// Whether kubelet has a lease's claim, so that the lease will end when its pods do. A kubelet
    /// that is stopped for good leaves its record behind, and unprepares nothing.
    pub fn holds(&self, lease: &Lease) -> bool {
        Record::of(lease).is_some_and(|record| lock(&self.notes).recorded.contains(&record.uid))
            && !is_stopped(&self.folder())
    }

    fn folder(&self) -> PathBuf {
        let configured = self.driver.config().map(|config| config.kubelet_dir.clone());
        let folder = &mut lock(&self.notes).folder;
        *folder = configured.or(folder.take());
        folder.clone().unwrap_or_else(|| Config::default().kubelet_dir)
    }

    /// kubelet cannot delete a pod without the driver, so that outlasts its configuration for as
    /// long as there are claims.
    fn is_needed(&self) -> bool {
        self.driver.is_on() || self.has_claims()
    }

    fn has_claims(&self) -> bool {
        let has_recorded = !lock(&self.notes).recorded.is_empty();
        has_recorded || !record::live(&self.driver.engine.state()).is_empty()
    }

    async fn run(self: Arc<Self>) {
        let mut changes = self.driver.engine.state().wakers.inventory_changes();
        loop {
            if self.driver.config().is_some() && !self.is_needed() {
                self.follow_pods(&[]).await;
            }
            if !self.is_needed() {
                // The engine has the sender, so this cannot fail.
                drop(changes.changed().await);
                continue;
            }
            let (calls, called) = mpsc::channel(16);
            tokio::select! {
                () = self.listen(calls) => {}
                () = self.answer(called) => {}
                () = self.keep_sweeping() => {}
            }
            let mut notes = lock(&self.notes);
            (notes.unreachable, notes.unreadable) = (None, None);
        }
    }

    /// Keeps the socket in kubelet's folder until the driver is no longer needed.
    async fn listen(&self, calls: mpsc::Sender<Call>) {
        let mut server: Option<Server> = None;
        while self.is_needed() {
            let folder = self.folder();
            let kept = server.take().filter(|it| it.is_in(&folder));
            let serving = kept.map_or_else(|| Server::listen(&folder, calls.clone()), Ok);
            let why = serving.as_ref().map_or_else(|it| Some(it.to_string()), Server::problem);
            lock(&self.notes).unreachable =
                why.map(|why| format!("no claim can be prepared: {why}"));
            server = serving.ok();
            sleep_to_tick(NEARLY_A_SECOND).await;
        }
    }

    async fn answer(self: &Arc<Self>, mut called: mpsc::Receiver<Call>) {
        while let Some(call) = called.recv().await {
            let own = self.clone();
            // If kubelet has hung up, it repeats the call.
            match call {
                Call::Prepare { claims, reply } => {
                    let attempts = self.begin_attempts(claims);
                    tokio::spawn(async move { drop(reply.send(own.prepare(&attempts).await)) })
                }
                Call::Unprepare { claims, reply } => {
                    let ids = self.end(&claims);
                    tokio::spawn(async move {
                        own.await_release(ids).await;
                        let _ = reply.send(());
                    })
                }
                Call::WatchHealth(reports) => {
                    tokio::spawn(health::stream(self.driver.engine.clone(), reports))
                }
            };
        }
    }

    async fn keep_sweeping(&self) {
        loop {
            if self.has_claims() {
                self.sweep(false).await;
            } else {
                lock(&self.notes).unreadable = None;
            }
            sleep(SWEEP_INTERVAL).await;
        }
    }
}
