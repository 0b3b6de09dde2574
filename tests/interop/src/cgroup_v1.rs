//! Cgroups in the v1 hierarchies, which Slurm needs on a machine that has both versions.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use procfs::process::Process;

use super::namespaces;

/// A cgroup in a v1 hierarchy, below this program's own.
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn create(controller: &str, name: &str) -> Result<Self> {
        let mut own = Process::myself()?.cgroups()?.into_iter();
        let own = own.find(|cgroup| cgroup.controllers == [controller]);
        let own = own.with_context(|| format!("Slurm needs {controller} in cgroup v1"))?.pathname;
        let path = format!("/sys/fs/cgroup/{controller}{own}/{name}");
        fs::create_dir(&path).with_context(|| format!("cannot create {path}"))?;
        Ok(Self(path.into()))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Err(error) = namespaces::remove(&self.0) {
            eprintln!("cannot remove {}: {error}", self.0.display());
        }
    }
}
