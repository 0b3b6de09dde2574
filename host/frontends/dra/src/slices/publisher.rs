//! The task that publishes the slices while DRA is on, and withdraws them when it is turned off.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hostler_api::{Problem, Publication};
use hostler_engine::runtime::lock;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::marker::Marker;
use super::pace::Backoff;
use super::report::{Report, remedy};
use super::session::{Memory, Session};
use crate::api::{Endpoint, Error};
use crate::driver::Driver;
use crate::names::DRIVER;

pub struct Publisher {
    driver: Arc<Driver>,
    marker: Marker,
    /// While this is true, the device plugin offers nothing.
    has_slices: watch::Sender<bool>,
    report: Mutex<Report>,
}

impl Publisher {
    pub fn new(driver: &Arc<Driver>, has_slices: watch::Sender<bool>) -> Arc<Self> {
        let marker = Marker::new(&driver.engine.paths.state);
        has_slices.send_replace(marker.0.exists());
        Arc::new(Self { driver: driver.clone(), marker, has_slices, report: Mutex::default() })
    }

    pub fn publication(&self) -> Publication {
        lock(&self.report).publication.clone()
    }

    pub fn problems(&self) -> Vec<Problem> {
        let report = lock(&self.report);
        report.failure.iter().chain(&report.notes).cloned().collect()
    }

    pub async fn run(self: Arc<Self>) {
        let (mut changes, mut memory) = (self.driver.config_changes(), Memory::default());
        loop {
            let config = changes.borrow_and_update().clone();
            let endpoint = config.as_deref().map(Endpoint::of);
            let has_slices = *self.has_slices.borrow();
            // The boxes spare a node without DRA the room for these.
            let work = async {
                match endpoint {
                    Some(endpoint) if self.driver.is_on() => {
                        Box::pin(self.publish(endpoint, &mut memory)).await
                    }
                    endpoint if has_slices => Box::pin(self.withdraw(endpoint)).await,
                    _ => *lock(&self.report) = Report::default(),
                }
                std::future::pending().await
            };
            tokio::select! {
                () = work => {}
                _ = changes.changed() => {}
            }
        }
    }

    async fn publish(&self, endpoint: Endpoint, memory: &mut Memory) {
        lock(&self.report).publication.node.clone_from(&endpoint.node);
        // Until then the inventory is partial, and what the last daemon has published is better.
        self.driver.engine.discovered().await;
        let mut backoff = Backoff::default();
        loop {
            let mut opened = None;
            let Err(error) = self.session(&endpoint, memory, &mut opened).await;
            let lasted = opened.as_ref().map_or(Duration::ZERO, Instant::elapsed);
            lock(&self.report).publication.errors += 1;
            // A conflict, an expired version or a slice that has just been deleted needs only a new list.
            let is_outdated = opened.is_some() && matches!(error.status(), Some(404 | 409 | 410));
            if !is_outdated {
                let text = format!("the node's ResourceSlices are not kept current: {error}");
                lock(&self.report).fail(text, remedy(&error).into());
            }
            sleep(backoff.after(lasted, error.retry_after())).await;
        }
    }

    async fn session(
        &self,
        endpoint: &Endpoint,
        memory: &mut Memory,
        opened: &mut Option<Instant>,
    ) -> Result<Infallible, Error> {
        self.withdraw_former_name(endpoint).await?;
        let session =
            Session::open(self.driver.connect(endpoint).await?, &self.report, memory).await?;
        *opened = Some(Instant::now());
        self.has_slices.send_replace(true);
        self.marker.write(endpoint.clone()).await?;
        session.run(&self.driver.engine).await
    }

    /// Deletes the slices that were published while the node had another name.
    async fn withdraw_former_name(&self, endpoint: &Endpoint) -> Result<(), Error> {
        // A marker that cannot be read is about to be replaced.
        let marked = self.marker.read().await.ok().flatten();
        let Some(Endpoint { node, .. }) = marked.filter(|it| it.node != endpoint.node) else {
            return Ok(());
        };
        match self.delete_all(Some(endpoint)).await {
            // A policy may hold a daemon to its present node, which must not lose its devices for that.
            Err(error) if error.status() == Some(403) || error.is_invalid() => {
                tracing::warn!(
                    "the ResourceSlices of the node's former name stay until that node is deleted: \
                     {error}; or run `kubectl delete resourceslices --field-selector \
                     spec.driver={DRIVER},spec.nodeName={node}`"
                );
                Ok(())
            }
            result => result,
        }
    }

    async fn withdraw(&self, configured: Option<Endpoint>) {
        let mut backoff = Backoff::default();
        *lock(&self.report) = Report::default();
        while let Err(error) = self.delete_all(configured.as_ref()).await {
            let text = format!(
                "the node's ResourceSlices cannot be withdrawn, and until then the device plugin \
                 offers nothing: {error}"
            );
            let remedy = format!(
                "if that lasts, delete the node's slices of the driver {DRIVER} with kubectl, and then remove {}",
                self.marker.0.display()
            );
            lock(&self.report).fail(text, remedy);
            sleep(backoff.after(Duration::ZERO, error.retry_after())).await;
        }
        *lock(&self.report) = Report::default();
        self.has_slices.send_replace(false);
    }

    async fn delete_all(&self, configured: Option<&Endpoint>) -> Result<(), Error> {
        let Some(Endpoint { kubeconfig, node }) = self.marker.read().await? else { return Ok(()) };
        let kubeconfig = configured.and_then(|it| it.kubeconfig.clone()).or(kubeconfig);
        let api = self.driver.connect(&Endpoint { kubeconfig, node }).await?;
        for slice in api.slices().await?.items {
            api.delete(&slice.metadata.name.unwrap_or_default()).await?;
        }
        self.marker.remove().await
    }
}
