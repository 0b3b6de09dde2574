//! The outside systems that get their devices from Hostler.

use hostler_core::words;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

words! {
    /// An outside system that gets its devices here.
    FrontEnd {
        Kubernetes = "kubernetes",
        Yarn = "yarn",
        Slurm = "slurm",
        /// Podman or Docker. They draw on the same devices as people do.
        Containers = "containers",
    }
}

pub type Workload = hostler_core::Workload<FrontEnd>;

/// How the ResourceSlices stand in which Kubernetes' devices are published for DRA.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Publication {
    /// The node's name in the cluster.
    pub node: String,
    /// Whether the API server has all that it should. If not, the counts are the last known.
    pub in_sync: bool,
    pub slices: usize,
    /// The devices and possible partitions that the scheduler may choose, in use or not.
    pub available: usize,
    /// Those that are tainted or omitted.
    pub unavailable: usize,
    /// Whether the cluster has device taints.
    pub taints: bool,
    pub consumable_capacity: bool,
    pub partitionable_devices: bool,
    /// The slices that the daemon has tried to create, update or delete.
    pub writes: u64,
    /// How often a call to the API server has failed.
    pub errors: u64,
}

impl FrontEnd {
    /// The cluster managers, which have devices to themselves.
    pub const MANAGERS: [Self; 3] = [Self::Kubernetes, Self::Yarn, Self::Slurm];

    /// Its name in a sentence.
    pub const fn title(self) -> &'static str {
        match self {
            Self::Kubernetes => "Kubernetes",
            Self::Yarn => "YARN",
            Self::Slurm => "Slurm",
            Self::Containers => "containers",
        }
    }
}
