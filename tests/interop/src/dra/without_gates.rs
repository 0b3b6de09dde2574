//! A cluster with Kubernetes 1.34's default feature gates, and one node.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::cluster::{Cluster, SHARED_GPU, SPLIT_GPU};
use super::dividing::{instance, profile};
use super::figures::idle;
use super::health::fail;
use super::pod::{Pod, exactly};
use super::slices::attribute;
use super::until;
use crate::checks::{Checks, same};
use crate::kubernetes::pod::{GPU, sorted};

/// Waits until the node's slices have these GPUs, by index, and nothing else.
fn until_published(cluster: &Cluster, indexes: impl IntoIterator<Item = usize>) -> Result<()> {
    let gpus = indexes.into_iter().map(|index| Ok(cluster.one().gpu(index)?.id));
    let wanted = sorted(gpus.collect::<Result<Vec<_>>>()?);
    until(|| {
        let published = cluster.published(cluster.one())?;
        let ids = published.iter().map(|entry| attribute(entry, "id").unwrap_or("a partition"));
        same("published", &sorted(ids), &wanted)
    })
}

fn until_allocatable(cluster: &Cluster, count: usize) -> Result<()> {
    until(|| {
        let node = cluster.get(&format!("/api/v1/nodes/{}", cluster.one().spec.name))?;
        let found = node["status"]["allocatable"][GPU].as_str().unwrap_or("0");
        same("allocatable", found, count.to_string())
    })
}

pub fn fallbacks(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let node = cluster.one();
    checks.check("the eight cards are published whole", || until_published(cluster, 0..8));
    checks.check("fields that the server drops cause no repeated writes", || idle(cluster));
    checks.check("a card that could be shared goes to one claim at a time", || {
        Pod::claiming(cluster, "first", exactly(&node.gpu(SHARED_GPU)?))?.holds()?;
        Pod::from_template(cluster, "second", "first")?.until_unschedulable()
    });
    checks.check("a pod that asks in its limits waits", || {
        Pod::limited(cluster, "limits", 1, GPU)?.until_unschedulable()
    });
    let gpu = node.gpu(0)?;
    fail(node, &gpu)?;
    checks.check("a failed GPU leaves its slice, and returns after a reset", || {
        until_published(cluster, 1..8)?;
        let waiter = Pod::claiming(cluster, "waiter", exactly(&gpu))?;
        waiter.until_unschedulable()?;
        node.hostler(&["reset", &gpu.id.to_string()])?;
        waiter.holds().map(drop)
    });
    let card = SPLIT_GPU.to_string();
    checks.check("a partition that the operator has made can be claimed", || {
        node.hostler(&["partition", &card, "3g.40gb"])?;
        instance(&Pod::claiming(cluster, "part", profile("3g.40gb"))?, "3g.40gb").map(drop)
    });
    cluster.clear()?;
    node.hostler(&["partition", &card, "whole"]).map(drop)
}

pub fn switching(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    const DEVICE_PLUGIN: &str = "api=device-plugin";
    let node = cluster.one();
    let gpu = node.gpu(0)?;
    let claimant = Pod::claiming(cluster, "claimant", exactly(&gpu))?;
    claimant.until_running()?;

    checks.check("helm refuses to take away the access that withdrawing the slices needs", || {
        let error = cluster.release().apply(&[DEVICE_PLUGIN]).err().context("it passes")?;
        ensure!(error.to_string().contains("dra.leaving=true"), "it says {error}");
        Ok(())
    });
    cluster.upgrade(&[DEVICE_PLUGIN, "dra.leaving=true"])?;
    checks.check("the device plugin offers the GPUs that no claim has, and the slices go", || {
        until_allocatable(cluster, 7)?;
        same("slices", cluster.slices(node)?, Vec::<Value>::new())
    });
    let limited = Pod::limited(cluster, "limits", 7, GPU)?;
    checks.check("a pod gets those seven, and the claim's pod keeps its own", || {
        let devices = limited.opens_its_lease()?;
        ensure!(devices.iter().all(|device| device.id != gpu.id), "both pods have {}", gpu.id);
        claimant.opens_its_lease().map(drop)
    });
    checks.check("the claim's pod can still be deleted, which frees its GPU", || {
        claimant.delete()?;
        until_allocatable(cluster, 8)
    });

    checks.check("the device plugin then needs no service account", || {
        cluster.upgrade(&[DEVICE_PLUGIN])?;
        same("its account", &cluster.daemon_pod(node)?["spec"]["serviceAccountName"], "default")?;
        until_allocatable(cluster, 8)
    });

    cluster.upgrade(&[])?;
    checks.check("back on DRA, only the GPU that no pod has is published", || {
        until_allocatable(cluster, 0)?;
        until_published(cluster, [0])?;
        limited.opens_its_lease().map(drop)
    });
    checks.check("the other seven are published when their pod has gone", || {
        limited.delete()?;
        until_published(cluster, 0..8)?;
        Pod::claiming(cluster, "last", exactly(&node.gpu(1)?))?.holds().map(drop)
    });
    Ok(())
}
