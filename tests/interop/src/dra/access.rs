//! What the chart's role and admission policy let a daemon do.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::cluster::{Cluster, H100, MIXED, RESOURCES};
use super::until;
use crate::checks::{Checks, same};

fn refused(answer: Result<String>, reason: &str) -> Result<()> {
    let Err(error) = answer else { bail!("the request was allowed") };
    ensure!(error.to_string().contains(reason), "it failed for another reason: {error}");
    Ok(())
}

pub fn access(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    const POLICY: &str = "hostler-own-slices";
    let pod = cluster.daemon_pod(cluster.one())?;
    let pod = pod["metadata"]["name"].as_str().context("the pod has no name")?;
    let bound = ["--namespace=kube-system", "--bound-object-kind=Pod", "--bound-object-name", pod];
    let token = cluster.kubectl(&[&["create", "token", "hostler"], &bound[..]].concat())?;
    let slices = format!("{RESOURCES}/resourceslices");
    let create = |driver: &str, node: &str| {
        let pool = json!({"name": "trial", "generation": 1, "resourceSliceCount": 1});
        let spec = json!({"driver": driver, "nodeName": node, "pool": pool});
        let slice = json!({"metadata": {"name": "trial"}, "spec": spec}).to_string();
        cluster.request_as(&token, "POST", &format!("{slices}?dryRun=All"), &slice)
    };

    checks.check("the daemons have had no request refused", || {
        let mut requests = cluster.audit()?;
        ensure!(!requests.is_empty(), "the API server has recorded nothing");
        requests.retain(|it| matches!(it["responseStatus"]["code"].as_u64(), Some(403 | 422)));
        let reasons = requests.iter().map(|it| it["responseStatus"]["message"].to_string());
        same("refusals", BTreeSet::from_iter(reasons), BTreeSet::new())
    });
    checks.check("a daemon's token creates slices for its own node and driver alone", || {
        create("hostler", MIXED.name)?;
        until(|| refused(create("hostler", H100.name), POLICY))?;
        refused(create("other.example.com", MIXED.name), POLICY)
    });
    checks.check("it neither changes nor deletes another node's slice", || {
        let slice = cluster.slices(cluster.two()?)?.pop().context("the node has no slice")?;
        let name = slice["metadata"]["name"].as_str().context("the slice has no name")?;
        let path = format!("{slices}/{name}?dryRun=All");
        refused(cluster.request_as(&token, "PUT", &path, &slice.to_string()), POLICY)?;
        refused(cluster.request_as(&token, "DELETE", &path, ""), POLICY)
    });
    checks.check("it lists no pods, secrets or claims", || {
        let paths = ["/api/v1/pods", "/api/v1/secrets", &format!("{RESOURCES}/resourceclaims")];
        let list = |path| cluster.request_as(&token, "GET", path, "");
        paths.into_iter().try_for_each(|path| refused(list(path), "cannot list"))
    });
    Ok(())
}
