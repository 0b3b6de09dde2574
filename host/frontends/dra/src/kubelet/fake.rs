//! kubelet's side of a DRA driver's protocols, for tests. Its calls block.
//!
//! It follows `pkg/kubelet/cm/dra` and `pkg/kubelet/pluginmanager` of Kubernetes 1.34.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, io};

use hostler_core::Condition;
use hostler_engine::runtime::lock;
use hostler_kubernetes::kubelet::connect;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;
use tonic::Streaming;
use tonic::transport::Channel;

use super::checkpoint::FILE;
use super::protocol::dra::dra_plugin_client::DraPluginClient;
use super::protocol::health::dra_resource_health_client::DraResourceHealthClient;
use super::protocol::registration::registration_client::RegistrationClient;
use super::protocol::registration::{Nothing, Verdict};
use super::protocol::{DRA_SERVICE, HEALTH_SERVICE, PLUGIN_KIND, REGISTRY, dra, health};
use super::{ClaimName, DeviceHealth, Prepared, PreparedDevice};
use crate::names::DRIVER;

const CALL_TIMEOUT: Duration = Duration::from_secs(45);

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Kubelet {
    folder: PathBuf,
    /// The uids of each claim's pods, by the claim's uid.
    claims: Mutex<BTreeMap<String, BTreeSet<String>>>,
}

/// One health stream.
pub struct HealthWatch {
    reports: Streaming<health::Report>,
    runtime: Runtime,
}

impl Kubelet {
    /// Starts without any claim, as a kubelet does whose state has been removed.
    pub fn start(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder.join(REGISTRY))?;
        let kubelet = Self { folder: folder.into(), claims: Mutex::default() };
        kubelet.change(BTreeMap::clear).map(|()| kubelet)
    }

    /// Whether the driver answers, and introduces itself as kubelet requires.
    pub fn has_driver(&self) -> bool {
        runtime().is_ok_and(|runtime| runtime.block_on(self.register()).is_ok())
    }

    /// Records that a pod has these claims. For claims that are prepared, that is all.
    pub fn admit(&self, pod_uid: &str, claims: &[&ClaimName]) -> io::Result<()> {
        self.change(|all| {
            for claim in claims {
                all.entry(claim.uid.clone()).or_default().insert(pod_uid.into());
            }
        })
    }

    /// Records that a pod has gone, and forgets the claims that have no other pod.
    pub fn forget(&self, pod_uid: &str) -> io::Result<()> {
        self.change(|all| all.retain(|_, pods| !pods.remove(pod_uid) || !pods.is_empty()))
    }

    /// Returns each claim's result, or an error if the call has failed.
    pub fn prepare(&self, claims: &[&ClaimName]) -> Result<Vec<Prepared>, Failure> {
        let mut answer = runtime()?.block_on(async {
            let mut client = DraPluginClient::new(self.register().await?);
            Ok::<_, Failure>(client.node_prepare_resources(batch(claims)).await?.into_inner())
        })?;
        let device = |it: dra::Device| PreparedDevice {
            request: it.requests.join(","),
            pool: it.pool,
            name: it.name,
            cdi_name: it.cdi_names.join(","),
            share_id: it.share_id,
        };
        let result = |claim: &&ClaimName| {
            let dra::Prepared { devices, error } =
                answer.claims.remove(&claim.uid).ok_or("the driver has skipped a claim")?;
            let devices = devices.into_iter().map(device).collect();
            Ok(if error.is_empty() { Ok(devices) } else { Err(error) })
        };
        claims.iter().map(result).collect()
    }

    pub fn unprepare(&self, claims: &[&ClaimName]) -> Result<(), Failure> {
        runtime()?.block_on(async {
            let mut client = DraPluginClient::new(self.register().await?);
            let answer = client.node_unprepare_resources(batch(claims)).await?.into_inner();
            let is_done =
                |it: &&ClaimName| answer.claims.get(&it.uid).is_some_and(|it| it.error.is_empty());
            if claims.iter().all(is_done) { Ok(()) } else { Err(format!("{answer:?}").into()) }
        })
    }

    pub fn watch_health(&self) -> Result<HealthWatch, Failure> {
        let runtime = runtime()?;
        let reports = runtime.block_on(async {
            let mut client = DraResourceHealthClient::new(self.register().await?);
            Ok::<_, Failure>(client.node_watch_resources(health::Everything {}).await?.into_inner())
        })?;
        Ok(HealthWatch { reports, runtime })
    }

    /// Returns a connection to the services of the plugin whose socket it finds.
    async fn register(&self) -> Result<Channel, Failure> {
        let socket = fs::read_dir(self.folder.join(REGISTRY))?.next().ok_or("no socket")??.path();
        let mut client = RegistrationClient::new(connect(&socket, CALL_TIMEOUT).await?);
        let plugin = client.get_info(Nothing {}).await?.into_inner();
        let serves = |service| plugin.services.iter().any(|it| it == service);
        let registered = plugin.kind == PLUGIN_KIND
            && plugin.name == DRIVER
            && serves(DRA_SERVICE)
            && serves(HEALTH_SERVICE);
        client.notify_registration_status(Verdict { registered, error: String::new() }).await?;
        if !registered {
            return Err(format!("{plugin:?}").into());
        }
        let endpoint = if plugin.endpoint.is_empty() { socket } else { plugin.endpoint.into() };
        Ok(connect(&endpoint, CALL_TIMEOUT).await?)
    }

    fn change(
        &self,
        change: impl FnOnce(&mut BTreeMap<String, BTreeSet<String>>),
    ) -> io::Result<()> {
        let mut claims = lock(&self.claims);
        change(&mut claims);
        let entry = |(uid, pods): (&String, &BTreeSet<String>)| {
            let pods = Value::from_iter(pods.iter().map(|pod| (pod.clone(), json!({}))));
            json!({ "ClaimUID": uid, "PodUIDs": pods, "DriverState": { DRIVER: { "Devices": null } } })
        };
        let data = json!({ "ClaimInfoStateList": Vec::from_iter(claims.iter().map(entry)) });
        let temporary = self.folder.join(".checkpoint");
        fs::write(&temporary, json!({ "Data": data.to_string(), "Checksum": 0 }).to_string())?;
        fs::rename(temporary, self.folder.join(FILE))
    }
}

impl HealthWatch {
    /// Waits for the next report.
    pub fn report(&mut self) -> Result<Vec<DeviceHealth>, Failure> {
        let next = async { timeout(CALL_TIMEOUT, self.reports.message()).await };
        let report = self.runtime.block_on(next)??.ok_or("the stream has ended")?;
        let device = |finding: health::Finding| {
            let condition = match finding.condition() {
                health::Condition::Unknown => Condition::Unknown,
                health::Condition::Healthy => Condition::Healthy,
                health::Condition::Unhealthy => Condition::Unhealthy,
            };
            let health::Subject { pool, name } = finding.device.unwrap_or_default();
            DeviceHealth { pool, name, condition, message: finding.message }
        };
        Ok(report.findings.into_iter().map(device).collect())
    }
}

fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

fn batch(claims: &[&ClaimName]) -> dra::Batch {
    let claim = |it: &&ClaimName| {
        let ClaimName { namespace, name, uid } = (*it).clone();
        dra::Claim { namespace, uid, name }
    };
    dra::Batch { claims: claims.iter().map(claim).collect() }
}
