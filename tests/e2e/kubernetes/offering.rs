//! What kubelet is offered, advised and given.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;

use super::{
    GPU, UNRULY_RESOURCE, admit, healthy, holding, kubelet, labels, named, reconciled,
    restart_kubelet_without_api_server,
};
use crate::cdi::driver::SIMULATED;
use crate::nvidia::{TWO_INSTANCES, make_capabilities};
use crate::rig::*;

#[test]
fn container_gets_the_best_pair_with_its_nodes_and_variables() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "");
        let (devices, ids) = (rig.start().status().devices, healthy(&kubelet, GPU, 8));
        assert_eq!(ids, Vec::from_iter(devices.iter().map(|device| device.id.to_string())));
        let numa = Vec::from_iter(kubelet.units()[GPU].iter().map(|unit| unit.numa_node));
        assert_eq!(numa, Vec::from_iter(devices.iter().map(|device| device.numa_node)));
        assert_ne!(numa[0], numa[7]);

        for (available, required) in
            [(&ids[..], &ids[..0]), (&ids[3..], &ids[..0]), (&ids[..], &ids[5..6])]
        {
            let asked = json!({"resources": {"gpu": 2}, "among": available, "devices": required});
            let best = rig.http("POST", "/v1/placements", &asked.to_string()).1;
            let best: BTreeSet<String> = serde_json::from_value(best["devices"].clone()).unwrap();
            assert_eq!(BTreeSet::from_iter(kubelet.prefer(GPU, [available, required], 2)), best);
        }
        let pair = kubelet.prefer(GPU, [&ids, &[]], 2);
        assert_eq!(pair, ids[2..4]);
        let (lease, delivery) = admit(rig, &kubelet, "train", &pair);
        assert!(lease.reason.contains("joined by 2 NVLinks"), "{lease:?}");
        let own = delivery.nodes.iter().filter(|node| node.container.ends_with(char::is_numeric));
        let own = Vec::from_iter(own.map(|node| std::path::PathBuf::from(&node.host)));
        assert_eq!(BTreeSet::from_iter(&own), BTreeSet::from_iter(&rig.nodes()[2..4]));
        assert!(delivery.nodes.iter().any(|node| node.container == "/dev/nvidiactl"));
        assert_eq!(delivery.variables["HOSTLER_LEASE"], lease.id.to_string());
        assert_eq!(delivery.variables["HOSTLER_DEVICES"], pair.join(","));
        assert_eq!(delivery.variables["NVIDIA_VISIBLE_DEVICES"], "void");
    });
}

#[test]
fn devices_can_go_by_cdi_name_or_by_the_vendors_variable() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "kubernetes.pass = 'variables'");
        rig.simulate("mixed").start();
        let ids = Vec::from_iter(
            until("it is offered", || kubelet.units().remove(GPU)).into_iter().map(|unit| unit.id),
        );
        let delivery = kubelet.allocate(GPU, &ids[..1]).unwrap();
        assert_eq!(delivery.variables["NVIDIA_VISIBLE_DEVICES"], ids[0]);
        assert!(delivery.nodes.is_empty() && delivery.cdi_devices.is_empty());
        // Another resource of the same container has an answer of its own, which must not undo this.
        let amd = "amd.com/gpu";
        let other = kubelet.allocate(amd, &healthy(&kubelet, amd, 2)[..1]).unwrap();
        assert!(!other.variables.contains_key("NVIDIA_VISIBLE_DEVICES"), "{other:?}");

        rig.reconfigure("'variables'", "'cdi'");
        rig.save_config();
        let allocate = || kubelet.allocate(GPU, &ids[..1]).unwrap();
        let delivery =
            until("it is followed", || Some(allocate()).filter(|it| !it.cdi_devices.is_empty()));
        assert_eq!(delivery.cdi_devices, [format!("hostler.local/pod-device={}", ids[0])]);
        assert!(delivery.nodes.is_empty() && delivery.mounts.is_empty());
    });
}

