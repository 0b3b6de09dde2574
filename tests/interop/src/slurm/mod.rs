//! Jobs under a real slurmctld and slurmd, on a simulated node whose last four GPUs are the people's.

mod cluster;
mod faults;
mod jobs;
pub mod node;
mod restarts;

use anyhow::Result;

use super::checks::Checks;
use super::debian;
use cluster::Cluster;

const NEEDS: [(&str, &str); 2] = [("/usr/sbin/useradd", "passwd"), ("/usr/sbin/ip", "iproute2")];

type Group = fn(&Cluster, &mut Checks) -> Result<()>;

const GROUPS: [(&str, Group); 10] = [
    ("a job's life", jobs::lifecycle),
    ("steps", jobs::steps),
    ("the people's devices", jobs::people),
    ("the daemon restarts", restarts::daemon),
    ("Slurm restarts", restarts::slurm),
    ("an operator's drain", faults::operators_drain),
    ("a job that cannot start", faults::refused_job),
    ("gres.conf changes", faults::new_gres_conf),
    ("a failed GPU", faults::failed_gpu),
    ("partitions", jobs::partitions),
];

pub fn run() -> Result<()> {
    super::require(&[debian::NEEDS, &NEEDS].concat())?;
    let hostler = crate::hostler()?;
    let mut checks = Checks::default();
    checks.group("the cluster", |checks| {
        let cluster = Cluster::start(&hostler)?;
        checks.check("Slurm takes what `hostler slurm write` gave it", || cluster.until_matching());
        for (title, group) in GROUPS {
            checks.logged_group(title, || cluster.log(), |checks| group(&cluster, checks));
            cluster.until_idle().inspect_err(|_| eprintln!("{}", cluster.log()))?;
        }
        Ok(())
    });
    checks.finish()
}
