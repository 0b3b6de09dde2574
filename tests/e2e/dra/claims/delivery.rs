//! What each container of a pod gets, and what it is kept from.

use std::fs;

use hostler_core::Isolation;
use serde_json::{Value, json};

use super::{Container, Kubernetes, lease_of, leases, result, with};
use crate::fpga::add_fpgas;
use crate::rig::*;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";

fn parameters(source: &str, requests: &[&str], parameters: Value) -> Value {
    let opaque = json!({ "driver": hostler_dra::names::DRIVER, "parameters": parameters });
    json!({ "source": source, "requests": requests, "opaque": opaque })
}

/// The ids in the variables that each stand for one device.
fn own_ids(container: &Container) -> Vec<&str> {
    let own = container.variables.iter().filter(|(name, _)| name.starts_with("HOSTLER_DEVICE_"));
    let mut ids = Vec::from_iter(own.map(|(_, id)| id.as_str()));
    ids.sort_unstable();
    ids
}

#[test]
fn containers_get_their_own_requests_and_no_variable_that_would_hide_a_device() {
    on(ANY, |rig| {
        let (cluster, mut ids) = (Kubernetes::start(rig), rig.device_ids());
        let results =
            [result("one/large", &ids[0]), result("two", &ids[1]), result("two", &ids[2])];
        let (_, devices) = cluster.run("train", &results);
        let taking = |request: &str| {
            Container::with(
                rig,
                devices.iter().filter(|it| request.is_empty() || it.request == request),
            )
        };
        assert_eq!((taking("one").gpus(), taking("two").gpus()), (vec![0], vec![1, 2]));
        assert_eq!(own_ids(&taking("one")), [&ids[0]]);
        let all = taking("");
        assert_eq!((all.gpus(), all.variable(CUDA)), (vec![0, 1, 2], None));
        assert_eq!(all.variable("NVIDIA_VISIBLE_DEVICES"), Some("void"));
        assert_eq!(all.variable("HOSTLER_DEVICES"), None);
        ids[..3].sort();
        assert_eq!(own_ids(&all), ids[..3]);
    });
}

#[test]
fn container_with_two_claims_sees_both_even_if_one_was_prepared_for_another_pod() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let (shared, first) = cluster.run("alone", &[result("gpu", &ids[0])]);
        assert_eq!(Container::with(rig, &first).variable(CUDA), Some("0"));

        let own = cluster.allocate("own", "both", &[result("gpu", &ids[1])]);
        cluster.kubelet.admit("both", &[&shared]).unwrap();
        let second = cluster.prepare("both", &own).unwrap();
        let container = Container::with(rig, second.iter().chain(&first));
        assert_eq!((container.gpus(), container.variable(CUDA)), (vec![0, 1], None));
        assert_eq!(container.variable("HOSTLER_LEASE"), None);
    });
}

#[test]
fn parameters_load_an_image_once_and_wrong_ones_are_refused() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(add_fpgas(rig)), rig.device_ids());
        let results = [result("a", &ids[0]), result("b", &ids[1])];
        let allocate = |count: usize, config: &[Value]| {
            let devices = json!({ "results": results[..count], "config": config });
            cluster.allocate_as("boards", &["pod"], devices)
        };
        let own = |requests, it| parameters("FromClaim", requests, it);
        let programmed = || fs::read_to_string(rig.path("aocl/programmed")).unwrap();
        for (config, why) in [
            (own(&[], json!({ "image": { "name": "fft" } })), "\"image\" must be text"),
            (own(&[], json!({ "imag": "fft" })), "no plugin takes the option imag"),
            (own(&[], json!({ "image": "x".repeat(200) })), "up to 128 bytes"),
            (own(&["a"], json!({ "image": "fft" })), "give each request a claim of its own"),
            (own(&[], json!({ "image": "missing" })), "missing"),
        ] {
            let refusal = cluster.prepare("pod", &allocate(2, &[config])).unwrap_err();
            assert!(refusal.contains(why), "{refusal}");
            rig.until_idle();
        }
        assert_eq!(programmed(), "");

        let usual = parameters("FromClass", &[], json!({ "image": "sort" }));
        let claim = allocate(1, &[usual, own(&[], json!({ "image": "fft" }))]);
        let devices = cluster.prepare("pod", &claim).unwrap();
        cluster.prepare("pod", &claim).unwrap();
        assert_eq!(programmed(), "acl0 fft.aocx\n");
        let container = Container::with(rig, &devices);
        assert_eq!(container.variable("FPGA_VISIBLE_DEVICES"), Some("aclnalla_pcie0"));
    });
}

