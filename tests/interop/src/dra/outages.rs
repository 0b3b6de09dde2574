//! The daemon, kubelet, the API server and a whole node go away and come back.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::cluster::{API_SERVER, Cluster};
use super::dividing::{instance, profile};
use super::node::Node;
use super::pod::{Pod, exactly};
use super::until;
use crate::checks::{Checks, same};
use crate::kubernetes::pod::sorted;

fn kill_container(node: &Node, status: &Value) -> Result<()> {
    let id = status["containerID"].as_str().context("the container has no id")?;
    let id = id.trim_start_matches("containerd://");
    node.sh(&format!("ctr -n k8s.io tasks kill --signal KILL {id}")).map(drop)
}

/// Waits until another container than this one runs in the pod.
fn until_restarted(pod: &Pod, before: &Value) -> Result<()> {
    until(|| {
        let now = pod.container()?;
        let restarted = now["containerID"] != before["containerID"] && now["ready"] == true;
        ensure!(restarted, "the container is {}", now["state"]);
        Ok(())
    })
}

/// Starts a pod that holds the node's GPU with this index.
fn holder<'a>(cluster: &'a Cluster, name: &str, node: &Node, index: usize) -> Result<Pod<'a>> {
    let pod = Pod::claiming(cluster, name, exactly(&node.gpu(index)?))?;
    pod.until_running()?;
    Ok(pod)
}

pub fn daemon(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let two = cluster.two()?;
    let (stays, goes) = (holder(cluster, "stays", two, 0)?, holder(cluster, "goes", two, 1)?);
    let lease = stays.lease()?.id;
    let container =
        || anyhow::Ok(cluster.daemon_pod(two)?["status"]["containerStatuses"][0].clone());
    let killed = container()?;
    kill_container(two, &killed)?;
    goes.force_delete()?;
    let comes = Pod::from_template(cluster, "comes", "goes")?;
    until(|| same("restarted", container()?["containerID"] != killed["containerID"], true))?;
    cluster.until_ready(two)?;
    checks.check("a running pod keeps its GPU and its lease", || {
        stays.holds()?;
        same("lease", stays.lease()?.id, lease)
    });
    checks.check("a GPU whose pod went meanwhile goes to the pod that came", || {
        comes.holds()?;
        same("leases", two.leases()?.len(), 2)
    });
    checks.check("a container that restarts afterwards has its GPU again", || {
        let before = stays.container()?;
        kill_container(two, &before)?;
        until_restarted(&stays, &before)?;
        stays.holds().map(drop)
    });
    Ok(())
}

pub fn kubelet(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let two = cluster.two()?;
    let (stays, goes) = (holder(cluster, "stays", two, 0)?, holder(cluster, "goes", two, 1)?);
    let lease = stays.lease()?.id;
    let names = || anyhow::Ok(sorted(cluster.published(two)?.iter().map(|entry| &entry["name"])));
    let before = names()?;
    let old_slices = cluster.slices(two)?;
    two.kill("kubelet")?;
    goes.force_delete()?;
    two.start_kubelet(cluster.gates)?;
    checks.check("the slices that kubelet deletes at its start are published again", || {
        until(|| {
            let is_old = |slice: &Value| {
                old_slices.iter().any(|old| old["metadata"]["uid"] == slice["metadata"]["uid"])
            };
            same("kubelet has yet to delete them", cluster.slices(two)?.iter().any(is_old), false)?;
            same("devices", &names()?, &before)
        })
    });
    checks.check("a GPU whose pod went meanwhile goes to the next pod", || {
        Pod::from_template(cluster, "comes", "goes")?.holds().map(drop)
    });
    checks.check("a running pod keeps its GPU and its lease", || {
        stays.holds()?;
        same("lease", stays.lease()?.id, lease)
    });
    Ok(())
}

pub fn api_server(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let one = cluster.one();
    let pod = holder(cluster, "stays", one, 0)?;
    let (lease, gpu) = (pod.lease()?.id, one.gpu(1)?);
    let id = gpu.id.to_string();
    let local_job = || one.hostler(&["run", "--gpus", "1", "--", "true"]).map(drop);
    one.signal(API_SERVER, "STOP")?;
    checks.check("while the server hangs on a write, a local user's job runs", || {
        one.hostler(&["drain", &id])?;
        local_job()
    });
    one.kill(API_SERVER)?;
    checks.check("while it refuses connections, a local job runs, and status says so", || {
        local_job()?;
        until(|| {
            let status = one.hostler(&["status"])?;
            ensure!(status.contains("API server"), "status says: {status}");
            Ok(())
        })
    });
    cluster.start_api_server()?;
    checks.check("once it is back, it learns of the GPU that was drained meanwhile", || {
        cluster.until_taint(one, &gpu, Some("hostler/drained"))
    });
    one.hostler(&["undrain", &id])?;
    checks.check("the pod has kept its lease, and a new pod starts", || {
        same("lease", pod.lease()?.id, lease)?;
        Pod::claiming(cluster, "comes", exactly(&gpu))?.holds().map(drop)
    });
    Ok(())
}

pub fn reboot(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let whole = holder(cluster, "whole", cluster.two()?, 0)?.container()?;
    holder(cluster, "goes", cluster.two()?, 1)?;
    let part = Pod::claiming(cluster, "part", profile("2g.20gb"))?;
    part.until_running()?;
    let part = part.container()?;

    let disk = cluster.cut_power_of_second_node()?;
    Pod::named(cluster, "goes").force_delete()?;
    cluster.boot_second_node(Some(disk))?;
    checks.check("a pod starts again with its GPU and a lease", || {
        let pod = Pod::named(cluster, "whole");
        until_restarted(&pod, &whole)?;
        pod.holds().map(drop)
    });
    checks.check("a partition that the reboot destroyed is made again for its pod", || {
        let pod = Pod::named(cluster, "part");
        until_restarted(&pod, &part)?;
        instance(&pod, "2g.20gb").map(drop)
    });
    checks.check("a GPU whose pod went while the node was off goes to the next pod", || {
        Pod::from_template(cluster, "comes", "goes")?.holds()?;
        same("leases", cluster.two()?.leases()?.len(), 3)
    });
    Ok(())
}
