//! What NVML said at one moment. The fields are documented in `wit/host.wit`.

use hostler_core::{Attributes, Value};
use serde::{Deserialize, Serialize};

/// The attributes that stay true of a GPU or an instance that no longer answers.
const DESCRIPTIVE: [&str; 6] =
    ["name", "memory", "memory-reserved", "compute-capability", "mig-enabled", "display-active"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub driver_version: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub library_version: Option<String>,
    pub gpus: Vec<Gpu>,
    pub failures: Vec<Failure>,
}

/// Why there is no snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Unavailable {
    /// The library or the driver is not installed, or the two do not match.
    #[error("{0}")]
    Absent(String),
    /// It is there, but hangs or crashed.
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub pci: String,
    pub minor: u32,
    pub nvlinks: Vec<NvLink>,
    pub peers: Vec<Peer>,
    pub instances: Vec<Instance>,
    pub processes: Option<Vec<GpuProcess>>,
    pub attributes: Attributes,
}

impl Gpu {
    /// The GPU's own UUID, and those of its MIG instances.
    fn uuids(&self) -> impl Iterator<Item = &String> {
        [&self.uuid].into_iter().chain(self.instances.iter().map(|instance| &instance.uuid))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NvLink {
    pub remote: Option<String>,
    pub to_switch: bool,
    pub version: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub index: u32,
    pub level: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub uuid: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    pub attributes: Attributes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    pub attributes: Attributes,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub index: u32,
    pub reason: String,
}

/// Why a GPU is a [`Failure`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("it has fallen off the bus")]
    Lost,
    #[error("it needs a reset; run `hostler reset` on it, or reboot")]
    NeedsReset,
    #[error("it is unresponsive: a call to the driver has not returned; see the kernel log")]
    Unresponsive,
    #[error("the driver is still starting it, which can take minutes without persistence mode")]
    Starting,
    #[error("the daemon may not open it; check its node's mode and the daemon's device filter")]
    Denied,
    #[error("NVML does not give its {0} ({1}); see `nvidia-smi` and the kernel log")]
    Unanswered(&'static str, String),
    #[error("NVML gives {0:?} as its PCI address")]
    Address(String),
}

impl Snapshot {
    /// Whether the driver is still starting some GPU.
    pub fn is_starting(&self) -> bool {
        let starting = Fault::Starting.to_string();
        self.failures.iter().any(|failure| failure.reason == starting)
    }

    /// Whether it lists a GPU or a MIG instance with this UUID.
    pub fn lists(&self, uuid: &str) -> bool {
        self.gpus.iter().flat_map(Gpu::uuids).any(|listed| listed == uuid)
    }

    /// What discovery depends on. When it changes, plugins should look for devices at once.
    pub fn outline(&self) -> Vec<String> {
        let line = |gpu: &Gpu| {
            let (uuids, links) = (Vec::from_iter(gpu.uuids()), gpu.nvlinks.len());
            let states = ["fabric-manager", "mig-enabled"].map(|name| gpu.attributes.get(name));
            format!("{uuids:?} {links} {states:?}")
        };
        self.gpus.iter().map(line).collect()
    }

    /// Marks the GPU at that index as failed. If it is listed, it keeps its description and loses
    /// its readings, so that its partitions and links do not vanish with its health.
    pub fn fail(&mut self, index: u32, fault: &Fault) {
        let kind = match fault {
            Fault::Lost => "lost",
            Fault::NeedsReset => "needs-reset",
            Fault::Unresponsive | Fault::Starting => "unresponsive",
            Fault::Denied | Fault::Unanswered(..) | Fault::Address(_) => "other",
        };
        if let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.index == index) {
            let instances = gpu.instances.iter_mut().map(|instance| &mut instance.attributes);
            for attributes in instances.chain([&mut gpu.attributes]) {
                attributes.retain(|name, _| DESCRIPTIVE.contains(&name.as_str()));
            }
            gpu.attributes.insert("fault".into(), Value::Text(kind.into()));
            gpu.processes = None;
        }
        self.failures.retain(|failure| failure.index != index);
        self.failures.push(Failure { index, reason: fault.to_string() });
        self.failures.sort_by_key(|failure| failure.index);
    }
}

/// An event from the driver, such as an XID.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub pci: String,
    /// On the monotonic clock, as the kernel log's times are.
    pub microseconds: u64,
    pub attributes: Attributes,
}
