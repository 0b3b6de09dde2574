//! Which requests each container of a pod takes. kubelet does not say, so the pod's spec is read.

use std::collections::BTreeSet;

use hostler_core::printable;
use serde::{Deserialize, Serialize};

use crate::api::pod::{self, Pod};
use crate::driver::Driver;

/// This is its own stored shape. A pod's containers cannot change what they take.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Containers {
    /// The pod's uid.
    pub pod: String,
    /// Those that take something. Containers that are alike appear once.
    pub kinds: BTreeSet<Container>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Container {
    /// Each has a ResourceClaim's name, and one of its requests or else all of them.
    requests: BTreeSet<(String, Option<String>)>,
    /// It can open the devices of the pod's other containers too.
    pub is_privileged: bool,
}

impl Container {
    pub fn takes(&self, claim: &str, request: &str) -> bool {
        let mut requests = self.requests.iter();
        requests.any(|(name, only)| name == claim && only.as_ref().is_none_or(|it| it == request))
    }
}

/// A failure costs the pod only some variables, so it does not keep the pod from starting.
pub async fn fetch(driver: &Driver, namespace: &str, uid: &str, name: &str) -> Option<Containers> {
    match driver.api().await.ok()?.pod(namespace, name).await {
        Ok(pod) if pod.metadata.uid == uid => read(&pod),
        Ok(_) => None,
        Err(error) => {
            let text = format!(
                "pod {namespace}/{name} gets only the variables on which all of its requests \
                 agree, since it cannot be read: {error}"
            );
            tracing::warn!("{}", printable(&text));
            None
        }
    }
}

/// `None` if a container names a claim that the pod does not account for.
fn read(pod: &Pod) -> Option<Containers> {
    let direct = pod.spec.resource_claims.iter().filter(|it| it.resource_claim_name.is_some());
    let claims = direct.chain(&pod.status.resource_claim_statuses);
    let extended = &pod.status.extended_resource_claim_status;
    let kind = |container: &pod::Container| {
        let mut requests = BTreeSet::new();
        for used in &container.resources.claims {
            // A template that turned out to need no claim has a status without a name.
            let claim = &claims.clone().find(|it| it.name == used.name)?.resource_claim_name;
            let only = Some(used.request.clone()).filter(|it| !it.is_empty());
            requests.extend(claim.clone().map(|claim| (claim, only)));
        }
        for own in extended.request_mappings.iter().filter(|it| it.container_name == container.name)
        {
            requests.insert((extended.resource_claim_name.clone(), Some(own.request_name.clone())));
        }
        Some(Container { requests, is_privileged: container.security_context.privileged })
    };
    let all = pod.spec.init_containers.iter().chain(&pod.spec.containers);
    let mut kinds: BTreeSet<Container> = all.map(kind).collect::<Option<_>>()?;
    kinds.retain(|it| !it.requests.is_empty());
    Some(Containers { pod: pod.metadata.uid.clone(), kinds })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn kinds(pod: Value) -> Option<Vec<Container>> {
        read(&serde_json::from_value(pod).unwrap()).map(|it| Vec::from_iter(it.kinds))
    }

    #[test]
    fn container_takes_from_named_claims_templates_and_its_limits() {
        let used = json!([{"name": "a"}, {"name": "b", "request": "one"}]);
        let mapping =
            |container, request| json!({"containerName": container, "requestName": request});
        let found = kinds(json!({
            "spec": {
                "resourceClaims": [
                    {"name": "a", "resourceClaimName": "named"},
                    {"name": "b", "resourceClaimTemplateName": "template"},
                ],
                "initContainers": [{"name": "init", "resources": {"claims": used}}],
                "containers": [{"name": "idle"}],
            },
            "status": {
                "resourceClaimStatuses": [{"name": "b", "resourceClaimName": "made"}],
                "extendedResourceClaimStatus": {
                    "resourceClaimName": "limits",
                    "requestMappings": [mapping("init", "own"), mapping("other", "foreign")],
                },
            },
        }));
        let [init] = &found.unwrap()[..] else { panic!("only one container takes anything") };
        assert!(
            init.takes("named", "any") && init.takes("made", "one") && init.takes("limits", "own")
        );
        assert!(!init.takes("made", "two") && !init.takes("limits", "foreign"));
    }

    #[test]
    fn nothing_is_known_while_a_templates_claim_has_no_status() {
        let spec = json!({
            "resourceClaims": [{"name": "a", "resourceClaimTemplateName": "template"}],
            "containers": [{"name": "main", "resources": {"claims": [{"name": "a"}]}}],
        });
        assert_eq!(kinds(json!({"spec": spec})), None);
    }
}