#[test]
fn image_of_another_request_or_of_its_class_is_not_loaded() {
    on(ANY, |rig| {
        let cluster = Kubernetes::start(add_fpgas(rig).add_unruly_device(""));
        let boards =
            Vec::from_iter(rig.status().devices.into_iter().filter(|it| it.class == "fpga"));
        let board = |request, at: usize| result(request, boards[at].id.as_str());
        let class = |image| parameters("FromClass", &[], json!({ "image": image }));
        let misplaced = parameters("FromClaim", &["b"], json!({ "image": "fft" }));
        for (second, config) in [
            (board("b", 1), vec![class("fft"), class("sort")]),
            (result("b", "own"), vec![misplaced]),
        ] {
            let devices = json!({ "results": [board("a", 0), second], "config": config });
            let claim = cluster.allocate_as("boards", &["pod"], devices);
            let why = cluster.prepare("pod", &claim).unwrap_err();
            assert!(why.contains("differ in the parameter \"image\""), "{why}");
        }
        assert_eq!(fs::read_to_string(rig.path("aocl/programmed")).unwrap(), "");
    });
}

#[test]
fn monitor_gets_a_device_beside_its_owner_and_keeps_it_from_nobody() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        cluster.run("before", &[result("gpu", &ids[0])]);
        let admin = |id: &String| with(result("all", id), "adminAccess", json!(true));
        let (monitor, devices) =
            cluster.run("monitor", &Vec::from_iter(ids[..2].iter().map(admin)));
        assert_eq!(Container::with(rig, &devices).gpus(), [0, 1]);
        assert!(lease_of(rig, &monitor).devices.is_empty());
        cluster.run("after", &[result("gpu", &ids[1])]);
        cluster.delete("monitor", &monitor);
        assert_eq!(leases(rig).len(), 2);
    });
}

#[test]
fn privileged_pod_opens_only_the_devices_of_its_claims_even_if_it_joins_one_later() {
    on(V2, |rig| {
        let (cluster, ids, nodes) = (Kubernetes::start(rig), rig.device_ids(), rig.nodes());
        let pods = rig.client_cgroup().child("kubepods");
        // A pod's cgroup is found by its uid, among those of other tests.
        let uid = |name: &str| format!("{name}-{}-{:?}", std::process::id(), rig.kernel);
        let start = |uid: &str| {
            let process = rig.login(None);
            pods.child(&format!("pod{uid}"))
                .child("container")
                .write("cgroup.procs", process.pid());
            process
        };
        let (first, second) = (uid("claiming"), uid("joining"));
        let container = start(&first);
        let claims = [("a", 2), ("b", 5)]
            .map(|(name, at)| cluster.allocate(name, &first, &[result("gpu", &ids[at])]));
        assert!(cluster.prepare_all(&first, &claims.each_ref()).iter().all(Result::is_ok));
        assert_eq!(container.opens(&nodes), [2, 5]);
        assert_eq!(lease_of(rig, &claims[0]).isolation, Isolation::Confined);

        let joining = start(&second);
        cluster.kubelet.admit(&second, &[&claims[0]]).unwrap();
        until("the second pod is confined", || joining.opens(&nodes) == [2]);
        cluster.kubelet.admit("without-a-cgroup", &[&claims[1]]).unwrap();
        until("that is admitted", || lease_of(rig, &claims[1]).isolation == Isolation::Advisory);
    });
}

#[test]
fn fresh_host_gives_no_spec_without_the_devices_node_nor_without_one_that_has_just_appeared() {
    on(NEW_V2, |rig| {
        rig.use_fake_nvml().plug_in(&[gpu("a", 1, 0), gpu("b", 2, 1)]);
        let cluster = Kubernetes::start(rig.configure("discovery.interval = '1h'"));
        make_node(&rig.path("root/dev/nvidia-uvm"), 61, 7000);
        let (_, devices) = cluster.run("first", &[result("gpu", "GPU-a")]);
        let paths = Container::with(rig, &devices).paths;
        assert!(paths.contains("/dev/nvidia0") && paths.contains("/dev/nvidia-uvm"), "{paths:?}");

        fs::remove_file(rig.nvidia(1)).unwrap();
        let why = cluster.refusal("second", &[result("gpu", "GPU-b")]);
        assert!(why.contains("/dev/nvidia1"), "{why}");
    });
}
