//! The table `[slurm]`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use hostler_core::Manager;
use hostler_engine::InvalidSetting;
use hostler_engine::settings::{DeviceName, Selection, names, some_names, within};
use hostler_linux::Fence;
use serde::Deserialize;

use crate::commands::Commands;

pub const MANAGER: Manager = Manager { name: "slurm", title: "Slurm" };

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    #[serde(deserialize_with = "some_names")]
    pub devices: Option<Vec<String>>,
    #[serde(deserialize_with = "names")]
    pub exclude: Vec<String>,
    pub node: Option<String>,
    /// Slurm's type for the devices that each key names.
    pub types: BTreeMap<String, String>,
    pub conf_dir: PathBuf,
    pub bin_dir: PathBuf,
    /// The cgroups below which Slurm runs its jobs.
    pub cgroups: Vec<String>,
    #[serde(with = "hostler_core::duration")]
    pub interval: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: None,
            exclude: Vec::new(),
            node: None,
            types: BTreeMap::new(),
            conf_dir: "/etc/slurm".into(),
            bin_dir: "/usr/bin".into(),
            // Jobs are in the scope under Slurm's cgroup/v2, and stay in the service under v1.
            cgroups: vec![
                "system.slice/slurmstepd.scope".into(),
                "system.slice/slurmd.service".into(),
            ],
            interval: Duration::from_secs(60),
        }
    }
}

impl Config {
    pub fn selection(&self) -> Selection {
        Selection { devices: self.devices.clone(), exclude: self.exclude.clone() }
    }

    pub fn device_names(&self) -> impl Iterator<Item = DeviceName> {
        let typed = self.types.keys().map(|name| (vec![MANAGER.name, "types"], name.clone()));
        self.selection().names(MANAGER.name).chain(typed)
    }

    pub fn check(&self) -> Result<(), InvalidSetting> {
        let (least, most) = (Duration::from_millis(100), Duration::from_secs(60 * 60));
        within(&["slurm", "interval"], self.interval, least, most)?;
        if self.node.as_deref().is_some_and(|node| !is_word(node)) {
            let problem = "it must be the name of one node, in letters, digits and -_.";
            return Err(InvalidSetting::at(&["slurm", "node"], problem));
        }
        if let Some((name, _)) = self.types.iter().find(|(_, kind)| !is_type(kind)) {
            let problem = "a type has a letter, and otherwise only digits and -_.";
            return Err(InvalidSetting::at(&["slurm", "types", name], problem));
        }
        if let Some(name) = self.cgroups.iter().find(|name| !Fence::is_valid_name(name)) {
            let problem = format!("{name:?} is not a path below the root of cgroup v2");
            return Err(InvalidSetting::at(&["slurm", "cgroups"], problem).item(name));
        }
        Ok(())
    }

    /// Like slurmd, it falls back on the short host name.
    pub fn node_name(&self) -> String {
        self.node.clone().unwrap_or_else(|| {
            let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
            host.trim().split('.').next().unwrap_or_default().into()
        })
    }

    /// Debian and others build Slurm with `--enable-multiple-slurmd`, which puts the node's name in
    /// that of the scope.
    pub(crate) fn all_cgroups(&self) -> Vec<String> {
        let slices = self.cgroups.iter().filter_map(|it| it.strip_suffix("/slurmstepd.scope"));
        let named = slices.map(|slice| format!("{slice}/{}_slurmstepd.scope", self.node_name()));
        self.cgroups.iter().cloned().chain(named).collect()
    }

    pub fn commands(&self) -> Commands {
        Commands {
            node: self.node_name(),
            bin_dir: self.bin_dir.clone(),
            conf_dir: self.conf_dir.clone(),
        }
    }
}

pub fn is_word_char(it: char) -> bool {
    it.is_ascii_alphanumeric() || "-_.".contains(it)
}

fn is_word(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.chars().all(is_word_char)
}

/// Slurm would read a type without a letter as a count.
pub fn is_type(text: &str) -> bool {
    is_word(text) && text.contains(|it: char| it.is_ascii_alphabetic())
}
