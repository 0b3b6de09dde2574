//! Claims, as kubelet has them prepared and a container runtime then reads them.

mod containers;
mod delivery;
mod leftovers;
mod parts;
mod publication;
mod restarts;

use std::collections::{BTreeMap, BTreeSet};

use hostler_api::Lease;
use hostler_core::Condition;
use hostler_dra::kubelet::fake::{HealthWatch, Kubelet};
use hostler_dra::kubelet::{ClaimName, Prepared, PreparedDevice};
use hostler_dra::names;
use serde_json::{Value, json};

use crate::rig::*;

/// The API server, the scheduler and kubelet. A pod's name is also its uid.
struct Kubernetes {
    api: ApiServer,
    kubelet: Kubelet,
}

impl Kubernetes {
    /// Starts the daemon too.
    fn start(rig: &mut Rig) -> Self {
        let (api, kubelet) = (ApiServer::start(), Kubelet::start(&rig.path("kubelet")).unwrap());
        super::join(rig, &api, "").start();
        let cluster = Self { api, kubelet };
        cluster.await_driver();
        cluster
    }

    fn await_driver(&self) {
        until("kubelet has the driver", || self.kubelet.has_driver());
    }

    /// Does what the scheduler does. `devices` is the allocation's `results` and `config`.
    fn allocate_as(&self, name: &str, pods: &[&str], devices: Value) -> ClaimName {
        self.put_claim(claim(name, pods, devices))
    }

    fn put_claim(&self, claim: Value) -> ClaimName {
        let [namespace, name, uid] = ["namespace", "name", "uid"]
            .map(|key| claim["metadata"][key].as_str().unwrap().to_owned());
        self.api.put_claim(claim);
        ClaimName { namespace, name, uid }
    }

    fn allocate(&self, name: &str, pod: &str, results: &[Value]) -> ClaimName {
        self.allocate_as(name, &[pod], json!({ "results": results }))
    }

    fn prepare_all(&self, pod: &str, claims: &[&ClaimName]) -> Vec<Prepared> {
        self.kubelet.admit(pod, claims).unwrap();
        self.kubelet.prepare(claims).unwrap()
    }

    fn prepare(&self, pod: &str, claim: &ClaimName) -> Prepared {
        self.prepare_all(pod, &[claim]).remove(0)
    }

    /// Starts a pod with one claim, which has the pod's name.
    #[track_caller]
    fn run(&self, pod: &str, results: &[Value]) -> (ClaimName, Vec<PreparedDevice>) {
        let claim = self.allocate(pod, pod, results);
        let devices = self.prepare(pod, &claim).unwrap();
        (claim, devices)
    }

    /// Why such a pod does not start. It is deleted afterwards.
    #[track_caller]
    fn refusal(&self, pod: &str, results: &[Value]) -> String {
        let claim = self.allocate(pod, pod, results);
        let why = self.prepare(pod, &claim).unwrap_err();
        self.delete(pod, &claim);
        why
    }

    fn delete(&self, pod: &str, claim: &ClaimName) {
        self.kubelet.unprepare(&[claim]).unwrap();
        self.kubelet.forget(pod).unwrap();
        self.api.remove_claim(&claim.namespace, &claim.name);
    }
}

fn claim(name: &str, pods: &[&str], devices: Value) -> Value {
    let consumer = |pod| json!({ "resource": "pods", "name": pod, "uid": pod });
    json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": { "namespace": "lab", "name": name, "uid": format!("{name}-1") },
        "spec": {},
        "status": {
            "allocation": { "devices": devices },
            "reservedFor": Vec::from_iter(pods.iter().map(consumer)),
        },
    })
}

/// The scheduler's choice of the device with this id.
fn result(request: &str, id: &str) -> Value {
    named_result(request, &names::device(&id.parse().unwrap()))
}

fn named_result(request: &str, device: &str) -> Value {
    json!({ "request": request, "driver": names::DRIVER, "pool": "node/pool", "device": device })
}

fn with(mut result: Value, key: &str, value: Value) -> Value {
    result[key] = value;
    result
}

/// What a runtime gives a container, going by the specs as they are now.
#[derive(Debug, Default, PartialEq)]
struct Container {
    variables: BTreeMap<String, String>,
    paths: BTreeSet<String>,
}

impl Container {
    #[track_caller]
    fn with<'a>(rig: &Rig, devices: impl IntoIterator<Item = &'a PreparedDevice>) -> Self {
        let (mut container, known) = (Self::default(), crate::cdi::names(rig));
        for device in devices {
            let edits = &known[device.cdi_name.strip_prefix("hostler.local/").unwrap()];
            let pairs = edits.list("env").iter().map(|it| it.as_str().unwrap().split_once('='));
            container
                .variables
                .extend(pairs.flatten().map(|(name, value)| (name.into(), value.into())));
            // An unprivileged simulation's nodes are mounted.
            let passed = ["deviceNodes", "mounts"].map(|kind| edits.passed(kind).into_keys());
            container.paths.extend(passed.into_iter().flatten());
        }
        container
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    /// The numbers of the NVIDIA GPUs whose nodes it has.
    fn gpus(&self) -> Vec<u32> {
        self.paths.iter().filter_map(|it| it.strip_prefix("/dev/nvidia")?.parse().ok()).collect()
    }
}

fn leases(rig: &Rig) -> Vec<Lease> {
    rig.status().leases
}

