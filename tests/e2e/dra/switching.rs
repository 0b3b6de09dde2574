//! Going from the device plugin to DRA and back. No device is ever on offer through both.

use hostler_kubernetes::kubelet::Holding;
use rustix::process::Signal;

use super::{offered, taints};
use crate::kubernetes::{healthy, kubelet};
use crate::rig::*;

const GPU: &str = "nvidia.com/gpu";

#[test]
fn device_of_a_running_pod_joins_the_slices_when_the_pod_ends() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        let kubelet =
            kubelet(rig, &format!("kubernetes.api = 'device-plugin'\n{}", server.config()));
        rig.start();
        let ids = &healthy(&kubelet, GPU, 8)[..2];
        kubelet.allocate(GPU, ids).unwrap();
        let [namespace, pod, container, resource] = ["lab", "train", "main", GPU].map(String::from);
        let holding =
            Holding { namespace, pod, container, resource, ids: ids.iter().cloned().collect() };
        kubelet.set_holdings(vec![holding]);
        kubelet.start_container(GPU, ids).unwrap();
        rig.until("the pod has a lease", |it| {
            it.leases.iter().any(|it| it.pod_or_user() == "train")
        });
        let threads = std::fs::read_dir(format!("/proc/{}/task", rig.daemon_pid())).unwrap();
        let mut names =
            threads.flatten().filter_map(|it| std::fs::read_to_string(it.path().join("comm")).ok());
        assert!(server.requests().is_empty() && !names.any(|name| name.contains("kubernetes-api")));

        rig.reconfigure("'device-plugin'", "'dra'").save_config();
        offered(&server, 6);
        assert_eq!(taints(&server), ["hostler/occupied"; 2]);
        healthy(&kubelet, GPU, 0);
        // The pod's container can still be restarted.
        kubelet.start_container(GPU, ids).unwrap();

        kubelet.set_holdings(Vec::new());
        offered(&server, 8);
        rig.reconfigure("'dra'", "'device-plugin'").save_config();
        healthy(&kubelet, GPU, 8);
        assert!(server.slices().is_empty());
    });
}

#[test]
fn device_plugin_waits_until_an_earlier_daemons_slices_are_gone() {
    on(ANY, |rig| {
        let (server, api) = (ApiServer::start(), "kubernetes.api = 'dra'");
        let lines = format!("{api}\n{}", server.config());
        let kubelet = kubelet(rig, &lines);
        rig.start();
        offered(&server, 8);
        rig.stop(Signal::KILL);

        server.set_away(true);
        rig.reconfigure(&lines, "").start().until_noted("ResourceSlices cannot be withdrawn");
        assert!(kubelet.units().is_empty());
        server.set_away(false);
        healthy(&kubelet, GPU, 8);
        assert!(server.slices().is_empty());
    });
}
