//! A guest that can run Slurm as a cluster of one node. The benchmarks use it too.

use std::path::PathBuf;

use anyhow::Result;

use crate::cgroup_v1::Cgroup;
use crate::debian;
use crate::guest::Guest;

/// What every `slurm.conf` here has. Jobs are confined by cgroups, and each takes one core.
pub const COMMON_CONF: &str = "\
SlurmUser=root
SlurmctldHost=node
StateSaveLocation=/var/lib/slurmctld
SlurmdSpoolDir=/var/lib/slurmd
SlurmctldLogFile=/var/log/slurmctld
SlurmdLogFile=/var/log/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
";

/// Slurm's cgroups on this machine. Drop it after the guest, whose processes are in them.
pub struct Node {
    name: String,
    _cgroups: [Cgroup; 2],
}

impl Node {
    pub fn new() -> Result<Self> {
        let name = format!("interop-slurm-{}", std::process::id());
        let cgroups = [Cgroup::create("devices", &name)?, Cgroup::create("freezer", &name)?];
        Ok(Self { name, _cgroups: cgroups })
    }

    /// Boots a guest with these unpacked packages. Only `slurm.conf` and `gres.conf` are then missing.
    pub fn boot(guest: &Guest, packages: &[PathBuf]) -> Result<()> {
        debian::show(guest, packages)?;
        guest.boot_idle()?;
        guest.hide(&["/etc/slurm", "/etc/munge"])?;
        guest.sh(include_str!("node.sh")).map(drop)
    }

    /// Starts slurmctld and slurmd. `cgroup` is the one for slurmd in the guest's cgroup v2.
    pub fn start_daemons(&self, guest: &Guest, cgroup: Option<&str>) -> Result<()> {
        guest.sh("slurmctld")?;
        let start = ["sh", "-c", include_str!("slurmd.sh"), &self.name];
        guest.run(&Vec::from_iter(start.into_iter().chain(cgroup))).map(drop)
    }
}
