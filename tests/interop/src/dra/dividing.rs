//! Shares, and partitions that are made on demand.

use anyhow::{Result, ensure};
use hostler_api::Device;
use serde_json::Value;

use super::cluster::{Cluster, SHARED_GPU, SPLIT_GPU};
use super::health::fail;
use super::pod::{Pod, exactly, matching};
use super::slices::attribute;
use super::until;
use crate::checks::{Checks, same};

pub fn shares(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let gpu = cluster.two()?.gpu(SHARED_GPU)?;
    let first = Pod::example(cluster, "share")?;
    let second = Pod::from_template(cluster, "second", "share")?;
    checks.check("two claims for 30 GiB get one card, and each has a lease of a share", || {
        for pod in [&first, &second] {
            same("GPU", &pod.holds()?[0].id, &gpu.id)?;
            let shares = pod.lease()?.shares;
            // An H100 has a little less than 80 GiB.
            let close = shares.get(&gpu.id).is_some_and(|it| (0.37..0.39).contains(&it.devices()));
            ensure!(close, "the lease has {shares:?}");
        }
        Ok(())
    });
    let third = Pod::from_template(cluster, "third", "share")?;
    checks.check("a third does not fit until the first has gone", || {
        third.until_unschedulable()?;
        first.delete()?;
        third.holds().map(drop)
    });
    checks.check("a claim that names no amount waits for the whole card", || {
        let whole = Pod::claiming(cluster, "whole", exactly(&gpu))?;
        second.delete()?;
        whole.until_unschedulable()?;
        third.delete()?;
        whole.holds().map(drop)
    });
    Ok(())
}

pub fn profile(name: &str) -> Value {
    matching(&format!("it.resource == 'nvidia.com/mig-{name}'"))
}

/// Returns the one MIG instance that the pod opens, which must have this profile.
pub fn instance(pod: &Pod, profile: &str) -> Result<Device> {
    let mut devices = pod.opens_its_lease()?;
    let resources = Vec::from_iter(devices.iter().map(|device| device.resource.to_string()));
    same("resources", resources, [format!("nvidia.com/mig-{profile}")])?;
    Ok(devices.remove(0))
}

pub fn partitions(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let two = cluster.two()?;
    let card = two.gpu(SPLIT_GPU)?;
    let large = Pod::example(cluster, "partition")?;
    checks.check("a claim for a profile has the card split, and opens its instance", || {
        instance(&large, "3g.40gb").map(drop)
    });
    let small = Pod::claiming(cluster, "small", profile("1g.10gb"))?;
    checks.check("a second profile is made beside it, and neither pod opens the other's", || {
        instance(&small, "1g.10gb")?;
        instance(&large, "3g.40gb").map(drop)
    });
    let whole = Pod::claiming(cluster, "whole", exactly(&card))?;
    checks.check("a claim for the whole card waits for both, and has the card joined", || {
        whole.until_unschedulable()?;
        large.delete()?;
        small.delete()?;
        whole.holds().map(drop)
    });
    whole.delete()?;

    let witness = Pod::witness(cluster, "witness", profile("2g.20gb"))?;
    instance(&witness, "2g.20gb")?;
    fail(two, &card)?;
    checks.check("a fault of the card taints every partition that it could have", || {
        until(|| {
            let mut entries = cluster.published(two)?;
            entries.retain(|entry| attribute(entry, "parent") == Some(&card.id.to_string()));
            ensure!(!entries.is_empty(), "no partition is published");
            same("untainted", entries.iter().filter(|it| it["taints"].is_null()).count(), 0)
        })
    });
    checks.check("the status of a pod on a partition shows the fault", || {
        witness.until_health("Unhealthy")
    });
    checks.check("a claim for a partition waits until the card has been reset", || {
        let waiter = Pod::claiming(cluster, "waiter", profile("1g.10gb"))?;
        waiter.until_unschedulable()?;
        witness.delete()?;
        two.hostler(&["reset", &card.id.to_string()])?;
        instance(&waiter, "1g.10gb").map(drop)
    });
    Ok(())
}
