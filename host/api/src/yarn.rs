//! The requests of a YARN NodeManager. Resource types are named as in `resource-types.xml`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use hostler_core::LeaseId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct YarnTypes {
    /// The resource types, joined by commas.
    pub types: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct YarnOffer {
    /// For each requested type, how many devices containers can use, whether or not they are free.
    pub resources: BTreeMap<String, u32>,
    /// The containers that still have a lease.
    pub containers: BTreeMap<String, LeaseId>,
    /// Every device node that needs a lease, whoever owns the device.
    pub nodes: BTreeSet<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewYarnLease {
    pub container: String,
    pub application: String,
    /// The application's user, who does not need an account on this node.
    pub user: String,
    #[serde(default)]
    pub resources: BTreeMap<String, u32>,
    /// The container's environment. Only the variables that choose devices or images are read.
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
    /// A secret for this launch. The container's process presents it to enter the lease.
    pub key: String,
    /// Whether YARN's Docker runtime will start it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub docker: bool,
}

/// A container that Docker is about to start.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DockerContainer {
    /// Docker's id for it.
    pub id: String,
    /// Its first process.
    pub pid: i32,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct YarnKey {
    pub key: String,
}
