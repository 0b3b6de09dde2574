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

/// Runs the prolog by hand without a daemon, as on a job's second node.
pub fn refused_job(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let refuse = |job: &str| {
        let given = format!("SLURMD_NODENAME=node SLURM_JOB_ID={job} SLURM_JOB_UID=0");
        format!("env {given} SLURM_JOB_GPUS=0 hostler --socket /run/none slurm prolog --wait 0s")
    };
    let state_after = |flags: &str, script: &dyn Fn(&str) -> String, wanted: &str| {
        let job = cluster.start_job("alice", flags)?;
        cluster.sh(&script(&job))?;
        eventually(|| same("its state", cluster.job_state(&job)?, wanted))?;
        settle(cluster)
    };
    checks.check("one that two prologs send back is requeued, and not cancelled", || {
        state_after("", &|job| format!("{0} && {0}", refuse(job)), "PENDING")
    });
    checks.check("one that is being cancelled does not come back", || {
        // It stays COMPLETING while its epilog waits for the stopped daemon.
        let signal = |name| format!("kill -{name} $(cat /run/hostler.pid)");
        let (stop, resume) = (signal("STOP"), signal("CONT"));
        let script = |job: &str| format!("{stop}; scancel {job}; {}; {resume}", refuse(job));
        state_after("--gres gpu:fast:1", &script, "CANCELLED")
    });
    checks.check("one that Slurm cannot requeue is cancelled", || {
        state_after("--no-requeue", &refuse, "CANCELLED")
    });
    Ok(())
}

pub fn new_gres_conf(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    checks.check("the node is drained until slurmd has read it, and then the leases agree", || {
        // This moves the first device to the end, so that slurmd's index 0 would be another.
        cluster.sh("sed -i '4{h;d};$G' /etc/slurm/gres.conf")?;
        let reason = "hostler: gres.conf has changed since slurmd started; restart slurmd";
        eventually(|| same("the reason", cluster.reason()?, reason))?;
        cluster.stop_slurm()?;
        cluster.start_slurm()?;
        let job = cluster.start_job("alice", "--gres gpu:fast:1")?;
        same("the job", cluster.probe_of(&job)?, format!("opens={} cuda=0", cluster.leased(&job)?))
    });
    Ok(())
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
