//! A cluster of one node, as its administrator sees it.

use anyhow::{Context, Result, ensure};
use hostler_test_support::workspace;
use serde_json::Value;

use super::programs;
use super::release::{Build, Release};
use crate::checks::{eventually, same};
use crate::guest::Guest;

/// Holds the files of `setup/`, the fake NVML and the example.
pub const FOLDER: &str = "/var/lib/cluster";
const KUBECONFIG: &str = "--kubeconfig=/var/lib/cluster/kubeconfig.yaml";
const PLUGIN_SOCKETS: &str = "/var/lib/kubelet/device-plugins";

pub struct Cluster {
    pub guest: Guest,
}

impl Cluster {
    pub fn start(build: &Build) -> Result<Self> {
        let guest = Guest::new(&build.hostler)?;
        guest.boot_idle()?;
        programs::install_control_plane(&guest)?;
        Release::install_helm(&guest)?;
        programs::install_node(&guest, &programs::BUILDAH)?;
        for files in
            ["tests/interop/src/kubernetes/setup", "tests/fake-nvml", "examples/kubernetes"]
        {
            guest.copy_folder(&workspace().join(files), FOLDER)?;
        }
        let cluster = Self { guest };
        cluster.sh(&format!("cd {FOLDER} && sh start.sh"))?;
        let base = build.load_images(&cluster.guest)?;
        programs::build_containerfile(&cluster.guest, &base, &format!("{FOLDER}/Containerfile"))?;
        eventually(|| cluster.fetch("/readyz"))?;
        let alone = format!("{KUBECONFIG} --leader-elect=false --secure-port=0");
        cluster.spawn("kube-scheduler", &alone)?;
        cluster.spawn("kube-controller-manager", &format!("{alone} --controllers=daemonset"))?;
        cluster.start_kubelet()?;
        eventually(|| cluster.get("nodes/node"))?;
        Ok(cluster)
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        self.guest.sh(script)
    }

    fn spawn(&self, program: &str, flags: &str) -> Result<()> {
        let line =
            format!("{program} {flags} >/var/log/{program} 2>&1 & echo $! >/run/{program}.pid");
        self.sh(&line).map(drop)
    }

    pub fn start_kubelet(&self) -> Result<()> {
        let node = "--hostname-override=node --node-ip=10.99.0.1";
        self.spawn("kubelet", &format!("{KUBECONFIG} --config={FOLDER}/kubelet.yaml {node}"))
    }

    pub fn stop_kubelet(&self) -> Result<()> {
        let pid = self.sh("cat /run/kubelet.pid")?;
        self.sh(&format!("kill {pid}"))?;
        eventually(|| self.sh(&format!("[ ! -e /proc/{pid} ]")).map(drop))
    }

    /// Fails unless the running kubelet has logged these words.
    pub fn kubelet_logged(&self, words: &str) -> Result<()> {
        self.guest.run(&["grep", "--quiet", words, "/var/log/kubelet"]).map(drop)
    }

    /// Stops the API server for the duration, so that kubelet hears of no pod.
    pub fn without_api_server<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let signal = |name| self.sh(&format!("kill -{name} $(cat /run/kube-apiserver.pid)"));
        signal("STOP")?;
        let done = work();
        signal("CONT").and(done)
    }

    /// kubelet's own record of what it gave a pod, from which it answers for pod resources.
    pub fn allocation(&self, uid: &str) -> Result<Value> {
        let text = self.sh(&format!("cat {PLUGIN_SOCKETS}/kubelet_internal_checkpoint"))?;
        let record: Value = serde_json::from_str(&text)?;
        let mut entries = record["Data"]["PodDeviceEntries"].as_array().into_iter().flatten();
        entries.find(|entry| entry["PodUID"] == uid).cloned().context("kubelet has no record")
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.guest.run(&[&["kubectl", KUBECONFIG, "--cache-dir=/tmp/kubectl"], arguments].concat())
    }

    pub fn release(&self) -> Release<'_> {
        Release { guest: &self.guest, kubeconfig: format!("{FOLDER}/kubeconfig.yaml") }
    }

    pub fn create(&self, object: &Value) -> Result<()> {
        self.guest.write("/tmp/object.json", &object.to_string())?;
        self.kubectl(&["create", "--validate=false", "--filename=/tmp/object.json"]).map(drop)
    }

    /// Reads an object such as `nodes/node` without kubectl, which is too slow for polling.
    pub fn get(&self, object: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.fetch(&format!("/api/v1/{object}"))?)?)
    }

    pub fn fetch(&self, path: &str) -> Result<String> {
        let url = format!("https://127.0.0.1:6443{path}");
        let header = "Authorization: Bearer interop";
        self.guest.run(&["curl", "--silent", "--show-error", "--fail", "-k", "-H", header, &url])
    }

    /// Waits until the node has this many, as `capacity` or as `allocatable`.
    pub fn until_node_has(&self, kind: &str, count: usize, resource: &str) -> Result<()> {
        eventually(|| {
            let node = self.get("nodes/node")?;
            let found = node["status"][kind][resource].as_str().unwrap_or("0");
            same(&format!("{kind} {resource}"), found, count.to_string())
        })
    }

    pub fn until_allocatable(&self, count: usize, resource: &str) -> Result<()> {
        self.until_node_has("allocatable", count, resource)
    }

    pub fn remove_pods(&self) -> Result<()> {
        self.kubectl(&["delete", "pods", "--all"])?;
        eventually(|| {
            let leases = self.guest.status()?.leases;
            ensure!(leases.is_empty(), "leases are left: {leases:?}");
            Ok(())
        })
    }

    /// Returns the latest log lines, to explain a failure.
    pub fn logs(&self) -> String {
        // kubelet keeps complaining that it cannot measure a tmpfs.
        let tails = "tail -n 30 /var/log/pods/*hostler*/*/*
                     grep '\"err\"' /var/log/kubelet | grep -v 'filesystem info' | tail -n 8";
        let events = self.kubectl(&["get", "events", "-A", "--field-selector=type=Warning"]);
        [self.sh(tails), events].map(|log| log.unwrap_or_else(|error| error.to_string())).join("\n")
    }
}
