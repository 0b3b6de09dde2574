//! From the plain manifest to the chart, through its upgrades, and back to an empty cluster.

use anyhow::{Context, Result, ensure};
use hostler_test_support::workspace;
use serde_json::Value;

use super::cluster::{Cluster, FOLDER};
use super::pod::{GPU, Pod};
use crate::checks::{Checks, eventually, same};

const ACME: &str = "example.com/acme";
const SYSTEM: &str = "--namespace=kube-system";

pub fn installing(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    cluster.kubectl(&["apply", "--validate=strict", "--kustomize", FOLDER])?;
    cluster.until_daemon_is_ready()?;
    let pod = Pod::start(cluster, "lasting", 2, GPU)?;
    checks
        .check("the plain manifest, with the Containerfile's image, gives a pod its GPUs", || {
            pod.holds(2).map(drop)
        });
    let lease = pod.lease("main")?.id;
    let is_undisturbed = || same("the first pod's lease", pod.holds(2)?.id, lease);
    cluster.kubectl(&["delete", "--kustomize", FOLDER])?;
    cluster.remove_daemon_pod()?;

    let release = cluster.release();
    let notes = release.apply(&[])?;
    cluster.until_daemon_is_ready()?;
    checks.check("helm install takes over, and a new pod gets a GPU", || {
        ensure!(notes.contains("daemonset/hostler -- hostler status"), "the notes are {notes}");
        cluster.until_allocatable(8, GPU)?;
        Pod::start(cluster, "installed", 1, GPU)?.holds(1).and(is_undisturbed())
    });
    checks.check("the image has curl, certificates, time zones and licences", || {
        let script = "curl --silent --fail http://127.0.0.1:9477/metrics | grep -c ^hostler_ >&2 && \
                      grep -q 'BEGIN CERTIFICATE' /etc/ssl/certs/ca-certificates.crt && \
                      ls /usr/share/doc/hostler/LICENSE /usr/share/doc/libc6/copyright >&2 && \
                      TZ=Asia/Tokyo date +%Z";
        let zone = cluster.kubectl(&["exec", SYSTEM, "daemonset/hostler", "--", "sh", "-c", script]);
        same("zone", zone?, "JST")
    });
    upgrades(cluster, checks)?;
    checks.check("no upgrade has disturbed the first pod", is_undisturbed);

    checks.check("an upgrade turns the fence off, as the notes advise", || {
        let mode = || -> Result<Value> {
            Ok(cluster.hostler(&["status", "--json"])?.parse::<Value>()?["fence"]["mode"].take())
        };
        same("the fence before", mode()?, "leased")?;
        cluster.upgrade(&["config.fence.mode=off"])?;
        same("the fence", mode()?, "off")
    });
    cluster.undeploy()?;
    checks.check("helm uninstall leaves no object, and the pod runs on", || {
        let kinds = "daemonsets,networkpolicies,configmaps,secrets";
        let left = cluster.kubectl(&["get", SYSTEM, kinds, "--output=name"])?;
        ensure!(!left.contains("hostler"), "these are left: {left}");
        cluster.until_allocatable(0, GPU).and(pod.sh("true").map(drop))
    });
    Ok(())
}

fn upgrades(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let release = cluster.release();
    let daemon = || anyhow::Ok(cluster.daemon_pod()?["metadata"]["uid"].take());
    checks.check("helm refuses a mistyped key, and changes nothing", || {
        let before = daemon()?;
        let error =
            release.apply(&["config.kubernetes.replica.gpu=2"]).err().context("it passes")?;
        ensure!(error.to_string().contains("not allowed"), "it says {error}");
        same("the daemon's pod", daemon()?, before)
    });
    checks.check("a changed configuration replaces the daemon's pod, and takes effect", || {
        cluster.upgrade(&["config.kubernetes.exclude={7}"])?;
        cluster.until_allocatable(7, GPU)
    });
    checks.check("a wrong value stops the new daemon with its reason, and rolls back", || {
        release.apply(&["config.kubernetes.pass=parcel"])?;
        eventually(|| {
            let status = cluster.daemon_pod()?["status"]["containerStatuses"].to_string();
            ensure!(status.contains("parcel"), "the pod's status is {status}");
            Ok(())
        })?;
        release.roll_back()?;
        cluster.until_daemon_is_ready()?;
        cluster.until_allocatable(7, GPU)
    });

    cluster.guest.copy_folder(&workspace().join("examples/plugins/dist"), "/tmp/dist")?;
    cluster.kubectl(&["create", SYSTEM, "configmap", "acme", "--from-file=/tmp/dist/acme.wasm"])?;
    let drop_in = "--from-literal=site.toml=kubernetes.exclude = [6, 7]";
    cluster.kubectl(&["create", SYSTEM, "secret", "generic", "site", drop_in])?;
    checks.check("a plugin comes from a ConfigMap, and a drop-in file from a Secret", || {
        let values = "plugins.configMaps={acme},dropIns.secrets={site}";
        cluster.upgrade(&[values, "config.discovery.interval=1s"])?;
        // Each start of the daemon makes the simulated hardware anew.
        cluster.sh("cd /var/lib/hostler/sim/sys && mkdir -p class/acme/acme0 class/acme/acme1")?;
        cluster.until_allocatable(2, ACME).and(cluster.until_allocatable(6, GPU))
    });
    Ok(())
}
