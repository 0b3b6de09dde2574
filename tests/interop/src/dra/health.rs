//! A GPU fails and recovers.

use anyhow::{Context, Result};
use hostler_api::Device;

use super::cluster::Cluster;
use super::node::Node;
use super::pod::{Pod, exactly};
use crate::checks::{Checks, same};

pub const UNHEALTHY: Option<&str> = Some("hostler/unhealthy");

/// Logs a fault that lasts until the GPU is reset.
pub fn fail(node: &Node, gpu: &Device) -> Result<()> {
    let address = gpu.pci.as_deref().context("no PCI address")?.trim_end_matches(".0");
    let line = format!("NVRM: Xid (PCI:{address}): 119, Timeout waiting for RPC from GSP!");
    node.hostler(&["sim", "log", &line]).map(drop)
}

pub fn fault(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let two = cluster.two()?;
    let gpu = two.gpu(2)?;
    let witness = Pod::witness(cluster, "witness", exactly(&gpu))?;
    witness.until_running()?;
    checks.check("a pod's status says that its GPU is healthy", || witness.until_health("Healthy"));
    fail(two, &gpu)?;
    checks.check("an XID taints that GPU and no other", || {
        cluster.until_taint(two, &gpu, UNHEALTHY)?;
        let published = cluster.published(two)?;
        same("tainted", published.iter().filter(|it| !it["taints"].is_null()).count(), 1)
    });
    checks.check("the pod's status shows the fault, and the pod keeps its GPU", || {
        witness.until_health("Unhealthy")?;
        witness.holds().map(drop)
    });
    witness.delete()?;
    let waiter = Pod::witness(cluster, "waiter", exactly(&gpu))?;
    checks.check("a new claim does not get the GPU", || waiter.until_unschedulable());
    checks.check("after a reset the taint goes, with no restart, and that claim gets it", || {
        two.hostler(&["reset", &gpu.id.to_string()])?;
        cluster.until_taint(two, &gpu, None)?;
        waiter.holds()?;
        waiter.until_health("Healthy")
    });
    Ok(())
}
