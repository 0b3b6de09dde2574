//! The DaemonSet's one pod, and the daemon in it as the node's operator sees it.

use anyhow::{Context, Result, bail, ensure};
use hostler_api::Device;
use hostler_core::Scope;
use serde_json::{Value, json};

use super::cluster::Cluster;
use crate::checks::{eventually, same};

const SYSTEM: &str = "--namespace=kube-system";

impl Cluster {
    pub fn deploy(&self) -> Result<()> {
        self.deploy_with(&[])
    }

    /// The daemon reloads its ConfigMap, so that checks can edit that without waiting for a pod.
    pub fn deploy_with(&self, values: &[&str]) -> Result<()> {
        self.release().apply(&[&["restartOnChange=false"], values].concat())?;
        self.until_daemon_is_ready()
    }

    /// Upgrades the release to these values, and waits for the pod that they call for.
    pub fn upgrade(&self, values: &[&str]) -> Result<()> {
        self.until_replaced_by(|| self.release().apply(values))
    }

    pub fn undeploy(&self) -> Result<()> {
        self.release().uninstall()?;
        self.remove_daemon_pod()
    }

    /// No garbage collector runs here, so the pod outlasts its DaemonSet.
    pub fn remove_daemon_pod(&self) -> Result<()> {
        self.kubectl(&["delete", SYSTEM, "pods", "--all"]).map(drop)
    }

    /// The simulated hardware and the compiled plugins are kept.
    pub fn remove_store(&self) -> Result<()> {
        self.sh("cd /var/lib/hostler && ls | grep -vx -e sim -e cache | xargs rm -r").map(drop)
    }

    /// Has the DaemonSet replace its pod, as for an upgrade.
    pub fn roll_daemon(&self) -> Result<()> {
        self.until_replaced_by(|| {
            self.kubectl(&["rollout", "restart", SYSTEM, "daemonset/hostler"])
        })
    }

    fn until_replaced_by(&self, change: impl FnOnce() -> Result<String>) -> Result<()> {
        let uid = || Ok(self.daemon_pod()?["metadata"]["uid"].clone());
        let before: Value = eventually(uid)?;
        change()?;
        eventually(|| same("replaced", uid()? != before, true))?;
        self.until_daemon_is_ready()
    }

    pub fn daemon_pod(&self) -> Result<Value> {
        match self.get("namespaces/kube-system/pods")?["items"].as_array().map(Vec::as_slice) {
            Some([pod]) => Ok(pod.clone()),
            pods => bail!("the DaemonSet has {} pods", pods.unwrap_or_default().len()),
        }
    }

    pub fn until_daemon_is_ready(&self) -> Result<()> {
        eventually(|| {
            let container = self.daemon_pod()?["status"]["containerStatuses"][0].clone();
            ensure!(container["ready"] == true, "its container is {}", container["state"]);
            Ok(())
        })?;
        eventually(|| {
            self.guest.status().and_then(|it| same("devices", it.devices.is_empty(), false))
        })
    }

    pub fn edit_config_map(&self, edit: impl FnOnce(&str) -> String) -> Result<()> {
        let map = self.get("namespaces/kube-system/configmaps/hostler")?;
        let text = edit(map["data"]["hostler.toml"].as_str().context("no hostler.toml")?);
        let patch = json!({"data": {"hostler.toml": text}}).to_string();
        self.kubectl(&["patch", SYSTEM, "configmap", "hostler", "--patch", &patch]).map(drop)
    }

    /// Changes the ConfigMap's text, and waits until the running daemon has read it.
    pub fn edit_config(&self, edit: impl FnOnce(&str) -> String) -> Result<()> {
        let before = self.guest.status()?.configuration.loaded;
        self.edit_config_map(edit)?;
        eventually(|| {
            let now = self.guest.status()?.configuration;
            ensure!(now.loaded != before, "it is not reloaded; its error is {:?}", now.error);
            Ok(())
        })
    }

    /// Makes these lines all that follows `[kubernetes]`, which is the last table.
    pub fn configure(&self, lines: &str) -> Result<()> {
        const TABLE: &str = "[kubernetes]\n";
        self.edit_config(|text| [text.split(TABLE).next().unwrap_or(text), TABLE, lines].concat())
    }

    pub fn hostler(&self, arguments: &[&str]) -> Result<String> {
        self.guest.run(&[&["hostler"], arguments].concat())
    }

    pub fn hostler_in_pod(&self, arguments: &[&str]) -> Result<String> {
        self.kubectl(&[&["exec", SYSTEM, "daemonset/hostler", "--", "hostler"], arguments].concat())
    }

    /// Returns the GPUs in the order of their indexes.
    pub fn gpus(&self) -> Result<Vec<Gpu>> {
        let devices = self.guest.status()?.devices;
        devices.iter().filter(|device| device.class == "gpu").map(Gpu::of).collect()
    }
}

pub struct Gpu {
    pub id: String,
    pub pci: String,
    pub numa_node: u32,
    /// The path of the GPU's own device node, outside containers.
    pub node: String,
}

impl Gpu {
    fn of(device: &Device) -> Result<Self> {
        let node = device.nodes.iter().find(|node| node.scope == Scope::Exclusive);
        Ok(Self {
            id: device.id.to_string(),
            pci: device.pci.clone().context("no PCI address")?,
            numa_node: device.numa_node.context("no NUMA node")?,
            node: node.context("no node")?.path.display().to_string(),
        })
    }
}
