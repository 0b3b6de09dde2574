//! A Slurm cluster of one node with eight GPUs, in private namespaces.

use std::path::Path;

use anyhow::{Context, Result};
use hostler_interop::checks::{eventually, same};
use hostler_interop::guest::Guest;
use hostler_interop::require;
use hostler_interop::slurm::node::{COMMON_CONF, Node};

/// By default, Slurm lets up to three seconds pass before it starts the next batch job.
const SLURM_CONF: &str = "\
ClusterName=bench
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
GresTypes=gpu
NodeName=node CPUs=8 Gres=gpu:8
PartitionName=all Nodes=node Default=YES
";

pub struct Slurm {
    guest: Guest,
    node: Node,
}

impl Slurm {
    /// Debian's packages are unpacked in `folder`.
    pub fn start(folder: &Path) -> Result<Self> {
        require(&[("/usr/sbin/ip", "iproute2")])?;
        let slurm = Self { guest: Guest::empty()?, node: Node::new()? };
        let Self { guest, node } = &slurm;
        Node::boot(guest, &[folder.into()])?;
        for (minor, path) in Self::nodes().iter().enumerate() {
            guest.sh(&format!("mknod -m 666 {path} c 63 {minor}"))?;
        }
        guest.write("/etc/slurm/slurm.conf", &format!("{COMMON_CONF}{SLURM_CONF}"))?;
        guest.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[0-7]\n")?;
        node.start_daemons(guest, None)?;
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
