//! Upgrading and uninstalling the chart.

use anyhow::{Result, ensure};

use super::cluster::{Cluster, RESOURCES};
use super::node::FOLDER;
use super::pod::Pod;
use super::until;
use crate::checks::{Checks, same};

pub fn chart(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let node = cluster.one();
    let pod = Pod::example(cluster, "one-gpu")?;
    pod.holds()?;
    let lease = pod.lease()?.id;
    cluster.upgrade(&["config.health.interval=4s", "dra.classes.large.resource=nvidia.com/gpu"])?;
    checks.check("an upgrade replaces the daemon, and the pod keeps its GPU and its lease", || {
        pod.holds().and(same("lease", pod.lease()?.id, lease))
    });
    checks.check("a pod gets a GPU from a class that the upgrade has added", || {
        let request = serde_json::json!({"deviceClassName": "large"});
        Pod::claiming(cluster, "large", request)?.holds().map(drop)
    });

    cluster.clear()?;
    cluster.release().uninstall()?;
    checks.check("helm uninstall leaves no class, role or policy, and the slices go", || {
        let kinds = "deviceclasses,clusterroles,clusterrolebindings,validatingadmissionpolicies,\
                     validatingadmissionpolicybindings,serviceaccounts,daemonsets,configmaps";
        let left = cluster.kubectl(&["get", "--all-namespaces", kinds, "--output=name"])?;
        ensure!(!left.contains("hostler"), "these are left: {left}");
        same("classes", cluster.list(&format!("{RESOURCES}/deviceclasses"))?.len(), 0)?;
        until(|| same("slices", cluster.slices(node)?.len(), 0))
    });
    checks.check("the API server accepts the plain manifests", || {
        let files = ["hostler", "classes"].map(|name| format!("--filename={FOLDER}/{name}.yaml"));
        let apply = ["apply", "--dry-run=server", "--validate=strict", &files[0], &files[1]];
        cluster.kubectl(&apply).map(drop)
    });
    cluster.deploy()
}
