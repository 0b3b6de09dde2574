//! Either side goes away while jobs run, start and end.

use anyhow::{Result, ensure};

use super::cluster::Cluster;
use crate::checks::{Checks, eventually, same};

pub fn daemon(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    // The scripts would otherwise wait for the daemon for half a minute each.
    cluster.sh(r#"sed -i 's/"$@"/--wait 1s/' /etc/slurm/hostler/*"#)?;
    let lasting = cluster.start_job("alice", "--gres gpu:fast:2")?;
    let ending = cluster.start_job("bob", "--gres gpu:slow:1")?;
    let lease = cluster.lease_of(&lasting)?.id;
    cluster.stop("hostler", "KILL")?;

    checks.check("without the daemon, a job's steps run and stay confined", || {
        let step = cluster.as_user("alice", &format!("srun --jobid {lasting} --overlap probe"))?;
        ensure!(step.contains("opens=1,3 "), "the step printed {step:?}");
        Ok(())
    });
    checks.check("a job's end and a job without GPUs drain nothing", || {
        cluster.sh(&format!("scancel {ending}"))?;
        eventually(|| same("its state", cluster.job_state(&ending)?, "CANCELLED"))?;
        same("the job without GPUs", cluster.as_user("bob", "srun probe")?, "opens= cuda=")?;
        same("the reason", cluster.reason()?, "none")
    });
    let new = cluster.submit("bob", "--gres gpu:slow:2")?;
    checks.check(
        "a new job goes back to the queue, and the node is drained with our reason",
        || {
            let reason = format!("hostler: job {new} could not start: the daemon does not answer");
            eventually(|| same("the reason", cluster.reason()?, &*reason))?;
            eventually(|| same("its state", cluster.job_state(&new)?, "PENDING"))?;
            same("what it ran", cluster.sh(&format!("grep -s opens= /run/out/{new}; true"))?, "")
        },
    );

    cluster.start_daemon("dgx1-v100")?;
    cluster.sh("hostler slurm write")?;
    checks.check(
        "the daemon finds the running job, and ends the lease whose epilog it missed",
        || {
            same("the lease", cluster.lease_of(&lasting)?.id, lease)?;
            eventually(|| same("the other has a lease", cluster.lease_of(&ending).is_ok(), false))
        },
    );
    checks.check("it lifts the drain, and the new job runs without being held", || {
        eventually(|| same("the reason", cluster.reason()?, "none"))?;
        cluster.sh(&format!("scontrol update job {new} StartTime=now"))?;
        same("the job", cluster.probe_of(&new)?, "opens=0,2 cuda=0,1")
    });
    Ok(())
}

pub fn slurm(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let job = cluster.start_job("alice", "--gres gpu:fast:2")?;
    let lease = cluster.lease_of(&job)?.id;
    cluster.stop_slurm()?;
    checks.check("without slurmctld, the job keeps its lease and local jobs start", || {
        same(
            "a local job",
            cluster.as_user("bob", "hostler run --device 7 -- probe")?,
            "opens=7 cuda=0",
        )?;
        eventually(|| cluster.sh("hostler status --json | grep 'a fault cannot drain the node'"))?;
        same("the lease", cluster.lease_of(&job)?.id, lease)
    });
    cluster.start_slurm()?;
    checks.check("after the restart, the job has its lease until it ends", || {
        cluster.until_matching()?;
        same("the lease", cluster.lease_of(&job)?.id, lease)?;
        cluster.until_idle()
    });

    cluster.stop_slurm()?;
    let swap = "s/Gres=gpu:fast:2,gpu:slow:2/Gres=gpu:slow:2,gpu:fast:2/";
    cluster.sh(&format!(
        "sed -i '{swap}' /etc/slurm/slurm.conf; grep Gres=gpu:slow /etc/slurm/slurm.conf"
    ))?;
    cluster.start_slurm()?;
    checks.check(
        "another order of types in the node's line changes Slurm's indexes, and ours",
        || {
            let job = cluster.start_job("alice", "--gres gpu:fast:2")?;
            same("the job", cluster.probe_of(&job)?, "opens=1,3 cuda=0,1")?;
            same("its lease", cluster.leased(&job)?, "1,3")
        },
    );
    Ok(())
}
