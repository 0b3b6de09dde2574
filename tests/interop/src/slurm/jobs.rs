//! What jobs and their steps can open, and what their leases say.

use anyhow::{Result, ensure};
use hostler_core::Isolation;

use super::cluster::Cluster;
use crate::checks::{Checks, eventually, same};

pub fn lifecycle(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let fast = cluster.start_job("alice", "--gres gpu:fast:2 --job-name 'train it'")?;
    let slow = cluster.start_job("bob", "--gres gpu:slow:1")?;
    checks.check("each job opens exactly the GPUs of its lease", || {
        same("alice's job", cluster.probe_of(&fast)?, "opens=1,3 cuda=0,1")?;
        same("its lease", cluster.leased(&fast)?, "1,3")?;
        same(
            "bob's job",
            cluster.probe_of(&slow)?,
            format!("opens={} cuda=0", cluster.leased(&slow)?),
        )
    });
    checks.check("the lease has the job's user and name, and is confined", || {
        eventually(|| {
            let lease = cluster.lease_of(&fast)?;
            same("its isolation", lease.isolation, Isolation::Confined)?;
            same(
                "its names",
                (&*lease.user, lease.job_name.as_deref()),
                ("alice", Some("train it")),
            )
        })
    });
    checks.check("the fence keeps another user's login off them", || {
        let opens = cluster.as_user("bob", "probe")?;
        same("bob's login", opens, "opens=0,2,4,5,6,7 cuda=")
    });
    checks.check("a job without GPUs opens none, and has no lease", || {
        same("its probe", cluster.as_user("bob", "srun probe")?, "opens= cuda=")?;
        same("the leases", cluster.guest.status()?.leases.len(), 2)
    });
    checks.check("a requeued job gets a new lease", || {
        let before = cluster.lease_of(&slow)?.id;
        cluster.sh(&format!("scontrol requeue {slow}"))?;
        eventually(|| same("its state", cluster.job_state(&slow)?, "PENDING"))?;
        ensure!(cluster.lease_of(&slow).is_err(), "it has kept its lease");
        cluster.sh(&format!("rm /run/out/{slow}; scontrol update job {slow} StartTime=now+2"))?;
        let probe = cluster.probe_of(&slow)?;
        ensure!(cluster.lease_of(&slow)?.id != before, "it has its old lease");
        same("its probe", probe, format!("opens={} cuda=0", cluster.leased(&slow)?))
    });
    checks.check("each task of an array has a lease of its own", || {
        let array = "sbatch --wait --array 1-3 --gres gpu:slow:1 --output array%a --wrap probe";
        cluster.as_user("bob", array)?;
        same("the tasks", cluster.sh("cat /run/out/array* | grep -c '^opens=[02] cuda=0$'")?, "3")
    });
    checks.check("a cancelled job's GPUs go to the next", || {
        let next = cluster.submit("bob", "--gres gpu:fast:2")?;
        cluster.as_user("alice", &format!("scancel {fast}"))?;
        same("the next job", cluster.probe_of(&next)?, "opens=1,3 cuda=0,1")?;
        ensure!(cluster.lease_of(&fast).is_err(), "the cancelled job has a lease");
        Ok(())
    });
    Ok(())
}

pub fn steps(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let job = cluster.start_job("alice", "--gres gpu:fast:2,gpu:slow:2")?;
    let step = |flags: &str| {
        cluster.as_user("alice", &format!("srun --jobid {job} --overlap {flags} probe | sort"))
    };
    checks.check("a step with part of the job's GPUs is told only of those", || {
        same("the step", step("--gres gpu:slow:2")?, "opens=0,2 cuda=0,1")
    });
    checks.check("a step with none opens none", || {
        same("the step", step("--gres none")?, "opens= cuda=")
    });
    checks.check("a task that is bound to one GPU is told only of that", || {
        let flags = "--ntasks 2 --overcommit --gres gpu:fast:2 --gpu-bind map_gpu:0,1";
        same("the tasks", step(flags)?, "opens=1 cuda=0\nopens=3 cuda=0")
    });
    checks.check("the steps leave the job's lease as it was", || {
        same("its lease", cluster.leased(&job)?, "0,1,2,3")
    });
    Ok(())
}

pub fn people(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    checks.check("people get only the GPUs that are not Slurm's", || {
        let run = cluster.as_user("alice", "hostler run --gpus 4 -- probe")?;
        same("her own job", run, "opens=4,5,6,7 cuda=0,1,2,3")
    });
    checks.check("a Slurm job does not reach them, even if its own user has leased them", || {
        let both = "hostler run --gpus 2 -- srun --gres gpu:fast:2 probe";
        same("her Slurm job", cluster.as_user("alice", both)?, "opens=1,3 cuda=0,1")
    });
    Ok(())
}

/// It leaves the cluster with another node.
pub fn partitions(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    cluster.stop_slurm()?;
    cluster.stop("hostler", "TERM")?;
    cluster.sh("hostler unfence; rm -r /var/lib/slurmctld /var/lib/slurmd/* /run/out/*")?;
    cluster.guest.write("/etc/hostler/hostler.toml", "[slurm]\ndevices = [0]\n")?;
    cluster.start_daemon("hgx-h100")?;
    cluster.sh("hostler partition 0 3g.40gb,3g.40gb")?;
    cluster.configure_slurm()?;
    cluster.start_slurm()?;
    cluster.until_matching()?;
    let flags = "--gres gpu:mig-3g.40gb:1";
    let jobs = [cluster.start_job("alice", flags)?, cluster.start_job("bob", flags)?];
    checks.check(
        "two parts of a card share its node, and each job opens only its own part",
        || {
            jobs.iter().try_for_each(|job| {
                // The card itself is listed too, with the node that its parts share.
                let probe = cluster.probe_of(job)?.replace("opens=0,", "opens=");
                let (opens, cuda) = probe.split_once(' ').unwrap_or_default();
                ensure!(cuda != "cuda=", "the job has no variable");
                same("the job", opens, format!("opens=part{}", cluster.leased(job)?))
            })
        },
    );
    Ok(())
}
