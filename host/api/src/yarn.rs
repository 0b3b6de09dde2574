//! What a YARN NodeManager asks. Its resource types are named as in `resource-types.xml`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use hostler_core::LeaseId;
use hyper::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::client::PATIENCE;
use crate::{Client, Error, Lease};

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

impl Client {
    pub async fn yarn_offer(&mut self, types: &[String]) -> Result<YarnOffer, Error> {
        let types = utf8_percent_encode(&types.join(","), NON_ALPHANUMERIC).to_string();
        self.get(&format!("/v1/yarn/offer?types={types}")).await
    }

    pub async fn yarn_lease(&mut self, request: &NewYarnLease) -> Result<Lease, Error> {
        self.call(Method::POST, "/v1/yarn/leases", serde_json::to_vec(request)?, PATIENCE).await
    }

    pub async fn yarn_enter(&mut self, id: LeaseId, key: &str) -> Result<Lease, Error> {
        let body = serde_json::to_vec(&YarnKey { key: key.into() })?;
        self.call(Method::POST, &format!("/v1/yarn/leases/{id}/enter"), body, PATIENCE).await
    }

    pub async fn yarn_release(&mut self, id: LeaseId) -> Result<Lease, Error> {
        self.call(Method::DELETE, &format!("/v1/yarn/leases/{id}"), Vec::new(), PATIENCE).await
    }
}