#[track_caller]
fn lease_of(rig: &Rig, claim: &ClaimName) -> Lease {
    let is_its = |lease: &Lease| {
        lease.workload.as_ref().is_some_and(|it| it.application.as_ref() == Some(&claim.name))
    };
    leases(rig).into_iter().find(is_its).unwrap()
}

/// Reads reports until the only device in them has this condition, and returns its message.
#[track_caller]
fn await_health(watch: &mut HealthWatch, device: &PreparedDevice, wanted: Condition) -> String {
    until(&format!("the device is {wanted}"), || {
        let [found] = <[_; 1]>::try_from(watch.report().unwrap()).ok()?;
        assert_eq!((&found.pool, &found.name), (&device.pool, &device.name));
        (found.condition == wanted).then_some(found.message)
    })
}

#[test]
fn claim_is_a_lease_with_its_pods_name_until_it_is_unprepared_and_both_calls_may_be_repeated() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let foreign = with(named_result("nic", "eth0"), "driver", json!("example.com"));
        let results = [result("gpus", &ids[2]), result("gpus", &ids[3]), foreign];
        let claim = cluster.allocate("gpus", "train", &results);
        let devices = cluster.prepare("train", &claim).unwrap();
        let answered = Vec::from_iter(devices.iter().map(|it| named_result(&it.request, &it.name)));
        assert_eq!(answered, results[..2]);

        let (lease, container) = (lease_of(rig, &claim), Container::with(rig, &devices));
        assert_eq!(lease.workload.as_ref().unwrap().to_string(), "lab/train/gpus");
        assert_eq!(container.gpus(), [2, 3]);
        assert_eq!(container.variable("CUDA_VISIBLE_DEVICES"), Some("0,1"));
        assert_eq!(container.variable("HOSTLER_LEASE"), Some(&*lease.id.to_string()));
        assert_eq!(container.variable("HOSTLER_DEVICES"), Some(&*ids[2..4].join(",")));
        rig.hostler(&format!("release {}", lease.id)).failed(1, "ends with its pod");
        let (status, refusal) = rig.http("POST", &format!("/v1/leases/{}/enter", lease.id), "{}");
        assert!(
            status == 409 && refusal.to_string().contains("belongs to Kubernetes"),
            "{refusal}"
        );

        assert_eq!(cluster.prepare("train", &claim).unwrap(), devices);
        assert_eq!(Vec::from_iter(leases(rig).iter().map(|it| it.id)), [lease.id]);
        cluster.delete("train", &claim);
        assert!(leases(rig).is_empty() && crate::cdi::names(rig).is_empty());
        cluster.kubelet.unprepare(&[&claim]).unwrap();
    });
}

#[test]
fn claim_that_pods_share_is_one_lease_and_takes_the_name_of_the_pod_that_stays() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let devices = json!({ "results": [result("gpu", &ids[0])] });
        let claim = cluster.allocate_as("shared", &["first"], devices.clone());
        cluster.prepare("first", &claim).unwrap();
        let id = lease_of(rig, &claim).id;

        cluster.allocate_as("shared", &["second"], devices);
        cluster.kubelet.admit("second", &[&claim]).unwrap();
        cluster.kubelet.forget("first").unwrap();
        until("it is renamed", || lease_of(rig, &claim).pod_or_user() == "second");
        assert_eq!(Vec::from_iter(leases(rig).iter().map(|it| it.id)), [id]);
    });
}

#[test]
fn device_that_the_scheduler_should_not_have_chosen_is_refused_and_costs_no_other_claim() {
    on(ANY, |rig| {
        let cluster = Kubernetes::start(rig.configure("kubernetes.exclude = [7]"));
        let ids = rig.device_ids();
        rig.hostler("drain 1").succeeded();
        cluster.run("owner", &[result("gpu", &ids[0])]);
        for (id, why) in [
            (&*ids[0], "is held by lease 1 (lab/owner/owner)"),
            (&ids[1], "drained"),
            (&ids[7], "is not one of Kubernetes' devices"),
            ("GPU-unknown", "is not one of Kubernetes' devices"),
        ] {
            let refusal = cluster.refusal("late", &[result("a", &ids[2]), result("b", id)]);
            assert!(refusal.contains(why), "{refusal}");
        }
        assert_eq!(leases(rig).len(), 1);

        let good = cluster.allocate("good", "both", &[result("gpu", &ids[2])]);
        let bad = ClaimName { uid: "../x".into(), ..good.clone() };
        let results = cluster.prepare_all("both", &[&bad, &good]);
        assert!(results[0].as_ref().unwrap_err().contains("uid") && results[1].is_ok());
    });
}

#[test]
fn fault_reaches_kubelet_and_clears_again_and_ends_no_lease() {
    on(ANY, |rig| {
        let cluster = Kubernetes::start(rig.configure("health.evict = true"));
        let mut watch = cluster.kubelet.watch_health().unwrap();
        let (claim, devices) = cluster.run("train", &[result("gpu", &rig.device_ids()[1])]);
        await_health(&mut watch, &devices[0], Condition::Healthy);
        rig.hostler("sim fault 1 lost").succeeded();
        assert!(!await_health(&mut watch, &devices[0], Condition::Unhealthy).is_empty());
        rig.hostler("sim fault 1 clear").succeeded();
        await_health(&mut watch, &devices[0], Condition::Healthy);
        assert_eq!(lease_of(rig, &claim).outcome, None);
    });
}
