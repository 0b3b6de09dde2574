//! The table `[kubernetes]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use hostler_core::{Manager, WHOLE};
use hostler_engine::InvalidSetting;
use hostler_engine::settings::{DeviceName, Selection, names, some_names};
use serde::Deserialize;

pub const MANAGER: Manager = Manager { name: "kubernetes", title: "Kubernetes" };

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    pub api: Api,
    /// Without one, the daemon must run in a pod, and uses its service account.
    pub kubeconfig: Option<PathBuf>,
    pub node_name: Option<String>,
    #[serde(deserialize_with = "some_names")]
    pub devices: Option<Vec<String>>,
    #[serde(deserialize_with = "names")]
    pub exclude: Vec<String>,
    pub kubelet_dir: PathBuf,
    pub pass: Pass,
    pub spec_dir: PathBuf,
    pub partitions: Partitions,
    pub replicas: BTreeMap<String, u32>,
    pub rename_shared: bool,
    pub labels_file: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            api: Api::DevicePlugin,
            kubeconfig: None,
            node_name: None,
            devices: None,
            exclude: Vec::new(),
            kubelet_dir: "/var/lib/kubelet".into(),
            pass: Pass::DeviceSpecs,
            spec_dir: "/var/run/cdi".into(),
            partitions: Partitions::Mixed,
            replicas: BTreeMap::new(),
            rename_shared: false,
            labels_file: "/etc/kubernetes/node-feature-discovery/features.d/hostler".into(),
        }
    }
}

/// How Kubernetes is offered its devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    DevicePlugin,
    /// Dynamic Resource Allocation.
    Dra,
}

/// How devices get into a pod's container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pass {
    /// kubelet is told each node and mount.
    DeviceSpecs,
    Cdi,
    /// A vendor's own container runtime acts on the vendor's variables.
    Variables,
}

/// The resource under which a partition is offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Partitions {
    /// The partition's own resource.
    Mixed,
    /// The resource of the partition's card.
    Single,
}

impl Config {
    pub fn selection(&self) -> Selection {
        Selection { devices: self.devices.clone(), exclude: self.exclude.clone() }
    }

    pub fn device_names(&self) -> impl Iterator<Item = DeviceName> {
        let replicated =
            self.replicas.keys().map(|it| (vec![MANAGER.name, "replicas"], it.clone()));
        self.selection().names(MANAGER.name).chain(replicated)
    }

    pub fn check(&self) -> Result<(), InvalidSetting> {
        if let Some((name, _)) = self.replicas.iter().find(|(_, n)| !(1..=WHOLE).contains(n)) {
            let problem = format!("it must be between 1 and {WHOLE}");
            return Err(InvalidSetting::at(&["kubernetes", "replicas", name], problem));
        }
        if self.api == Api::Dra && !self.replicas.is_empty() {
            let problem = "only the device plugin has replicas; with DRA, use [sharing]";
            return Err(InvalidSetting::at(&["kubernetes", "replicas"], problem));
        }
        if self.node_name.as_deref().is_some_and(|name| !is_node_name(name)) {
            let problem = "it must be the name that `kubectl get nodes` shows: at most 253 small \
                           letters, digits, dashes and dots";
            return Err(InvalidSetting::at(&["kubernetes", "node-name"], problem));
        }
        Ok(())
    }
}

/// Whether a name is a DNS subdomain, as a node's must be.
pub fn is_node_name(name: &str) -> bool {
    let is_label = |label: &str| {
        label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
            && !label.is_empty()
            && label.trim_matches('-') == label
    };
    name.len() <= 253 && name.split('.').all(is_label)
}