#[test]
fn container_gets_the_devices_that_kubelet_chose_even_against_the_advice() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "kubernetes.pass = 'variables'");
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        let visible = |ids: &[String]| {
            kubelet.allocate(GPU, ids).unwrap().variables["NVIDIA_VISIBLE_DEVICES"].clone()
        };
        let advised = kubelet.prefer(GPU, [&ids[..4], &[]], 1);
        assert_eq!(visible(&ids[7..]), ids[7]);
        assert_eq!(kubelet.prefer(GPU, [&ids[..4], &[]], 1), advised);
        assert_eq!(visible(&advised), advised[0]);
    });
}

#[test]
fn next_container_gets_the_drivers_files_as_they_are_after_an_upgrade() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "driver.root = 'driver'");
        let library = |folder: &str| format!("driver/{folder}/libcuda.so.{SIMULATED}");
        let old = rig.put(&library("usr/lib"), "", 0o644);
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        let files = |at: usize| {
            let mounts = kubelet.allocate(GPU, &ids[at..=at]).unwrap().mounts;
            BTreeSet::from_iter(mounts.into_iter().map(|it| std::path::PathBuf::from(it.host)))
        };
        let age = || old.metadata().unwrap().modified().unwrap().elapsed().unwrap_or_default();
        until("a search for the files would be kept", || age() > Duration::from_millis(200));
        assert_eq!([files(0), files(1)], [(); 2].map(|()| BTreeSet::from([old.clone()])));

        let new = rig.put(&library("usr/lib64"), "", 0o644);
        assert_eq!(files(2), BTreeSet::from([new.clone()]));
        [old, new].into_iter().try_for_each(std::fs::remove_file).unwrap();
        assert_eq!(files(3), BTreeSet::new());
    });
}

#[test]
fn health_goes_both_ways_and_takes_every_replica_of_one_card() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "kubernetes.replicas = { gpu = 3 }\nhealth.interval = '50ms'");
        rig.start();
        let all = healthy(&kubelet, GPU, 24);
        rig.hostler("sim fault 1 lost").succeeded();
        assert_eq!(healthy(&kubelet, GPU, 21), [&all[..3], &all[6..]].concat());
        rig.hostler("sim fault 1 clear").succeeded();
        rig.hostler("clear 1").succeeded();
        healthy(&kubelet, GPU, 24);
        for (order, left) in
            [("drain 2", 21), ("undrain 2", 24), ("maintenance begin", 0), ("maintenance end", 24)]
        {
            rig.hostler(order).succeeded();
            healthy(&kubelet, GPU, left);
        }
    });
}

#[test]
fn replicas_come_from_different_cards_and_the_least_used() {
    on(ANY, |rig| {
        let lines = "kubernetes.devices = [0, 1, 2]\nkubernetes.replicas = { gpu = 4, 2 = 1 }";
        let kubelet = kubelet(rig, &format!("{lines}\nkubernetes.rename-shared = true"));
        let (shared, cards) = ("nvidia.com/gpu.shared", rig.start().status().devices);
        let replica = |card: usize, number| format!("{}::{number}", cards[card].id);
        let all = healthy(&kubelet, shared, 8);
        assert_eq!(all[5], replica(1, 1));
        assert_eq!(healthy(&kubelet, GPU, 1), [cards[2].id.to_string()]);

        assert_eq!(kubelet.prefer(shared, [&all[1..], &[]], 1), [replica(1, 0)]);
        assert_eq!(kubelet.prefer(shared, [&all, &[]], 2), [replica(0, 0), replica(1, 0)]);
        assert_eq!(kubelet.prefer(shared, [&all, &all[2..3]], 2), [replica(0, 2), replica(1, 0)]);
        assert_eq!(
            kubelet.prefer(shared, [&all[..4], &all[2..3]], 2),
            [replica(0, 2), replica(0, 0)]
        );
        let three = kubelet.prefer(shared, [&all[1..], &[]], 3);
        assert_eq!(three, [replica(0, 1), replica(1, 0), replica(1, 1)]);

        kubelet.allocate(shared, &three).unwrap();
        kubelet.allocate(shared, &[replica(1, 2)]).unwrap();
        let booked =
            Vec::from_iter(rig.status().devices[..3].iter().map(|it| it.booked.to_string()));
        assert_eq!(booked, ["0.25", "0.75", "0"]);
    });
}

