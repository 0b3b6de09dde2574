//! A Slurm cluster of one node with eight GPUs, in private namespaces.

use std::path::Path;

use anyhow::{Context, Result};
use hostler_interop::cgroup_v1::Cgroup;
use hostler_interop::checks::{eventually, same};
use hostler_interop::guest::Guest;
use hostler_interop::{debian, require};

pub struct Slurm {
    guest: Guest,
    /// The cgroups can be removed only after the guest's processes have ended.
    _cgroups: [Cgroup; 2],
}

impl Slurm {
    /// Debian's packages are unpacked in `folder`.
    pub fn start(folder: &Path) -> Result<Self> {
        require(&[("/usr/sbin/ip", "iproute2")])?;
        let name = format!("bench-{}", std::process::id());
        let cgroups = [Cgroup::create("devices", &name)?, Cgroup::create("freezer", &name)?];
        let slurm = Self { guest: Guest::empty()?, _cgroups: cgroups };
        debian::show(&slurm.guest, &[folder.into()])?;
        slurm.guest.boot_idle()?;
        slurm.run(&["sh", "-c", include_str!("slurm.sh"), &name])?;
        let state = || slurm.run(&["sinfo", "--noheader", "--format=%T"]);
        eventually(|| same("the state of Slurm's node", state()?, "idle"))
            .with_context(|| slurm.guest.sh("tail /var/log/slurm*").unwrap_or_default())?;
        Ok(slurm)
    }

    pub fn nodes() -> Vec<String> {
        (0..8).map(|minor| format!("/dev/nvidia{minor}")).collect()
    }

    pub fn run(&self, command: &[&str]) -> Result<String> {
        self.guest.run(command)
    }
}
