//! What NVML said at one moment. The fields are documented in `wit/host.wit`.

use hostler_core::Attributes;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub driver_version: String,
    pub gpus: Vec<Gpu>,
    pub failures: Vec<Failure>,
}

/// Why there is no snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Unavailable {
    /// The library or the driver is not installed.
    #[error("{0}")]
    Absent(String),
    /// It is there, but hangs, crashed or does not match the driver.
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
