//! Measures the time from an urgent request until it has a preempted job's devices.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hostler_api::{Client, JobFilter, NewLease};
use hostler_core::{JobState, LeaseId, LeaseState};
use hostler_test_support::programs::Running;
use rustix::process::Pid;

use super::daemon::{Daemon, PATIENCE};
use super::handover;
use super::jobs::let_cgroups_rest;
use super::times::Times;

pub const CONFIG: &str = "preemption.min-run-time = '0s'\nqueues.urgent.priority = 1\n";
const URGENT: &str = r#"{"resources": {"gpu": 8}, "queue": "urgent", "wait": true}"#;
const ROUNDS: usize = 200;

/// Each round takes all four times, so that the machine's noise affects them alike.
pub async fn run(daemon: &Daemon) -> Result<()> {
    daemon.enforcing().await?;
    let (client, urgent): (_, NewLease) = (&mut daemon.client(), serde_json::from_str(URGENT)?);
    let [mut plain, mut preempting, mut idle_run, mut urgent_run]: [Times; 4] = Default::default();
    for _ in 0..ROUNDS {
        let_cgroups_rest();
        let holder = idle_run.time(|| Job::start(daemon, "--preemptible"))?;
        let mut victim = Job::request(daemon, "--preemptible")?;
        plain.add(handover::kill_for_waiter(client, holder.pid()?).await?);
        victim.started()?;

        let victims_lease = only_lease(client).await?;
        let began = Instant::now();
        let id = client.lease(&urgent).await?.id;
        let granted = client.watch(id, LeaseState::Waiting, PATIENCE).await?;
        preempting.add(began.elapsed());
        ensure!(granted.devices.len() == 8, "the urgent request was not granted");
        was_preempted(client, victims_lease).await?;
        client.release(id).await?;
        daemon.idle().await?;

        let _victim = Job::start(daemon, "--preemptible")?;
        let victims_lease = only_lease(client).await?;
        let_cgroups_rest();
        drop(urgent_run.time(|| Job::start(daemon, "--queue=urgent"))?);
        was_preempted(client, victims_lease).await?;
        daemon.idle().await?;
    }
    let processes = procfs::process::all_processes()?.count();
    println!("a kill to the waiter's grant, searching {processes} processes: {plain}");
    let ratio = preempting.ratio(&plain);
    println!("an urgent request to its grant: {preempting}; its p50 is {ratio:.2} hand-overs");
    println!("`hostler run` to its job's first output, on an idle node: {idle_run}");
    let added = urgent_run.percentile(50).saturating_sub(idle_run.percentile(50));
    println!("… if it preempts a job: {urgent_run}; that adds {added:.2?} to the p50");
    Ok(())
}

/// A job that takes every GPU, and that any signal ends at once.
struct Job(Running);

impl Job {
    fn request(daemon: &Daemon, flag: &str) -> Result<Self> {
        let words = ["run", "--gpus", "8", flag, "--", "sh", "-c", "echo; exec sleep 60"];
        Ok(Self(Running(daemon.hostler(&words).stdout(Stdio::piped()).spawn()?)))
    }

    fn start(daemon: &Daemon, flag: &str) -> Result<Self> {
        let mut job = Self::request(daemon, flag)?;
        job.started().map(|()| job)
    }

    fn started(&mut self) -> Result<()> {
        let output = self.0.0.stdout.take().context("no pipe")?;
        ensure!(BufReader::new(output).skip_until(b'\n')? > 0, "the job did not start");
        Ok(())
    }

    /// `hostler run` becomes its job's command.
    fn pid(&self) -> Result<Pid> {
        Pid::from_raw(self.0.0.id().cast_signed()).context("the job has no process")
    }
}

async fn only_lease(client: &mut Client) -> Result<LeaseId> {
    let leases = client.leases().await?;
    ensure!(leases.len() == 1, "there are {} leases", leases.len());
    Ok(leases[0].id)
}

async fn was_preempted(client: &mut Client, id: LeaseId) -> Result<()> {
    let listed = client.jobs(&JobFilter { id: Some(id), ..Default::default() }).await?;
    let state = listed.first().map(|job| job.state);
    ensure!(state == Some(JobState::Preempted), "job {id} was not preempted: {state:?}");
    Ok(())
}
