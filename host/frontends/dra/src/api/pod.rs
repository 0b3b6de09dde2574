//! The little of a pod that says which container takes which request.

use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub resource_claims: Vec<NamedClaim>,
    pub init_containers: Vec<Container>,
    pub containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// The claims that were made from templates.
    pub resource_claim_statuses: Vec<NamedClaim>,
    /// The claim that the scheduler has made for the containers' limits.
    pub extended_resource_claim_status: ExtendedClaim,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NamedClaim {
    /// The name by which the pod's containers know it.
    pub name: String,
    pub resource_claim_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExtendedClaim {
    pub resource_claim_name: String,
    pub request_mappings: Vec<RequestMapping>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RequestMapping {
    pub container_name: String,
    pub request_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub resources: Resources,
    pub security_context: SecurityContext,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub claims: Vec<UsedClaim>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct UsedClaim {
    pub name: String,
    /// If it is empty, the container takes all of the claim's requests.
    pub request: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SecurityContext {
    pub privileged: bool,
}
