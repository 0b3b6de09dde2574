//! kubelet allocates for init containers too, hands their devices out again, and never lists them.

use hostler_kubernetes::kubelet::Holding;
use hostler_kubernetes::kubelet::fake::Kubelet;

use super::{GPU, UNRULY_RESOURCE, healthy, holding, kubelet, reconciled};
use crate::rig::*;

/// Admits the pod `train` as kubelet would, and starts its init container.
fn admit(kubelet: &Kubelet, resource: &str, init: &[String], main: &[String]) {
    kubelet.allocate(resource, init).unwrap();
    let first = Holding { container: "init".into(), ..holding("train", resource, init) };
    if !main.is_empty() {
        kubelet.allocate(resource, main).unwrap();
    }
    kubelet.set_holdings(vec![holding("train", resource, main)]);
    kubelet.add_init_container(&first);
    kubelet.start_container(resource, init).unwrap();
}

/// Each live lease's workload and devices.
fn leases(rig: &Rig) -> Vec<(String, Vec<String>)> {
    let live = rig.status().leases.into_iter().filter(|lease| lease.outcome.is_none());
    let ids = |lease: &hostler_api::Lease| lease.devices.iter().map(|id| id.to_string()).collect();
    live.map(|lease| (lease.workload.as_ref().unwrap().to_string(), ids(&lease))).collect()
}

#[test]
fn every_device_of_a_pod_is_leased_until_the_pod_goes_and_only_then_cleaned() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "leases.enter-within = '2s'");
        // A clean-up shows, since it takes the device out of use.
        let settings = "{ discover = 'crowd', count = 2, steps = true, clean-up = 'fail' }";
        rig.configure(&format!("plugins.unruly.settings = {settings}")).add_unruly().start();
        let ids = healthy(&kubelet, UNRULY_RESOURCE, 2);
        admit(&kubelet, UNRULY_RESOURCE, &ids, &ids[..1]);
        let expected = [
            ("lab/train/init".to_owned(), ids[1..].to_vec()),
            ("lab/train/main".to_owned(), ids[..1].to_vec()),
        ];
        (0..3).for_each(|_| reconciled(&kubelet));
        assert_eq!(leases(rig), expected);
        rig.hostler("release 1").failed(1, "ends with its pod");
        rig.crash_and_restart();
        (0..2).for_each(|_| reconciled(&kubelet));
        assert_eq!(leases(rig), expected);
        healthy(&kubelet, UNRULY_RESOURCE, 2);

        kubelet.set_holdings(Vec::new());
        rig.until_idle();
        healthy(&kubelet, UNRULY_RESOURCE, 0);
    });
}

#[test]
fn container_with_the_same_devices_as_its_init_container_has_the_same_lease() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "");
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        let lease = || kubelet.allocate(GPU, &ids[..2]).unwrap().variables["HOSTLER_LEASE"].clone();
        assert_eq!([lease(), lease()], ["1", "1"]);
        // Once a container has run, they can only be for another pod.
        kubelet.start_container(GPU, &ids[..2]).unwrap();
        assert_eq!(lease(), "2");
    });
}

#[test]
fn device_that_only_an_init_container_has_stays_leased() {
    on(ANY, |rig| {
        let kubelet = kubelet(rig, "leases.enter-within = '2s'");
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        admit(&kubelet, GPU, &ids[..1], &[]);
        (0..3).for_each(|_| reconciled(&kubelet));
        assert_eq!(leases(rig), [("kubernetes".into(), ids[..1].to_vec())]);
        kubelet.set_holdings(Vec::new());
        assert!(rig.outcome(hostler_core::LeaseId(1)).contains("unknown exit status"));
    });
}

#[test]
fn init_containers_device_is_adopted_with_its_pod() {
    on(ANY, |rig| {
        let ids = rig.start().device_ids();
        rig.stop(rustix::process::Signal::TERM);
        let kubelet = kubelet(rig, "");
        kubelet.set_holdings(vec![holding("old", GPU, &ids[..1])]);
        let init = Holding { container: "init".into(), ..holding("old", GPU, &ids[..3]) };
        kubelet.add_init_container(&init);
        rig.launch();
        reconciled(&kubelet);
        assert_eq!(leases(rig)[1..], [("lab/old/init".into(), ids[1..3].to_vec())]);
        kubelet.set_holdings(Vec::new());
        rig.until_idle();
    });
}

#[test]
fn init_containers_lease_ends_with_its_pod_or_is_explained_once_the_front_end_is_off() {
    on(ANY, |rig| {
        let before = rig.config.clone();
        let kubelet = kubelet(rig, "");
        rig.start();
        let ids = healthy(&kubelet, GPU, 8);
        admit(&kubelet, GPU, &ids[..2], &ids[..1]);
        kubelet.allocate(GPU, &ids[2..3]).unwrap();
        let nameless = holding("nameless", GPU, &ids[2..3]);
        kubelet.set_holdings(vec![holding("train", GPU, &ids[..1]), holding("nameless", GPU, &[])]);
        kubelet.add_init_container(&Holding { container: "init".into(), ..nameless });
        reconciled(&kubelet);
        rig.config = before;
        rig.save_config();
        until("it is withdrawn", || kubelet.units().is_empty());
        // Nothing makes kubelet write its checkpoint now.
        kubelet.set_holdings(Vec::new());
        rig.until("only the lease without a name is left", |status| {
            status.leases.len() == 1 && status.notes.iter().any(|it| it.contains("release 3"))
        });
        rig.hostler("release 3").succeeded();
        rig.until_idle();
    });
}
