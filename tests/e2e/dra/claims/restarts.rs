//! Claims outlast the daemon, the API server, a reboot and the configuration.

use std::fs;

use hostler_kubernetes::kubelet::fake;
use rustix::process::Signal;
use serde_json::json;

use super::{Container, Kubernetes, lease_of, leases, result};
use crate::fpga::add_fpgas;
use crate::rig::*;

#[test]
fn claim_keeps_its_lease_and_spec_across_a_crash_and_needs_no_api_server_any_more() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let (claim, devices) = cluster.run("train", &[result("gpu", &ids[4])]);
        let (id, before) = (lease_of(rig, &claim).id, Container::with(rig, &devices));
        let new = cluster.allocate("new", "new", &[result("gpu", &ids[5])]);
        cluster.api.set_away(true);
        rig.crash_and_restart();
        assert_eq!(Container::with(rig, &devices), before);
        cluster.await_driver();
        assert_eq!(cluster.prepare("train", &claim).unwrap(), devices);
        assert_eq!(lease_of(rig, &claim).id, id);
        assert!(cluster.prepare("new", &new).unwrap_err().contains("cannot read the claim"));
        cluster.delete("train", &claim);
        assert!(leases(rig).is_empty());
    });
}

#[test]
fn device_plugin_leaves_a_claims_lease_alone_although_kubelet_lists_no_device_for_its_pod() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let lister = fake::Kubelet::start(&rig.path("kubelet"), Vec::new()).unwrap();
        let checkpoint = "kubelet/device-plugins/kubelet_internal_checkpoint";
        rig.put(checkpoint, r#"{"Data":{"PodDeviceEntries":null}}"#, 0o600);
        let (claim, _) = cluster.run("train", &[result("gpu", &ids[0])]);
        let before = lister.lists();
        // A daemon compares its leases with kubelet's list before it is ready.
        rig.crash_and_restart();
        assert!(lister.lists() > before);
        assert_eq!(lease_of(rig, &claim).outcome, None);
    });
}

#[test]
fn crash_while_an_image_is_loading_ends_with_one_lease_and_the_image() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(add_fpgas(rig)), rig.device_ids());
        let opaque =
            json!({ "driver": hostler_dra::names::DRIVER, "parameters": { "image": "fft" } });
        let config = json!([{ "source": "FromClaim", "opaque": opaque }]);
        let devices = json!({ "results": [result("board", &ids[0])], "config": config });
        let claim = cluster.allocate_as("board", &["pod"], devices);
        cluster.kubelet.admit("pod", &[&claim]).unwrap();
        rig.put("aocl/trouble", "while [ -e trouble ]; do sleep 0.05; done; exit 1", 0o644);
        std::thread::scope(|scope| {
            let call = scope.spawn(|| cluster.kubelet.prepare(&[&claim]).is_err());
            until("it is loading", || rig.path("aocl/programmed").metadata().unwrap().len() > 0);
            rig.stop(Signal::KILL);
            assert!(call.join().unwrap());
        });
        fs::remove_file(rig.path("aocl/trouble")).unwrap();
        rig.start();
        cluster.await_driver();
        cluster.prepare("pod", &claim).unwrap();
        assert_eq!(fs::read_to_string(rig.path("aocl/acl0.image")).unwrap(), "fft.aocx\n");
        assert_eq!(leases(rig).len(), 1);
    });
}

#[test]
fn claim_gets_a_new_lease_under_its_old_names_after_a_reboot() {
    on(NEW_V2, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let (claim, devices) = cluster.run("train", &[result("gpu", &ids[4])]);
        let id = lease_of(rig, &claim).id;
        rig.stop(Signal::KILL);
        fs::remove_dir_all(rig.path("cdi")).unwrap();
        rig.reboot().start();
        cluster.await_driver();
        assert_eq!(cluster.prepare("train", &claim).unwrap(), devices);
        assert!(rig.outcome(id).contains("reboot"));
        assert_eq!(Container::with(rig, &devices).gpus(), [4]);
    });
}

#[test]
fn socket_comes_back_if_kubelets_folder_is_made_anew() {
    on(ANY, |rig| {
        let cluster = Kubernetes::start(rig);
        fs::rename(rig.path("kubelet"), rig.path("old-kubelet")).unwrap();
        rig.until_noted("no claim can be prepared: cannot listen on");
        fs::create_dir_all(rig.path("kubelet/plugins_registry")).unwrap();
        cluster.await_driver();
    });
}

#[test]
fn driver_that_is_turned_off_prepares_no_new_claim_and_leaves_after_the_last() {
    on(ANY, |rig| {
        let (cluster, ids) = (Kubernetes::start(rig), rig.device_ids());
        let (claim, devices) = cluster.run("train", &[result("gpu", &ids[0])]);
        rig.reconfigure("kubernetes.api = 'dra'", "").crash_and_restart();
        cluster.await_driver();
        assert!(cluster.refusal("new", &[result("gpu", &ids[1])]).contains("turned off"));
        assert_eq!(Container::with(rig, &devices).gpus(), [0]);
        cluster.delete("train", &claim);
        until("the driver has left", || !cluster.kubelet.has_driver());
        assert!(crate::cdi::names(rig).is_empty());
    });
}
