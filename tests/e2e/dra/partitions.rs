//! Cards that are split on demand, as partitionable devices.

use serde_json::{Value, json};

use super::{attribute, join, offered, taints, until_in_sync};
use crate::rig::*;

const TWO_CARDS: &str = "kubernetes.devices = [0, 1]\npartitioning.on-demand = [0, 1]";

fn counters(device: &Value) -> Vec<&str> {
    let counters = device["consumesCounters"][0]["counters"].as_object().unwrap();
    counters.keys().map(String::as_str).collect()
}

#[test]
fn each_possible_partition_is_offered_in_the_form_of_either_version() {
    for (minor, slices) in [(34, 2), (35, 4)] {
        on(ANY, |rig| {
            let server = ApiServer::start_as(Cluster { minor, has_gates: true });
            until_in_sync(join(rig.simulate("hgx-h100"), &server, TWO_CARDS).start());
            let all = server.devices();
            let card = Vec::from_iter(all.iter().filter(|it| it["pool"] == all[0]["pool"]));
            assert_eq!((server.slices().len(), all.len()), (slices, 2 * card.len()));
            let with = |profile: &str| {
                let own = card.iter().filter(|it| attribute(it, "profile") == profile);
                Vec::from_iter(own.map(|it| counters(it).join(" ")))
            };
            assert_eq!(
                with("3g.40gb"),
                ["slot-4 slot-5 slot-6 slot-7", "slot-0 slot-1 slot-2 slot-3"]
            );
            assert_eq!(with("1g.10gb").len(), 7);
            assert!(with("1g.10gb+me").iter().all(|it| it.starts_with("profile-")));
            let (first, whole) = (card[0], card[card.len() - 1]);
            assert_eq!(attribute(first, "resource"), "nvidia.com/mig-1g.10gb");
            assert_eq!(
                (attribute(whole, "resource"), counters(whole).len()),
                (&json!("nvidia.com/gpu"), 8)
            );
            assert_eq!(attribute(first, "parent"), attribute(whole, "id"));

            // A fault takes all of its card's partitions, and none of the other's.
            rig.hostler("sim fault 1 lost").succeeded();
            offered(&server, card.len());
            assert_eq!(taints(&server), vec!["hostler/unhealthy"; card.len()]);
            rig.hostler("sim fault 1 clear").succeeded();
            rig.hostler("clear 1").succeeded();
            assert_eq!(offered(&server, all.len()), all);

            let writes = server.writes();
            rig.crash_and_restart();
            until_in_sync(rig);
            assert_eq!(server.writes(), writes);
        });
    }
}

#[test]
fn cluster_without_counters_is_offered_only_what_exists() {
    on(ANY, |rig| {
        let server = ApiServer::start_as(Cluster::PLAIN);
        join(rig.simulate("hgx-h100"), &server, TWO_CARDS).start();
        rig.until_noted("claims cannot have partitions made of gpu 0 and gpu 1");
        offered(&server, 2);
        assert!(!json!(server.history()).to_string().contains("profile"));

        rig.hostler("partition 0 2x3g.40gb").succeeded();
        let pools = offered(&server, 3).into_iter().map(|it| it["pool"].clone());
        let (whole, part) = ("node1/nvidia.com/gpu", "node1/nvidia.com/mig-3g.40gb");
        assert_eq!(Vec::from_iter(pools), [whole, part, part]);
    });
}

#[test]
fn part_of_a_local_job_takes_out_only_what_overlaps_it() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        let lines = "kubernetes.devices = [1]\npartitioning.on-demand = [0]";
        join(rig.simulate("hgx-h100"), &server, lines).start();
        let mut job = rig.run("--resource nvidia.com/mig-3g.40gb=1");
        rig.reconfigure("devices = [1]", "devices = [0]").save_config();
        until("some are occupied", || taints(&server).contains(&"hostler/occupied".into()));
        let all = server.devices();
        for device in &all {
            let overlaps = counters(device).iter().any(|it| ("slot-4"..="slot-7").contains(it));
            assert_eq!(device.get("taints").is_some(), overlaps, "{device}");
        }
        job.kill();
        offered(&server, all.len());
    });
}
