//! Reads from the API server what the scheduler has given a claim, since kubelet does not say.

use std::collections::BTreeMap;

use hostler_core::Options;
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};

use super::parameters::{main_request, options_for};
use super::record::Record;
use crate::driver::Driver;
use crate::kubelet::ClaimName;
use crate::names::DRIVER;

pub const REALLOCATED: &str = "the claim has other devices now";

pub struct Allocation {
    /// The names of the pods that the claim is reserved for, by their uids.
    pub pods: BTreeMap<String, String>,
    /// The uid of the pod for which Kubernetes has made the claim, if no other pod has it.
    pub owner: Option<String>,
    /// Our own devices, each with its request's options.
    pub results: Vec<(DeviceRequestAllocationResult, Result<Options, String>)>,
}

pub enum NoAllocation {
    /// No pod may use the claim now, for this reason.
    Gone(&'static str),
    /// The API server has not answered.
    Unknown(String),
}

pub async fn fetch(driver: &Driver, claim: &ClaimName) -> Result<Allocation, NoAllocation> {
    let unknown = |error| NoAllocation::Unknown(format!("cannot read the claim: {error}"));
    let api = driver.api().await.map_err(unknown)?;
    match api.claim(&claim.namespace, &claim.name).await {
        Ok(found) if found.metadata.uid.as_ref() == Some(&claim.uid) => read(found),
        Ok(_) => Err(NoAllocation::Gone("the claim was deleted, and another has its name now")),
        Err(error) if error.is_not_found() => Err(NoAllocation::Gone("the claim was deleted")),
        Err(error) => Err(unknown(error)),
    }
}

fn read(claim: ResourceClaim) -> Result<Allocation, NoAllocation> {
    let status = claim.status.unwrap_or_default();
    let devices = status.allocation.and_then(|it| it.devices).unwrap_or_default();
    let entries = devices.config.unwrap_or_default();
    let own = devices.results.into_iter().flatten().filter(|it| it.driver == DRIVER);
    let results = Vec::from_iter(own.map(|result| {
        let options = options_for(&result.request, &entries);
        (result, options)
    }));
    let consumers = status.reserved_for.unwrap_or_default();
    if results.is_empty() {
        return Err(NoAllocation::Gone("the claim has none of Hostler's devices"));
    }
    if consumers.is_empty() {
        return Err(NoAllocation::Gone("the claim is reserved for no pod"));
    }
    let pods = consumers.into_iter().filter(|it| it.resource == "pods");
    let pods = BTreeMap::from_iter(pods.map(|it| (it.uid, it.name)));
    let mut owners = claim.metadata.owner_references.into_iter().flatten().map(|it| it.uid);
    let owner = owners.find(|uid| pods.keys().eq([uid]));
    Ok(Allocation { pods, owner, results })
}

impl Allocation {
    /// Whether a lease was made for this allocation. A claim may be allocated again under its uid.
    pub fn is_recorded_in(&self, record: &Record) -> bool {
        let recorded =
            record.given.iter().map(|it| (&*it.request, &it.pool, &it.name, &it.share_id));
        let results = self.results.iter().map(|(it, _)| it);
        results
            .map(|it| (main_request(&it.request), &it.pool, &it.device, &it.share_id))
            .eq(recorded)
    }
}

#[cfg(test)]
mod fuzzing {
    use hostler_core::{Device, WHOLE, printable};

    use super::*;
    use crate::shares::thousandths;

    const CLAIM: &str = r#"{"metadata":{"uid":"u"},"spec":{},"status":{
"reservedFor":[{"resource":"pods","name":"train","uid":"p1"}],
"allocation":{"devices":{"results":[
{"driver":"hostler","request":"a/small","pool":"n1/gpu","device":"gpu-0","consumedCapacity":{"share":"250"}},
{"driver":"example.com","request":"b","pool":"n1","device":"nic-1"}
],"config":[
{"source":"FromClass","opaque":{"driver":"hostler","parameters":{"image":"fft","lanes":4}}},
{"source":"FromClaim","requests":["a"],"opaque":{"driver":"hostler","parameters":{"fast":true}}}
]}}}}"#;

    #[test]
    fn claim_gives_only_our_devices_and_real_shares_and_short_refusals() {
        let device = Device::new("a".parse().unwrap(), 0, "acme.com/gpu", "gpu");
        hostler_test_support::fuzz::run(&[CLAIM], |mutant| {
            let Ok(Ok(allocation)) = serde_json::from_slice(&mutant.bytes).map(read) else {
                return false;
            };
            for (result, options) in &allocation.results {
                assert_eq!(result.driver, DRIVER);
                let share = thousandths(&device, result.consumed_capacity.as_ref());
                assert!((1..=WHOLE).contains(&share));
                if let Err(why) = options {
                    assert!(why.len() < 2000 && printable(why) == *why, "{why:?}");
                }
            }
            true
        });
    }
}
