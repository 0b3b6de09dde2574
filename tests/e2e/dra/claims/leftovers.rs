//! Claims that end out of order, or never.

use std::fs;
use std::os::unix::net::UnixListener;

use super::{Kubernetes, lease_of, leases, result};
use crate::rig::*;

#[test]
fn claim_that_kubelet_forgets_keeps_its_lease_only_until_the_api_server_drops_it_too() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let (stale, _) = cluster.run("stale", &[result("gpu", &ids[0])]);
        let (reserved, _) = cluster.run("reserved", &[result("gpu", &ids[1])]);
        let id = lease_of(rig, &stale).id;
        cluster.api.remove_claim("lab", "stale");
        cluster.kubelet.forget("reserved").unwrap();
        cluster.kubelet.forget("stale").unwrap();
        until("the stale lease has gone", || leases(rig).len() == 1);
        assert!(rig.outcome(id).contains("kubelet has forgotten its claim"));

        let why = cluster.refusal("next", &[result("gpu", &ids[1])]);
        assert!(why.contains(&format!("held by lease {}", lease_of(rig, &reserved).id)), "{why}");
        // The next claim does not wait for the next question to be due.
        cluster.api.remove_claim("lab", "reserved");
        cluster.run("next", &[result("gpu", &ids[1])]);
    });
}

#[test]
fn claim_deleted_by_force_keeps_its_device_while_its_pod_runs_and_no_longer() {
    on(ANY, |rig| {
        let (cluster, gpu) = (Kubernetes::start(rig), [result("gpu", &rig.device_ids()[0])]);
        let (forced, _) = cluster.run("forced", &gpu);
        cluster.api.remove_claim("lab", "forced");
        let next = cluster.allocate("next", "next", &gpu);
        let why = cluster.prepare("next", &next).unwrap_err();
        assert!(why.contains("lab/forced/forced") && why.contains("not unprepared yet"), "{why}");
        cluster.delete("forced", &forced);
        cluster.prepare("next", &next).unwrap();
    });
}

#[test]
fn next_claim_waits_for_an_unprepare_that_comes_a_moment_late() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let (last, _) = cluster.run("last", &[result("gpu", &ids[0])]);
        let [waits, goes] = [("waits", 0), ("goes", 1)]
            .map(|(name, at)| cluster.allocate(name, "next", &[result("gpu", &ids[at])]));
        std::thread::scope(|scope| {
            let call = scope.spawn(|| cluster.prepare_all("next", &[&waits, &goes]));
            until("the call has come", || leases(rig).len() == 2);
            cluster.delete("last", &last);
            assert!(call.join().unwrap().iter().all(Result::is_ok));
        });
    });
}

#[test]
fn claim_that_is_allocated_anew_does_not_get_the_devices_of_its_old_lease() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        cluster.run("again", &[result("gpu", &ids[0])]);
        let (_, devices) = cluster.run("again", &[result("gpu", &ids[1])]);
        assert_eq!(super::Container::with(rig, &devices).gpus(), [1]);
        until("the old lease has gone", || leases(rig).len() == 1);
    });
}

#[test]
fn prepare_that_comes_after_unprepare_leaves_no_lease() {
    on(ANY, |rig| {
        let (cluster, gpu) = (Kubernetes::start(rig), [result("gpu", &rig.device_ids()[0])]);
        let (claim, _) = cluster.run("pod", &gpu);
        cluster.kubelet.unprepare(&[&claim]).unwrap();
        cluster.kubelet.forget("pod").unwrap();
        let late = || cluster.kubelet.prepare(&[&claim]).unwrap().remove(0).unwrap_err();
        assert!(late().contains("kubelet has unprepared the claim"));

        // Without kubelet's record, the API server still tells.
        fs::remove_file(rig.path("kubelet/dra_manager_state")).unwrap();
        cluster.allocate_as("pod", &[], serde_json::json!({ "results": gpu }));
        assert!(late().contains("reserved for no pod"));
        assert!(leases(rig).is_empty());
    });
}

#[test]
fn prepare_that_still_waits_is_stopped_by_unprepare() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let stranger = rig.login(None);
        rig.hostler(&format!("sim use 0 --pid {}", stranger.pid())).succeeded();
        until("the device is occupied", || !rig.status().devices[0].occupants.is_empty());
        let [waits, goes] = [("waits", 0), ("goes", 1)]
            .map(|(name, at)| cluster.allocate(name, "pod", &[result("gpu", &ids[at])]));
        std::thread::scope(|scope| {
            let call = scope.spawn(|| cluster.prepare_all("pod", &[&waits, &goes]));
            until("the call has come", || leases(rig).len() == 1);
            cluster.kubelet.unprepare(&[&waits, &goes]).unwrap();
            let results = call.join().unwrap();
            assert!(results[0].as_ref().unwrap_err().contains("has unprepared"), "{results:?}");
            assert!(results[1].is_err() && leases(rig).is_empty());
        });
    });
}

#[test]
fn next_claim_gets_no_device_that_a_process_of_the_last_one_still_uses() {
    on(NEW_V2, |rig| {
        let _master = rig.use_fake_nvml().make_openable_node();
        let mut process = rig.login(None);
        let cluster = Kubernetes::start(rig.plug_in(&[gpu("a", 1, 0)]));
        let (last, _) = cluster.run("last", &[result("gpu", "GPU-a")]);
        process.hold_open(&rig.nvidia(0));
        rig.plug_in(&[gpu("a", 1, 0).with(&format!("process {} 100", process.pid()))]);

        cluster.delete("last", &last);
        let next = cluster.allocate("next", "next", &[result("gpu", "GPU-a")]);
        let why = cluster.prepare("next", &next).unwrap_err();
        assert!(
            why.contains("has ended, but") && why.contains(&process.pid().to_string()),
            "{why}"
        );
        process.kill();
        rig.plug_in(&[gpu("a", 1, 0)]);
        until("the next claim is prepared", || cluster.prepare("next", &next).is_ok());
    });
}

#[test]
fn next_claim_gets_no_device_whose_clean_up_has_failed() {
    on(ANY, |rig| {
        let cluster = Kubernetes::start(rig.add_unruly_device("clean-up = 'fail'"));
        let (last, _) = cluster.run("last", &[result("own", "own")]);
        cluster.delete("last", &last);
        let why = cluster.refusal("next", &[result("own", "own")]);
        assert!(why.contains("it was not cleaned after lease"), "{why}");
    });
}

#[test]
fn claims_work_without_kubelets_record_and_the_operator_is_told_what_is_lost() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let claim = cluster.allocate("gpu", "pod", &[result("gpu", &ids[0])]);
        fs::write(rig.path("kubelet/dra_manager_state"), r#"{"Data":"{}"}"#).unwrap();
        cluster.kubelet.prepare(&[&claim]).unwrap().remove(0).unwrap();
        rig.until_noted("privileged pods are not confined");
        rig.hostler(&format!("release {}", lease_of(rig, &claim).id)).succeeded();
    });
}

#[test]
fn claim_of_a_kubelet_that_is_stopped_can_be_released() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let (claim, _) = cluster.run("pod", &[result("gpu", &ids[0])]);
        let release = format!("release {}", lease_of(rig, &claim).id);
        fs::create_dir(rig.path("kubelet/pod-resources")).unwrap();
        let socket = UnixListener::bind(rig.path("kubelet/pod-resources/kubelet.sock")).unwrap();
        rig.hostler(&release).failed(1, "ends with its pod");
        drop(socket);
        rig.hostler(&release).succeeded();
        until("the lease has gone", || leases(rig).is_empty());
    });
}
