//! What a YARN NodeManager asks. Its resource types are named as in `resource-types.xml`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use hostler_core::LeaseId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct YarnTypes {
    /// Joined by commas.
    pub types: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct YarnOffer {
    /// For each type that was asked about, the devices that containers can have, free or not.
    pub resources: BTreeMap<String, u32>,
    /// Those whose lease is not over.
    pub containers: BTreeMap<String, LeaseId>,
    /// Every device node that needs a lease, whoever owns the device.
    pub nodes: BTreeSet<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewYarnLease {
    pub container: String,
    pub application: String,
    /// The application's, who need have no account on this node.
    pub user: String,
    #[serde(default)]
    pub resources: BTreeMap<String, u32>,
    /// Of the container's environment. Only those that choose devices or images are read.
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
    /// A secret for this launch, which its process shows to enter.
    pub key: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct YarnKey {
    pub key: String,
}
