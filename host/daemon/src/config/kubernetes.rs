//! The table `[kubernetes]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use hostler_core::WHOLE;
use serde::Deserialize;

use super::Mistake;
use super::tables::{names, some_names};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Kubernetes {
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

impl Default for Kubernetes {
    fn default() -> Self {
        Self {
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

/// How devices get into a pod's container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Pass {
    /// kubelet is told each node and mount.
    DeviceSpecs,
    Cdi,
    /// A vendor's own container runtime acts on the vendor's variables.
    Variables,
}

/// The resource under which a partition is offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Partitions {
    /// Its own.
    Mixed,
    /// Its card's.
    Single,
}

impl Kubernetes {
    pub(super) fn check(&self) -> Result<(), Mistake> {
        match self.replicas.iter().find(|(_, count)| !(1..=WHOLE).contains(count)) {
            Some((name, _)) => Err(Mistake::at(
                &["kubernetes", "replicas", name],
                format!("it must be between 1 and {WHOLE}"),
            )),
            None => Ok(()),
        }
    }
}
