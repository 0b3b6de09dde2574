//! The variables of a pod that has several requests, once the daemon has read the pod's spec.

use hostler_dra::kubelet::{ClaimName, PreparedDevice};
use serde_json::{Value, json};

use super::{Container, Kubernetes, result};
use crate::rig::*;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const POD: &str = "train";

fn taking(requests: &[&str]) -> Value {
    let claims = requests.iter().map(|request| json!({"name": "gpus", "request": request}));
    json!({"name": "main", "resources": {"claims": Vec::from_iter(claims)}})
}

fn privileged(mut container: Value) -> Value {
    container["securityContext"] = json!({"privileged": true});
    container
}

impl Kubernetes {
    /// Stores the pod, whose templates have made these claims. It knows each by the claim's name.
    fn put_pod(&self, claims: &[&str], containers: &[Value]) {
        let made = claims.iter().map(|name| json!({"name": name, "resourceClaimName": name}));
        self.api.put_pod(json!({
            "metadata": {"namespace": "lab", "name": POD, "uid": POD},
            "spec": {"containers": containers},
            "status": {"resourceClaimStatuses": Vec::from_iter(made)},
        }));
    }

    fn allocate_owned(&self, name: &str, results: &[Value]) -> ClaimName {
        let mut claim = super::claim(name, &[POD], json!({"results": results}));
        claim["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "v1", "kind": "Pod", "name": POD, "uid": POD}]);
        self.put_claim(claim)
    }
}

/// The request `one` has one GPU, and `two` has two.
fn two_requests(rig: &Rig) -> [Value; 3] {
    let ids = rig.device_ids();
    [result("one/large", &ids[0]), result("two", &ids[1]), result("two", &ids[2])]
}

/// What the runtime gives a container. An empty name takes every request.
fn container(rig: &Rig, devices: &[PreparedDevice], request: &str) -> Container {
    Container::with(rig, devices.iter().filter(|it| request.is_empty() || it.request == request))
}

#[test]
fn variable_counts_the_containers_own_gpus_or_is_not_set() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let (one, two, all) = (taking(&["one"]), taking(&["two"]), taking(&[""]));
        for (containers, wanted) in [
            (vec![one.clone(), two.clone()], vec![("one", Some("0")), ("two", Some("0,1"))]),
            (vec![all.clone()], vec![("", Some("0,1,2"))]),
            (vec![taking(&["two", "one"])], vec![("", Some("0,1,2"))]),
            (vec![privileged(all.clone())], vec![("", Some("0,1,2"))]),
            (vec![one.clone(), all.clone()], vec![("one", None), ("", Some("0,1,2"))]),
            (vec![one.clone(), two.clone(), all], vec![("one", None), ("two", None), ("", None)]),
            // Its GPU 0 would be the other container's.
            (vec![one, privileged(two)], vec![("one", Some("0")), ("two", None)]),
        ] {
            cluster.put_pod(&["gpus"], &containers);
            let claim = cluster.allocate_owned("gpus", &two_requests(rig));
            let devices = cluster.prepare(POD, &claim).unwrap();
            for (request, wanted) in wanted {
                let found = container(rig, &devices, request);
                assert_eq!(found.variable(CUDA), wanted, "{request:?} of {containers:?}");
                let own = Vec::from_iter(found.gpus().iter().map(|&at| &*ids[at as usize]));
                let listed = found.variable("HOSTLER_DEVICES");
                assert!(listed == Some(&own.join(",")) || (listed, wanted) == (None, None));
            }
            cluster.delete(POD, &claim);
        }
    });
}

#[test]
fn container_with_two_claims_gets_the_gpus_of_both_even_after_a_crash() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let both = json!({"resources": {"claims": [{"name": "a"}, {"name": "b"}]}});
        cluster.put_pod(&["a", "b"], &[both]);
        let claims = [("a", 0), ("b", 1)]
            .map(|(name, at)| cluster.allocate_owned(name, &[result("gpu", &ids[at])]));
        for _ in 0..2 {
            let prepared = cluster.prepare_all(POD, &claims.each_ref());
            let devices = Vec::from_iter(prepared.into_iter().flat_map(Result::unwrap));
            assert_eq!(container(rig, &devices, "").variable(CUDA), Some("0,1"));
            cluster.api.set_away(true);
            rig.crash_and_restart();
            cluster.await_driver();
        }
    });
}

#[test]
fn variable_is_not_set_if_other_containers_could_take_the_requests() {
    on(ANY, |rig| {
        let cluster = Kubernetes::start(rig);
        let is_set =
            |devices: &[PreparedDevice]| container(rig, devices, "").variable(CUDA).is_some();
        let unread = cluster.allocate_owned("gpus", &two_requests(rig));
        assert!(!is_set(&cluster.prepare(POD, &unread).unwrap()));
        cluster.delete(POD, &unread);

        cluster.put_pod(&["gpus"], &[taking(&[""])]);
        let shareable = cluster.allocate("gpus", POD, &two_requests(rig));
        assert!(!is_set(&cluster.prepare(POD, &shareable).unwrap()));
        cluster.delete(POD, &shareable);

        let joined = cluster.allocate_owned("gpus", &two_requests(rig));
        let devices = cluster.prepare(POD, &joined).unwrap();
        assert!(is_set(&devices));
        cluster.kubelet.admit("second", &[&joined]).unwrap();
        until("the variable has gone", || !is_set(&devices));
    });
}
