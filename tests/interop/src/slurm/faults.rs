//! Faults, and whose drain the node has.

use anyhow::{Result, ensure};

use super::cluster::Cluster;
use crate::checks::{Checks, eventually, same};

/// Returns once the daemon has told slurmctld all that it has to tell.
fn settle(cluster: &Cluster) -> Result<()> {
    cluster.until_matching()
}

pub fn operators_drain(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    cluster.sh("scontrol update NodeName=node State=DRAIN Reason='new fans'")?;
    checks.check("it is not overwritten", || {
        cluster.sh("hostler drain 0")?;
        settle(cluster)?;
        same("the reason", cluster.reason()?, "new fans")
    });
    checks.check("once the operator resumes the node, ours takes its place", || {
        cluster.sh("scontrol update NodeName=node State=RESUME")?;
        eventually(|| same("the reason", cluster.reason()?, "hostler: gpu 0 is drained by root"))
    });
    checks.check("one that has replaced ours is not lifted", || {
        cluster.sh("scontrol update NodeName=node State=DRAIN Reason=mine; hostler undrain 0")?;
        settle(cluster)?;
        same("the reason", cluster.reason()?, "mine")
    });
    cluster.sh("scontrol update NodeName=node State=RESUME").map(drop)
}

pub fn failed_gpu(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let job = cluster.start_job("alice", "--gres gpu:fast:2")?;
    checks.check("a fault of the people's GPU, or of one in use, drains nothing", || {
        cluster.sh("hostler sim fault 7 ecc && hostler sim fault 3 ecc")?;
        settle(cluster)?;
        same("the reason", cluster.reason()?, "none")?;
        same(
            "a new job",
            cluster.as_user("bob", "srun --gres gpu:slow:2 probe")?,
            "opens=0,2 cuda=0,1",
        )
    });
    let other = cluster.start_job("bob", "--gres gpu:slow:1")?;
    let next = cluster.submit("bob", "--gres gpu:fast:2")?;
    checks.check(
        "when its job ends, the node is drained with our reason before another starts",
        || {
            cluster.sh(&format!("scancel {job}"))?;
            eventually(|| same("its state", cluster.job_state(&job)?, "CANCELLED"))?;
            let reason = cluster.reason()?;
            ensure!(
                reason.starts_with("hostler: gpu 3 is unhealthy: "),
                "the reason is {reason:?}"
            );
            let restarts =
                cluster.sh(&format!("scontrol show job {next} | grep -o 'Restarts=[0-9]*'"))?;
            same(
                "the next job",
                (&*cluster.job_state(&next)?, &*restarts),
                ("PENDING", "Restarts=0"),
            )?;
            same("the other job", cluster.job_state(&other)?, "RUNNING")
        },
    );
    checks.check("the drain outlasts a restart of the daemon", || {
        cluster.stop("hostler", "KILL")?;
        cluster.start_daemon("dgx1-v100")?;
        settle(cluster)?;
        same("the state", cluster.state()?, "draining")
    });
    checks.check("recovery lifts it, and the next job gets the GPU", || {
        cluster.sh("hostler sim fault 3 clear && hostler clear 3")?;
        same("the next job", cluster.probe_of(&next)?, "opens=1,3 cuda=0,1")?;
        same("the reason", cluster.reason()?, "none")
    });
    Ok(())
}
