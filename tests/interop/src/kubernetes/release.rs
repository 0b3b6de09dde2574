//! The image and the chart that ship, as both suites install them.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use hostler_test_support::helm;
use hostler_test_support::programs::{output, sibling};
use tempfile::TempDir;

use super::programs::BASE;
use crate::checks::eventually;
use crate::guest::Guest;
use crate::image::Image;

pub const NEEDS: &[(&str, &str)] = &[("/usr/bin/umoci", "umoci"), ("/usr/bin/strip", "binutils")];
const CHART: &str = "/var/lib/chart";
/// Each suite has this file in its `setup/`.
const VALUES: &str = "--values=/var/lib/cluster/values.yaml";

pub struct Build {
    pub hostler: PathBuf,
    /// Holds the image's archive alone.
    folder: TempDir,
}

impl Build {
    pub fn of(hostler: PathBuf) -> Result<Self> {
        // A debug build's symbols would take most of the time to compress.
        let stripped = tempfile::NamedTempFile::new()?;
        output(Command::new("strip").arg(&hostler).arg("-o").arg(stripped.path()))?;
        let folder = tempfile::tempdir()?;
        let mut xtask = Command::new(sibling("xtask")?);
        output(
            xtask
                .args(["image", "--binary"])
                .arg(stripped.path())
                .arg("--output")
                .arg(folder.path()),
        )?;
        Ok(Self { hostler, folder })
    }

    /// Gives containerd the daemon's image and the pods'. Returns the archive of the pods' image.
    pub fn load_images(&self, guest: &Guest) -> Result<String> {
        let base = Image::busybox()?;
        base.add_libraries(&self.hostler)?;
        let archive = base.save(guest, BASE)?;
        // containerd may still be starting.
        eventually(|| guest.sh(&format!("ctr -n k8s.io images import {archive}")))?;
        guest.copy_folder(self.folder.path(), "/tmp/image")?;
        guest.sh("ctr -n k8s.io images import /tmp/image/*.tar && rm -r /tmp/image")?;
        Ok(archive)
    }
}

/// The release `hostler` in the namespace `kube-system`.
pub struct Release<'a> {
    pub guest: &'a Guest,
    pub kubeconfig: String,
}

impl Release<'_> {
    pub fn install_helm(guest: &Guest) -> Result<()> {
        guest.install(&helm::program()?, "helm")?;
        guest.copy_folder(&helm::chart(), CHART)
    }

    /// Installs or upgrades it, with the suite's values and these, as `--set` takes them.
    pub fn apply(&self, values: &[&str]) -> Result<String> {
        let values = values.iter().flat_map(|value| ["--set", value]);
        let upgrade = ["upgrade", "--install", "hostler", CHART, VALUES];
        self.helm(&Vec::from_iter(upgrade.into_iter().chain(values)))
    }

    pub fn roll_back(&self) -> Result<()> {
        self.helm(&["rollback", "hostler"]).map(drop)
    }

    pub fn uninstall(&self) -> Result<()> {
        self.helm(&["uninstall", "hostler"]).map(drop)
    }

    fn helm(&self, arguments: &[&str]) -> Result<String> {
        let kubeconfig = format!("--kubeconfig={}", self.kubeconfig);
        let helm = ["env", "HOME=/tmp/helm", "helm", &kubeconfig, "--namespace=kube-system"];
        self.guest.run(&[&helm, arguments].concat())
    }
}
