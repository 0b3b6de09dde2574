//! An API server that is away, silent, throttling or refusing, and settings that lead to none.

use std::time::Duration;

use super::{join, offered, taints, until_in_sync};
use crate::rig::*;

#[test]
fn outage_delays_no_local_lease_and_loses_no_fault() {
    for mood in [Mood::Away, Mood::Silent] {
        on(ANY, |rig| {
            let server = ApiServer::start();
            server.set_mood(mood);
            join(rig, &server, "kubernetes.exclude = [7]").start();
            rig.hostler("run --gpus 1 -- true").succeeded();
            server.set_mood(Mood::Well);
            offered(&server, 7);

            server.set_mood(mood);
            rig.until_noted("the node's ResourceSlices are not kept current");
            rig.hostler("sim fault 1 lost").succeeded();
            rig.hostler("run --gpus 1 -- true").succeeded();
            rig.scrape().has(&[("dra_in_sync", 0.0)]);
            server.set_mood(Mood::Well);
            until("the fault is published", || taints(&server) == ["hostler/unhealthy"]);
            until_in_sync(rig);
            assert!(!rig.status_text().contains("not kept current"));
        });
    }
}

#[test]
fn throttled_daemon_waits_as_long_as_it_is_asked_to() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        server.set_mood(Mood::Throttling);
        join(rig, &server, "").start().until_noted("429: Too many requests");
        server.set_mood(Mood::Well);
        offered(&server, 8);
        let requests = server.requests();
        assert!(requests[1] - requests[0] >= Duration::from_secs(2));
    });
}

#[test]
fn watch_is_resumed_with_one_request_and_an_expired_one_loses_no_deletion() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        join(rig, &server, "").start();
        offered(&server, 8);
        // A watch that ends within its first second counts as a failure.
        let await_age = || {
            let last = *server.requests().last().unwrap();
            until("the watch has lasted", || last.elapsed() > Duration::from_secs(2));
        };
        await_age();
        let before = server.requests().len();
        server.time_out_watches();
        until("it watches again", || server.requests().len() > before);
        await_age();
        assert_eq!(server.requests().len(), before + 1);

        server.delete_slices_unseen();
        offered(&server, 8);
        assert!(!rig.log().contains("not kept current"));
    });
}

#[test]
fn mistaken_settings_are_explained_and_can_be_mended_live() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        server.set_mood(Mood::Forbidding);
        join(rig, &server, "").reconfigure("/kubeconfig", "/absent").reconfigure("node1", "node2");
        rig.start().until_noted("cannot use the kubeconfig");
        rig.reconfigure("/absent", "/kubeconfig").save_config().until_noted("403");
        rig.hostler("doctor").printed(&["is forbidden", "let the daemon list, watch"]);
        server.set_mood(Mood::Well);
        rig.reconfigure("node2", "node1").save_config();
        offered(&server, 8);

        rig.reconfigure("node1", "Node_1").save_config().until_noted("kubernetes.node-name");
        rig.reconfigure("Node_1", "node1").configure("kubernetes.replicas = { gpu = 2 }");
        rig.save_config().until_noted("with DRA, use [sharing]");
    });
}

#[test]
fn slices_of_the_nodes_former_name_go_unless_a_policy_keeps_them() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        let (first, second) = (ApiServer::NODE, ApiServer::OTHER_NODE);
        let until_nodes = |wanted: &[&str]| {
            until(&format!("the slices are those of {wanted:?}"), || {
                server.slices().iter().map(|it| &it["spec"]["nodeName"]).eq(wanted)
            });
        };
        join(rig, &server, "").start();
        until_nodes(&[first]);
        rig.reconfigure(first, second).save_config();
        until_nodes(&[second]);

        rig.stop(rustix::process::Signal::KILL);
        rig.reconfigure(second, first).start();
        until_nodes(&[first]);

        server.protect_slices_of(first);
        rig.reconfigure(first, second).save_config();
        until_nodes(&[first, second]);
        until_in_sync(rig);
    });
}

#[test]
fn refused_pool_is_withdrawn_and_the_others_go_on() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        join(rig.simulate("mixed"), &server, "").start();
        until_in_sync(rig);
        let is_amd = |pool: &serde_json::Value| pool == "node1/amd.com/gpu";
        let others = server.devices().iter().filter(|it| !is_amd(&it["pool"])).count();
        assert_eq!(server.devices().len(), others + 2);

        server.refuse_pool("amd.com");
        rig.hostler("drain amd.com/gpu:0").succeeded();
        rig.until_noted("the pool node1/amd.com/gpu is not published");
        offered(&server, others);
        rig.hostler("drain nvidia.com/gpu:0").succeeded();
        offered(&server, others - 1);
    });
}
