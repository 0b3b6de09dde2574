//! How long kubelet waits for the daemon, and for NVIDIA's device plugin on the same GPUs.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hostler_core::{LeaseId, LeaseState};
use hostler_interop::checks::{eventually, same};
use hostler_kubernetes::kubelet::Delivery;
use hostler_kubernetes::kubelet::fake::Kubelet;
use hostler_test_support::fake_nvml::FakeNvml;
use tokio::runtime::Runtime;

use super::cube_mesh::{self, DRIVER, neighbours, uuid};
use super::daemon::Daemon;
use super::nvidia_plugin::{self, NvidiaPlugin};
use super::times::Times;
use super::{Peers, existing};

const GPU: &str = "nvidia.com/gpu";
const MOCK_CONFIG: &str = "MOCK_NVML_CONFIG";
const WANTED: usize = 4;
/// The two plugins take turns, so that the machine's noise affects both alike.
const TURNS: usize = 5;
const PODS_A_TURN: usize = 200;

struct Case {
    gpus: u32,
    /// `kubernetes.pass`. NVIDIA's plugin passes only variables, unless it is told otherwise.
    pass: &'static str,
    /// How many pods NVIDIA's plugin serves in each turn. Among 16 GPUs it takes seconds to choose.
    peers_pods: usize,
}

const CASES: [Case; 3] = [
    Case { gpus: 8, pass: "variables", peers_pods: PODS_A_TURN },
    Case { gpus: 16, pass: "variables", peers_pods: 1 },
    Case { gpus: 8, pass: "device-specs", peers_pods: 0 },
];

pub(crate) fn run(runtime: &Runtime, hostler: &Path, peers: &Peers) -> Result<()> {
    let (nvml, plugin) = (existing(&peers.nvml)?, existing(&peers.nvidia_plugin)?);
    for case in CASES {
        let daemon = start(hostler, &case, nvml.as_deref())?;
        let mut ours = DevicePlugin::new(&daemon.path("kubelet"), case.gpus)?;
        ours.ready().context("Hostler")?;
        let mut theirs = None;
        if let (Some(plugin), Some(nvml), 1..) = (&plugin, &nvml, case.peers_pods) {
            let (folder, file) = (daemon.path("peers-kubelet"), daemon.path("mock.json"));
            let subject = DevicePlugin::new(&folder, case.gpus)?;
            let peer = NvidiaPlugin::start(plugin, &folder, nvml, (MOCK_CONFIG, &file))?;
            eventually(|| Ok(subject.kubelet.discover(GPU, nvidia_plugin::SOCKET)?))
                .and_then(|()| subject.ready())
                .with_context(|| format!("NVIDIA's plugin, after:\n{}", peer.log()))?;
            theirs = Some((subject, peer));
        }
        for _ in 0..TURNS {
            for _ in 0..PODS_A_TURN {
                let (ids, delivery) = ours.admit()?;
                runtime.block_on(release(&daemon, &ids, &delivery))?;
            }
            if let Some((theirs, _)) = &mut theirs {
                (0..case.peers_pods).try_for_each(|_| theirs.admit().map(drop))?;
            }
        }
        println!("{WANTED} of {} GPUs, passed as {}", case.gpus, case.pass);
        ours.print("Hostler");
        if let Some((theirs, _)) = theirs {
            theirs.print("NVIDIA's plugin");
            let ratio = theirs.preferences.ratio(&ours.preferences);
            println!("  its GetPreferredAllocation takes {ratio:.1} times as long as Hostler's");
            let ratio = ours.allocations.ratio(&theirs.allocations);
            println!("  Hostler's Allocate takes {ratio:.2} times as long as its");
        }
    }
    Ok(())
}

/// Starts a daemon on NVIDIA's `mock` library, or else on our fake one.
fn start(hostler: &Path, case: &Case, mock: Option<&Path>) -> Result<Daemon> {
    Daemon::prepare(hostler, |folder, command| {
        let fake = FakeNvml(folder);
        fake.make_nodes(case.gpus)?;
        let libraries = folder.join("root/usr/lib64");
        fs::create_dir_all(&libraries)?;
        for required in ["libcuda.so", "libnvidia-ml.so"] {
            fs::write(libraries.join(format!("{required}.{DRIVER}")), "")?;
        }
        let (library, (variable, file), description) = match mock {
            Some(mock) => {
                let variable = (MOCK_CONFIG, folder.join("mock.json"));
                (PathBuf::from(mock), variable, cube_mesh::for_mock(case.gpus).to_string())
            }
            None => {
                fake.compile()?;
                (fake.library(), fake.variable(), cube_mesh::for_fake(case.gpus))
            }
        };
        fs::write(&file, description)?;
        command.env(variable, file);
        let (root, pass) = (folder.join("root"), case.pass);
        Ok(format!(
            "discovery.root = {root:?}\ndriver.root = {root:?}\nnvml.library = {library:?}\n\
             [kubernetes]\nkubelet-dir = 'kubelet'\nlabels-file = 'labels'\npass = '{pass}'\n"
        ))
    })
}

