//! The daemon does not simulate: it loads NVML from the driver root, and finds the nodes there.

use anyhow::{Result, bail};

use super::changes::DRIVER_ROOT;
use super::cluster::Cluster;
use super::pod::{GPU, Pod, sorted};
use crate::checks::{Checks, same};

const PROFILE: &str = "nvidia.com/mig-1g.10gb";

pub fn partitions(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    cluster.undeploy()?;
    cluster.remove_store()?;
    cluster.deploy_with(&[
        "extraArgs=null",
        &format!("driverRoot={DRIVER_ROOT},config.discovery.root=/host{DRIVER_ROOT}"),
        &format!("extraEnv[0].name=FAKE_NVML,extraEnv[0].value=/host{DRIVER_ROOT}/cards"),
    ])?;
    checks.check("mixed: instances go by their profile, and the whole card as before", || {
        cluster.until_allocatable(2, PROFILE).and(cluster.until_allocatable(1, GPU))
    });
    checks.check("a pod opens its instance and that card, and no other", || {
        let pod = Pod::start(cluster, "instance", 1, PROFILE)?;
        let own = match pod.variable("HOSTLER_DEVICES")?.as_str() {
            "MIG-x" => 1,
            "MIG-y" => 2,
            other => bail!("it has {other:?}"),
        };
        let nodes = ["nvidia1", "nvidia-caps/nvidia-cap11", "nvidia-caps/nvidia-cap13", "nvidia0"];
        let nodes = nodes.map(|node| format!("{DRIVER_ROOT}/dev/{node}"));
        let nodes = nodes.each_ref().map(String::as_str);
        same("nodes", pod.opens_of(&nodes)?, [nodes[0], nodes[own]])
    });
    cluster.configure("partitions = 'single'")?;
    checks.check(
        "single: they go by their card's resource, once the old name's pod has gone",
        || {
            cluster.until_node_has("capacity", 3, GPU)?;
            cluster.until_allocatable(2, GPU)?;
            cluster.until_allocatable(0, PROFILE)?;
            cluster.remove_pods()?;
            cluster.until_allocatable(3, GPU)?;
            let lease = Pod::start(cluster, "all", 3, GPU)?.lease("main")?;
            same("devices", sorted(lease.devices), ["GPU-whole", "MIG-x", "MIG-y"])
        },
    );
    Ok(())
}
