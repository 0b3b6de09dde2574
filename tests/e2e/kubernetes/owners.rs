//! No device is both Kubernetes' and somebody else's.

use hostler_api::FrontEnd;

use super::{GPU, admit, healthy, holding, kubelet, lease_of, named, reconciled};
use crate::rig::*;

#[test]
fn people_get_only_what_kubernetes_is_not_given() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "kubernetes.devices = [0, 1, 2, 3, 4, 5]");
        let devices = rig.start().status().devices;
        healthy(&kubelet, GPU, 6);
        assert!(rig.status_text().contains("kept for Kubernetes: gpu 0, gpu 1, gpu 2"));
        rig.hostler("run --device 0 -- true").failed(125, "gpu 0 is kept for Kubernetes");
        rig.hostler("run --gpus 3 -- true").failed(125, "gpu 1 is kept for Kubernetes");
        rig.hostler("run --queue kubernetes --gpus 1 -- true").failed(125, "there is no queue");
        let job = rig.run("--gpus 2");
        assert_eq!(rig.lease_of(&job).devices, [6, 7].map(|at| devices[at].id.clone()));
        let refusal = kubelet.allocate(GPU, &[devices[6].id.to_string()]).unwrap_err();
        assert!(refusal.contains("is not one of Kubernetes' devices"), "{refusal}");
    });
}

#[test]
fn unit_that_is_not_on_the_list_gives_no_device_a_further_owner() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "kubernetes.devices = [0, 1]\nkubernetes.replicas = { 0 = 2 }");
        let ids = rig.start().device_ids();
        healthy(&kubelet, GPU, 3);
        let (shared, whole) = (&ids[0], &ids[1]);
        kubelet.allocate(GPU, &[format!("{shared}::0"), whole.to_string()]).unwrap();
        let others = ["", "::2", "::00", "::x"].map(|replica| format!("{shared}{replica}"));
        for unit in others.into_iter().chain([format!("{whole}::0")]) {
            let refusal = kubelet.allocate(GPU, &[unit]).unwrap_err();
            assert!(refusal.contains("is no longer on offer"), "{refusal}");
        }
    });
}

#[test]
fn device_changes_hands_only_once_its_lease_is_over() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "kubernetes.devices = [0]");
        let ids = rig.start().device_ids();
        healthy(&kubelet, GPU, 1);
        admit(rig, &kubelet, "train", &ids[..1]);
        let mut job = rig.run("--device 1");

        rig.reconfigure("devices = [0]", "devices = [1]");
        rig.save_config().until("it is followed", |status| status.devices[0].owner.is_none());
        healthy(&kubelet, GPU, 0);
        assert!(
            kubelet.allocate(GPU, &ids[1..2]).unwrap_err().contains("gpu 1 is held by lease 2")
        );
        kubelet.set_holdings(vec![
            holding("train", GPU, &ids[..1]),
            holding("other", GPU, &ids[1..2]),
        ]);
        let clash = "pod lab/other/main has no lease on its gpu 1, which is held by lease 2";
        rig.until_noted(clash);
        let waiter = rig.submit("--device 0");
        waiter.await_stderr("held by lease 1");

        kubelet.set_holdings(Vec::new());
        waiter.started();
        job.kill();
        assert_eq!(healthy(&kubelet, GPU, 1), ids[1..2]);
    });
}

#[test]
fn person_gets_no_share_beside_a_pod_on_a_card_that_kubernetes_has_lost() {
    on(ANY, |rig| {
        let lines = "kubernetes.devices = [0]\nkubernetes.replicas.gpu = 4\nsharing.allow = true";
        let kubelet = kubelet(rig, lines);
        rig.start();
        admit(rig, &kubelet, "serve", &healthy(&kubelet, GPU, 4)[..1]);
        rig.reconfigure("devices = [0]", "devices = [1]");
        rig.save_config().until("it is followed", |status| status.devices[0].owner.is_none());
        let share = "run --device 0 --share 0.25";
        rig.hostler(&format!("{share} --no-wait -- true")).failed(75, "held by lease 1");
        kubelet.set_holdings(Vec::new());
        rig.hostler(&format!("{share} -- true")).succeeded();
    });
}

#[test]
fn pod_is_adopted_on_each_device_as_soon_as_nobody_else_has_it() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "kubernetes.exclude = [6, 7]");
        let ids = rig.start().device_ids();
        let mut job = rig.run("--device 6");
        kubelet.set_holdings(vec![holding("astray", GPU, &ids[6..])]);
        // So that the daemon asks soon.
        kubelet.allocate(GPU, &ids[..1]).unwrap();
        let first = named(rig, "astray");
        rig.hostler("run --device 7 --no-wait -- true").failed(75, "held by lease 3");
        reconciled(&kubelet);
        assert_eq!(named(rig, "astray").id, first.id);

        job.kill();
        let status = rig.until("it has both", |status| {
            lease_of(status, "astray").is_some_and(|lease| lease.devices.len() == 2)
                && !status.notes.iter().any(|note| note.contains("astray"))
        });
        assert!(status.leases.iter().all(|lease| lease.id != first.id));
    });
}

#[test]
fn device_that_a_stranger_computes_on_is_not_offered() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "");
        let mut stranger = rig.login(None);
        rig.start().hostler(&format!("sim use 3 --pid {}", stranger.pid())).succeeded();
        healthy(&kubelet, GPU, 7);
        stranger.kill();
        healthy(&kubelet, GPU, 8);
    });
}

#[test]
fn device_that_two_managers_name_goes_to_neither() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "kubernetes.devices = ['gpu']\nyarn.devices = [7]");
        rig.start();
        healthy(&kubelet, GPU, 7);
        assert!(rig.status_text().contains("gives it to both [kubernetes] and [yarn]"));

        rig.reconfigure("kubernetes.devices = ['gpu']", "");
        let status =
            rig.save_config().until("it is followed", |it| it.devices[7].withheld.is_none());
        let owners = [0, 7].map(|at| status.devices[at].owner);
        assert_eq!(owners, [FrontEnd::Kubernetes, FrontEnd::Yarn].map(Some));
        for (text, complaint) in [
            (
                "[kubernetes]\n[yarn]",
                "line 2: yarn: it and [kubernetes] would both have every device",
            ),
            ("kubernetes.devices = [1]\nyarn.devices = [1]", "is also in kubernetes.devices"),
            ("[queues.yarn]", "this name is taken"),
            ("kubernetes.replicas.gpu = 0", "it must be between 1 and 1000"),
        ] {
            rig.put("draft.toml", text, 0o644);
            rig.hostler("config check draft.toml").failed(1, complaint);
        }
    });
}

#[test]
fn turning_it_off_withdraws_the_resource_and_lets_running_pods_finish() {
    on(ANY, |rig| {
        let before = rig.config.clone();
        let kubelet = kubelet(rig, "");
        rig.start();
        admit(rig, &kubelet, "train", &healthy(&kubelet, GPU, 8)[..1]);
        rig.config = before;
        rig.save_config();
        until("it is withdrawn", || kubelet.units().is_empty());
        rig.hostler("run --gpus 7 --no-wait -- true").succeeded();
        rig.hostler("run --gpus 8 --no-wait -- true").failed(75, "held by lease 1");
        kubelet.set_holdings(Vec::new());
        rig.hostler("run --gpus 8 -- true").succeeded();
    });
}
