//! Reads and changes how a GPU is split with MIG. The fields are documented in `wit/mig.wit`.

mod calls;
mod nodes;

use std::collections::BTreeSet;
use std::fmt;

pub(super) use calls::perform;
use hostler_core::Value;
pub(super) use nodes::make_missing as make_missing_nodes;
pub use nodes::possible_nodes;
use serde::{Deserialize, Serialize};

use super::Gpu;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Read,
    SetMode(bool),
    CreateGpuInstance { profile: u32, start: u32 },
    CreateComputeInstance { gpu_instance: u32 },
    DestroyComputeInstance { gpu_instance: u32, id: u32 },
    DestroyGpuInstance { id: u32 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Call {
    pub uuid: String,
    /// As in the last snapshot. A look-up by UUID would touch the other GPUs, and one may hang.
    pub index: u32,
    pub action: Action,
}

/// The layout that an action leaves.
pub type Answer = Result<Layout, Error>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error("the GPU does not support that")]
    Unsupported,
    #[error("the GPU has no such profile, placement or instance")]
    Invalid,
    #[error("the GPU has no room for it")]
    NoRoom,
    #[error("it is in use")]
    InUse,
    #[error("the mode is pending until the GPU is reset")]
    NeedsReset,
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub enabled: bool,
    pub pending: bool,
    pub profiles: Vec<Profile>,
    pub instances: Vec<GpuInstance>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub id: u32,
    pub kind: u32,
    pub name: Option<String>,
    pub compute_slices: u32,
    pub memory: u64,
    pub most: u32,
    pub size: u32,
    pub starts: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuInstance {
    pub id: u32,
    pub profile: u32,
    pub start: u32,
    pub compute_instances: Vec<u32>,
}

impl Layout {
    /// Whether a snapshot's GPU has this mode and these instances.
    pub(super) fn is_shown_by(&self, gpu: &Gpu) -> bool {
        let own = self.instances.iter().flat_map(|instance| {
            instance.compute_instances.iter().map(|&compute| (instance.id, compute))
        });
        let shown = gpu.instances.iter().map(|it| (it.gpu_instance, it.compute_instance));
        gpu.attributes.get("mig-enabled") == Some(&Value::Flag(self.enabled))
            && BTreeSet::from_iter(own) == BTreeSet::from_iter(shown)
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Read => write!(f, "read the MIG layout"),
            Self::SetMode(true) => write!(f, "turn MIG mode on"),
            Self::SetMode(false) => write!(f, "turn MIG mode off"),
            Self::CreateGpuInstance { profile, start } => {
                write!(f, "create a GPU instance of profile {profile} at slice {start}")
            }
            Self::CreateComputeInstance { gpu_instance } => {
                write!(f, "create a compute instance in GPU instance {gpu_instance}")
            }
            Self::DestroyComputeInstance { gpu_instance, id } => {
                write!(f, "destroy compute instance {id} of GPU instance {gpu_instance}")
            }
            Self::DestroyGpuInstance { id } => write!(f, "destroy GPU instance {id}"),
        }
    }
}