/// Checks that the allocation made a lease, and frees its GPUs for the next.
async fn release(daemon: &Daemon, ids: &[String], delivery: &Delivery) -> Result<()> {
    let mut client = daemon.client();
    let id = delivery.variables.get("HOSTLER_LEASE").context("the pod has no lease")?;
    let lease = client.lease_by_id(LeaseId(id.parse()?)).await?;
    same("the lease's state", lease.state, LeaseState::Active)?;
    let leased = BTreeSet::from_iter(lease.devices.iter().map(|id| id.as_str()));
    same("the leased GPUs", leased, BTreeSet::from_iter(ids.iter().map(String::as_str)))?;
    client.release(lease.id).await?;
    daemon.idle().await
}

/// A device plugin, as its kubelet sees it.
struct DevicePlugin {
    kubelet: Kubelet,
    /// The GPUs' ids, in the order of their indexes.
    gpus: Vec<String>,
    empty_calls: Times,
    preferences: Times,
    allocations: Times,
}

impl DevicePlugin {
    fn new(folder: &Path, gpus: u32) -> Result<Self> {
        Ok(Self {
            kubelet: Kubelet::start(folder, Vec::new())?,
            gpus: (0..gpus).map(uuid).collect(),
            empty_calls: Times::default(),
            preferences: Times::default(),
            allocations: Times::default(),
        })
    }

    /// Waits until it offers every GPU, and chooses by their links and not by their numbers.
    fn ready(&self) -> Result<()> {
        eventually(|| {
            let units = self.kubelet.units().remove(GPU).context("it has not registered")?;
            let healthy = units.iter().filter(|unit| unit.healthy).map(|unit| &unit.id);
            same("its healthy GPUs", BTreeSet::from_iter(healthy), BTreeSet::from_iter(&self.gpus))
                .context("NVIDIA's mock shows at most 8, unless its MaxDevices is raised")?;
            self.check(&self.kubelet.prefer(GPU, [&self.gpus[1..8], &[]], WANTED as i32))
        })
    }

    /// Makes kubelet's calls for a new container, with every GPU free.
    fn admit(&mut self) -> Result<(Vec<String>, Delivery)> {
        let (kubelet, gpus) = (&self.kubelet, &self.gpus);
        // The work that follows the last release must not inflate the baseline.
        kubelet.ask_options(GPU);
        self.empty_calls.time(|| kubelet.ask_options(GPU));
        let ids = self.preferences.time(|| kubelet.prefer(GPU, [gpus, &[]], WANTED as i32));
        let delivery = self.allocations.time(|| kubelet.allocate(GPU, &ids));
        let delivery = delivery.map_err(anyhow::Error::msg)?;
        self.check(&ids)?;
        let visible = delivery.variables.get("NVIDIA_VISIBLE_DEVICES").map_or("", String::as_str);
        let is_passed = |id: &String| visible.contains(id.as_str());
        ensure!(
            delivery.nodes.len() == WANTED || ids.iter().all(is_passed),
            "{ids:?} are not passed by {delivery:?}"
        );
        Ok((ids, delivery))
    }

    /// Only the best sets, the halves of a board, have a link between every two of their GPUs.
    fn check(&self, ids: &[String]) -> Result<()> {
        let chosen = (0..).zip(&self.gpus).filter(|(_, id)| ids.contains(id));
        let chosen = Vec::from_iter(chosen.map(|(gpu, _)| gpu));
        let meshed = |&a: &u32| chosen.iter().all(|b| a == *b || neighbours(a).contains(b));
        ensure!(
            ids.len() == WANTED && chosen.len() == WANTED && chosen.iter().all(meshed),
            "{ids:?} are not the best {WANTED} GPUs"
        );
        Ok(())
    }

    fn print(&self, name: &str) {
        let Self { empty_calls, preferences, allocations, .. } = self;
        let ratio = allocations.ratio(empty_calls);
        println!("  {name}\n    an empty call: {empty_calls}");
        println!("    Allocate: {allocations}; its p50 is {ratio:.2} empty calls");
        println!("    GetPreferredAllocation: {preferences}");
    }
}