#[test]
fn partitions_have_their_own_resource_or_their_cards() {
    on(NEW_V2, |rig| {
        let kubelet = kubelet(rig, "");
        let cut = gpu("b", 2, 1).with(TWO_INSTANCES);
        make_capabilities(rig.use_fake_nvml().plug_in(&[gpu("a", 1, 0), cut]), 1);
        rig.start();
        assert_eq!(healthy(&kubelet, "nvidia.com/mig-1g.10gb", 2), ["MIG-x", "MIG-y"]);
        healthy(&kubelet, GPU, 1);
        assert_eq!(kubelet.units()[GPU].len(), 1);

        rig.configure("kubernetes.partitions = 'single'").save_config();
        assert_eq!(healthy(&kubelet, GPU, 3), ["GPU-a", "MIG-x", "MIG-y"]);
        until("the other resource is withdrawn", || kubelet.units().len() == 1);
        let nodes = kubelet.allocate(GPU, &["MIG-y".into()]).unwrap().nodes;
        let has = |path| nodes.iter().any(|node| node.container == path);
        assert!(has("/dev/nvidia1") && has("/dev/nvidia-caps/nvidia-cap13"), "{nodes:?}");
        assert!(!has("/dev/nvidia-caps/nvidia-cap11"));
    });
}

#[test]
fn plugin_that_is_dropped_in_gets_an_endpoint_of_its_own() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "plugins.unruly.settings = { discover = 'crowd', count = 2 }");
        rig.start();
        healthy(&kubelet, GPU, 8);
        rig.add_unruly();
        let ids = healthy(&kubelet, UNRULY_RESOURCE, 2);
        kubelet.allocate(UNRULY_RESOURCE, &ids).unwrap();
        assert_eq!(rig.status().leases[0].devices.len(), 2);
    });
}

#[test]
fn same_ids_are_registered_again_and_leases_survive_when_kubelet_restarts_or_hangs_up() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "");
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        let (lease, _) = admit(rig, &kubelet, "train", &ids[..2]);
        kubelet.close_streams();
        assert_eq!(healthy(&kubelet, GPU, 8), ids);

        drop(kubelet);
        rig.until_noted("is not offered nvidia");
        // A new kubelet lists no pod until it has heard from the API server.
        let kubelet = restart_kubelet_without_api_server(rig, &[]);
        assert_eq!(healthy(&kubelet, GPU, 8), ids);
        reconciled(&kubelet);
        assert_eq!(named(rig, "train").outcome, None);
        kubelet.set_holdings(vec![holding("train", GPU, &ids[..2])]);
        reconciled(&kubelet);

        rig.crash_and_restart();
        reconciled(&kubelet);
        assert_eq!(healthy(&kubelet, GPU, 8), ids);
        assert_eq!(Vec::from_iter(rig.status().leases.iter().map(|it| it.id)), [lease.id]);
        assert_eq!(rig.status().notes.iter().find(|note| note.contains("kubelet")), None);
    });
}

#[test]
fn node_labels_are_those_that_pods_select_by() {
    on(ANY, |rig| {
        let _kubelet = kubelet(rig, "kubernetes.exclude = [0, 1]");
        rig.put("features/others", "", 0o644);
        rig.start();
        let now = labels(rig);
        for (name, value) in [
            ("gpu.product", "Tesla-V100-SXM2-32GB"),
            ("gpu.count", "6"),
            ("gpu.memory", "32768"),
            ("gpu.replicas", "1"),
            ("gpu.compute.major", "7"),
        ] {
            assert_eq!(now[&format!("nvidia.com/{name}")], value, "{name}");
        }
        rig.configure("kubernetes.replicas = { gpu = 2 }").save_config();
        let shared = || labels(rig)["nvidia.com/gpu.product"] == "Tesla-V100-SXM2-32GB-SHARED";
        until("they follow", shared);
    });
}
