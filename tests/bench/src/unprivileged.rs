//! Measures the processor time of a daemon without root, which has no cgroups to hold its jobs.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hostler_api::Lease;
use hostler_core::{Isolation, LeaseState};
use hostler_test_support::programs::Running;
use procfs::process::{Process, all_processes};
use tokio::time::sleep;

use super::daemon::Daemon;
use super::footprint::processor_time;

/// A user who need not exist.
const USER: u32 = 61001;
const JOBS: usize = 100;
const GPUS: usize = 8;
const IDLE: Duration = Duration::from_secs(30);

pub async fn run(hostler: &Path) -> Result<()> {
    // The user may be unable to reach the build's folder.
    let programs = tempfile::tempdir_in("/var/tmp")?;
    fs::set_permissions(&programs, Permissions::from_mode(0o755))?;
    let copy = programs.path().join("hostler");
    fs::copy(hostler, &copy)?;
    let daemon = Daemon::prepare(&copy, |folder, command| {
        chown(folder, Some(USER), Some(USER))?;
        command.args(["--simulate", "dgx1-v100"]).uid(USER).gid(USER).current_dir(folder);
        command.env_clear().env("HOME", folder);
        Ok(String::new())
    })?;
    ensure!(daemon.ready().await?.isolation == Isolation::Advisory, "the daemon has cgroups");

    let start = |job| {
        let gpus = if job < GPUS { "1" } else { "0" };
        let mut job = daemon.hostler(&["run", "--gpus", gpus, "--", "sleep", "600"]);
        job.uid(USER).gid(USER).current_dir("/").spawn().map(Running)
    };
    let jobs = (0..JOBS).map(start).collect::<Result<Vec<_>, _>>()?;
    let all_run = |leases: &[Lease]| {
        leases.iter().filter(|lease| lease.state == LeaseState::Active).count() == JOBS
    };
    daemon.until_leases(all_run).await?;
    sleep(Duration::from_secs(5)).await;

    let process = Process::new(daemon.pid().cast_signed())?;
    let (before, began) = (processor_time(&process)?, Instant::now());
    sleep(IDLE).await;
    let load = (processor_time(&process)? - before).div_duration_f64(began.elapsed()) * 100.0;
    ensure!(all_run(&daemon.client().leases().await?), "a job has ended");
    let processes = all_processes()?.count();
    println!(
        "without root, with {JOBS} idle jobs among {processes} processes: {load:.2}% of a core"
    );
    drop(jobs);
    daemon.idle().await
}
