//! What the slices say, and when they are written.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::json;

use super::{attribute, join, offered, taints, until_in_sync};
use crate::rig::*;

#[test]
fn devices_are_published_with_what_a_claim_selects_by() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        join(rig, &server, "kubernetes.exclude = [7]\ndevices.exclude = [6]").start();
        let (devices, own) = (offered(&server, 6), rig.status().devices);
        for (device, own) in devices.iter().zip(&own) {
            let names = [
                "id",
                "resource",
                "class",
                "model",
                "index",
                "numaNode",
                "resource.kubernetes.io/pciBusID",
            ];
            let expected = json!([
                own.id,
                "nvidia.com/gpu",
                "gpu",
                own.model,
                own.index,
                own.numa_node,
                own.pci
            ]);
            assert_eq!(json!(names.map(|name| attribute(device, name))), expected);
            assert_eq!(device["pool"], "node1/nvidia.com/gpu");
            assert!(attribute(device, "driverVersion").is_string(), "{device}");
            assert!(device["capacity"]["memory"]["value"].as_str().unwrap().ends_with('i'));
        }
        let distinct = |name| {
            BTreeSet::from_iter(devices.iter().map(|it| attribute(it, name).as_str().unwrap()))
        };
        assert_eq!(distinct("linkGroup").len(), 1);
        let roots = distinct("resource.kubernetes.io/pcieRoot");
        assert!(
            roots.len() > 1 && roots.iter().all(|it| it.len() == "pci0000:00".len()),
            "{roots:?}"
        );
        assert!(taints(&server).is_empty());
        assert_eq!(server.slices()[0]["metadata"]["ownerReferences"][0]["uid"], "uid-of-node1");

        until_in_sync(rig);
        let summary = "6 on offer, in 1 ResourceSlice of node node1";
        assert!(rig.status_text().contains(summary));
        rig.hostler("doctor").printed(&[summary]);
        let series = [
            ("dra_in_sync", 1.0),
            ("dra_devices state=available", 6.0),
            ("dra_api_writes_total", 1.0),
        ];
        rig.scrape().has(&series);
    });
}

#[test]
fn unfit_device_leaves_the_schedulers_view_and_returns() {
    for cluster in [Cluster::default(), Cluster::PLAIN] {
        on(ANY, |rig| {
            let server = ApiServer::start_as(cluster);
            join(rig, &server, "").start();
            let (all, intruder) = (offered(&server, 8), rig.login(None));
            let compute = format!("sim use 1 --pid {}", intruder.pid());
            for (order, taint, count, remedy) in [
                ("sim fault 1 lost", "unhealthy", 1, "sim fault 1 clear && hostler clear 1"),
                ("drain 2", "drained", 1, "undrain 2"),
                (&compute, "occupied", 1, &format!("{compute} --stop")),
                ("maintenance begin", "maintenance", 8, "maintenance end"),
            ] {
                rig.hostler(order).succeeded();
                offered(&server, 8 - count);
                if cluster.has_gates {
                    until("it is tainted", || {
                        taints(&server) == vec![format!("hostler/{taint}"); count]
                    });
                }
                remedy.split(" && hostler ").for_each(|it| drop(rig.hostler(it).succeeded()));
                assert_eq!(offered(&server, 8), all);
            }
            let generations =
                server.history().into_iter().map(|it| it["spec"]["pool"]["generation"].as_i64());
            assert!(generations.take(7).is_sorted_by(|earlier, later| earlier < later));
        });
    }
}

#[test]
fn fault_is_hidden_even_if_taints_are_dropped_without_notice() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        join(rig, &server, "").start();
        offered(&server, 8);
        server.become_unnoticed(Cluster::PLAIN);
        rig.hostler("drain 0").succeeded();
        offered(&server, 7);

        server.restart_as(Cluster::default());
        until("the taint takes the omission's place", || taints(&server) == ["hostler/drained"]);
    });
}

#[test]
fn neither_local_leases_nor_a_restart_cause_a_write() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        join(
            rig,
            &server,
            "kubernetes.exclude = [7]\nsharing.allow = true\nsharing.devices = [0, 1]",
        )
        .start();
        offered(&server, 7);
        rig.hostler("drain 1").succeeded();
        offered(&server, 6);
        let writes = server.writes();
        rig.hostler("run --gpus 1 -- true").succeeded();
        rig.crash_and_restart();
        until_in_sync(rig);
        server.restart_as(Cluster::default());
        rig.scrape_when("dra_api_errors_total", 1.0);
        until_in_sync(rig);
        assert_eq!(server.writes(), writes);
    });
}

#[test]
fn flapping_device_stays_out_after_a_few_writes() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        join(rig, &server, "").start();
        offered(&server, 8);
        for order in ["drain 0", "undrain 0"].repeat(20) {
            rig.hostler(order).succeeded();
        }
        // The hold reaches its limit of a minute with the eighth fault.
        assert!(server.writes() <= 1 + 2 * 8, "{}", server.writes());
        offered(&server, 8);
    });
}

#[test]
fn deleted_slices_are_published_again() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        join(rig, &server, "").start();
        let all = offered(&server, 8);
        server.delete_slices();
        assert_eq!(offered(&server, 8), all);
        rig.stop(Signal::TERM);
        assert_eq!(offered(&server, 8), all);
        server.delete_slices();
        rig.start();
        assert_eq!(offered(&server, 8), all);
    });
}

#[test]
fn daemon_that_starts_before_the_driver_publishes_no_empty_slice() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        join(rig.use_fake_nvml(), &server, "discovery.interval = '100ms'").start();
        until_in_sync(rig);
        assert_eq!(server.writes(), 0);
        rig.plug_in(&[gpu("a", 1, 0), gpu("b", 2, 1)]);
        offered(&server, 2);
        assert!(server.history().iter().all(|it| it["spec"]["devices"][0].is_object()));
    });
}

#[test]
fn shares_are_consumable_capacity_or_else_whole_devices() {
    on(ANY, |rig| {
        let server = ApiServer::start_as(Cluster::PLAIN);
        join(rig, &server, "sharing.allow = true\nsharing.devices = [0]").start();
        rig.until_noted(
            "claims cannot have shares of gpu 0: the cluster has no consumable capacity",
        );
        assert!(offered(&server, 8)[0].get("allowMultipleAllocations").is_none());

        server.restart_as(Cluster::default());
        until("it is shared", || offered(&server, 8)[0]["allowMultipleAllocations"] == true);
        let devices = offered(&server, 8);
        let memory = &devices[0]["capacity"]["memory"];
        assert_eq!(memory["requestPolicy"]["default"], memory["value"]);
        assert!(devices[1].get("allowMultipleAllocations").is_none());
        rig.until("the note is gone", |it| !it.notes.iter().any(|it| it.contains("shares")));
    });
}
