//! A cluster of one node, set up as the manual says.

use std::path::Path;

use anyhow::{Context, Result};
use hostler_api::Lease;
use hostler_core::Scope;

use super::node::{COMMON_CONF, Node};
use crate::checks::{eventually, same};
use crate::debian;
use crate::guest::Guest;

const PACKAGES: [&str; 11] = [
    "slurmd/bookworm",
    "slurmctld/bookworm",
    "slurm-client/bookworm",
    "slurm-wlm-basic-plugins/bookworm",
    "munge/bookworm",
    "libmunge2/bookworm",
    "libhwloc15/bookworm",
    "liblua5.1-0/bookworm",
    "libnuma1/bookworm",
    "libreadline8/bookworm",
    "libdbus-1-3/bookworm",
];

/// The types interleave, so that Slurm's indexes are not the GPUs' own: 1, 3, 0, 2.
const CONFIG: &str = r#"
[slurm]
devices = [0, 1, 2, 3]
types = { gpu = "slow", 1 = "fast", 3 = "fast" }
interval = "1s"
"#;

/// Jobs share the machine's few cores, and the scheduler does not wait between them.
const SLURM_CONF: &str = "\
ClusterName=interop
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
ReturnToService=2
PartitionName=all Nodes=node Default=YES OverSubscribe=FORCE:8
";

pub struct Cluster {
    pub guest: Guest,
    node: Node,
}

impl Cluster {
    pub fn start(hostler: &Path) -> Result<Self> {
        let cluster = Self { guest: Guest::new(hostler)?, node: Node::new()? };
        let packages = PACKAGES.into_iter().map(debian::unpack).collect::<Result<Vec<_>>>()?;
        Node::boot(&cluster.guest, &packages)?;
        cluster.sh(include_str!("setup.sh"))?;
        cluster.guest.write("/etc/hostler/hostler.toml", CONFIG)?;
        cluster.start_daemon("dgx1-v100")?;
        cluster.configure_slurm()?;
        cluster.start_slurm().with_context(|| cluster.log())?;
        Ok(cluster)
    }

    /// Writes Slurm's configuration, and the probe's list of devices.
    pub fn configure_slurm(&self) -> Result<()> {
        let lines = eventually(|| self.sh("hostler slurm write"))?;
        let conf = format!("{lines}\n{COMMON_CONF}{SLURM_CONF}");
        self.guest.write("/etc/slurm/slurm.conf", &conf)?;
        let line = |device: hostler_api::Device| {
            let nodes = device.nodes.iter().filter(|node| node.scope != Scope::Control);
            let nodes = String::from_iter(nodes.map(|node| format!(" {}", node.path.display())));
            let prefix = if device.parent.is_some() { "part" } else { "" };
            (!nodes.is_empty()).then(|| format!("{prefix}{}{nodes}\n", device.index))
        };
        let devices = self.guest.status()?.devices.into_iter();
        self.guest.write("/run/nodes", &String::from_iter(devices.filter_map(line)))
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        self.guest.sh(script)
    }

    pub fn as_user(&self, user: &str, script: &str) -> Result<String> {
        let script = format!("cd /run/out && {script}");
        let become_user = ["setpriv", "--reuid", user, "--regid", user, "--init-groups"];
        self.guest.run(&[&become_user[..], &["sh", "-c", &script]].concat())
    }

    pub fn start_daemon(&self, node: &str) -> Result<()> {
        // A killed daemon's threads and children keep its lock for a moment.
        self.sh(&format!("lock=/var/lib/{node}/lock; [ ! -e $lock ] || flock $lock true"))?;
        let flags = format!("--simulate {node} --state-dir /var/lib/{node}");
        self.guest
            .write("/run/hostler.pid", &self.guest.spawn(&format!("hostler daemon {flags}"))?)?;
        eventually(|| self.sh("hostler slurm show").map(drop))
    }

    pub fn start_slurm(&self) -> Result<()> {
        self.node.start_daemons(&self.guest, Some("system.slice/slurmd.service"))?;
        eventually(|| same("the node responds", self.state()?.contains(['*', '+']), false))?;
        eventually(|| same("the node is unknown", self.state()?.starts_with("unk"), false))
    }

    /// Signals the process in `/run/NAME.pid`, and waits for its end.
    pub fn stop(&self, name: &str, signal: &str) -> Result<()> {
        let gone = "! grep -qs '^State:.[^Z]' /proc/$pid/status";
        let script = format!("pid=$(cat /run/{name}.pid); kill -{signal} $pid");
        self.sh(&format!("{script}; until {gone}; do sleep 0.05; done")).map(drop)
    }

    pub fn stop_slurm(&self) -> Result<()> {
        self.stop("slurmd", "TERM")?;
        self.stop("slurmctld", "TERM")
    }

    pub fn state(&self) -> Result<String> {
        self.sh("sinfo --noheader --format=%T")
    }

    pub fn reason(&self) -> Result<String> {
        self.sh("sinfo --noheader --format=%E")
    }

    pub fn job_state(&self, job: &str) -> Result<String> {
        self.sh(&format!("squeue --noheader --states=all --jobs={job} --format=%T"))
    }

    /// Submits a job that runs until it is cancelled. Returns its id.
    pub fn submit(&self, user: &str, flags: &str) -> Result<String> {
        let job = "--output %j --open-mode truncate --wrap 'probe; exec sleep 600'";
        self.as_user(user, &format!("sbatch --parsable {flags} {job}"))
    }

    /// What the job's probe printed, once it has.
    pub fn probe_of(&self, job: &str) -> Result<String> {
        eventually(|| self.sh(&format!("grep opens= /run/out/{job}")))
    }

    /// Like `submit`, but returns once the job runs.
    pub fn start_job(&self, user: &str, flags: &str) -> Result<String> {
        let job = self.submit(user, flags)?;
        self.probe_of(&job).map(|_| job)
    }

    pub fn lease_of(&self, job: &str) -> Result<Lease> {
        let is_its = |it: &Lease| it.workload.as_ref().is_some_and(|it| it.to_string() == job);
        let lease = self.guest.status()?.leases.into_iter().find(is_its);
        lease.with_context(|| format!("job {job} has no lease"))
    }

    /// The indexes of the GPUs in a job's lease, like `1,3`.
    pub fn leased(&self, job: &str) -> Result<String> {
        let leased = self.lease_of(job)?.devices;
        let devices = self.guest.status()?.devices.into_iter();
        let own = devices.filter(|device| leased.contains(&device.id));
        Ok(Vec::from_iter(own.map(|device| device.index.to_string())).join(","))
    }

    pub fn until_matching(&self) -> Result<()> {
        eventually(|| self.sh("hostler slurm check >&2").map(drop))
    }

    /// Cancels every job, and waits until no lease is left.
    pub fn until_idle(&self) -> Result<()> {
        self.sh("scancel --partition all")?;
        eventually(|| same("the jobs", self.sh("squeue --noheader")?, ""))?;
        eventually(|| same("the leases", self.guest.status()?.leases.len(), 0))
    }

    pub fn log(&self) -> String {
        let slurm = self.sh("tail -n 25 /var/log/slurm* /run/out/*; sinfo -R; squeue; true");
        format!("{}\n{}", self.guest.log(), slurm.unwrap_or_default())
    }
}
