//! What a lease costs: over the socket, and from one job to the next.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hostler_api::NewLease;
use hostler_core::{Isolation, LeaseState};
use tokio::time::sleep;

use super::daemon::{Daemon, PATIENCE};
use super::times::Times;

const REQUESTS: usize = 5000;
const JOBS: usize = 300;

pub async fn run(daemon: &Daemon) -> Result<()> {
    let isolation = daemon.ready().await?.isolation;
    ensure!(isolation != Isolation::Advisory, "leases are advisory here; run it as root");
    acquiring(daemon).await?;
    handing_over(daemon).await
}

/// In turn on one connection, so that the machine's moods touch both alike.
async fn acquiring(daemon: &Daemon) -> Result<()> {
    let request: NewLease = serde_json::from_str(r#"{"resources": {"gpu": 2}}"#)?;
    let (mut client, mut pings, mut leases) = (daemon.client(), Times::default(), Times::default());
    for _ in 0..REQUESTS {
        // What follows the last release must not make the floor look higher.
        client.ping().await?;
        let began = Instant::now();
        client.ping().await?;
        pings.add(began.elapsed());
        let began = Instant::now();
        let lease = client.lease(&request).await?;
        leases.add(began.elapsed());
        ensure!(
            lease.state == LeaseState::Active && lease.devices.len() == 2,
            "it was not granted"
        );
        client.release(lease.id).await?;
    }
    let ratio = leases.percentile(50).div_duration_f64(pings.percentile(50));
    println!("ping: {pings}\nacquiring a lease: {leases}; its p50 is {ratio:.1} pings");
    daemon.idle().await
}

/// Each job takes every GPU, and becomes the next one's victim.
async fn handing_over(daemon: &Daemon) -> Result<()> {
    let words = ["run", "--gpus", "8", "--", "sh", "-c", "echo; exec cat"];
    let submit = || daemon.hostler(&words).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let (mut client, mut times, mut holder) = (daemon.client(), Times::default(), submit()?);
    for _ in 0..JOBS {
        until_started(&mut holder)?;
        let (waiter, submitted) = (submit()?, Instant::now());
        let waiting = loop {
            match client.leases().await?.pop().filter(|it| it.state == LeaseState::Waiting) {
                Some(lease) => break lease.id,
                None => ensure!(submitted.elapsed() < PATIENCE, "the job does not queue"),
            }
            sleep(Duration::from_millis(5)).await;
        };
        let began = Instant::now();
        holder.kill()?;
        let granted = client.watch(waiting, LeaseState::Waiting, PATIENCE).await?;
        times.add(began.elapsed());
        ensure!(granted.devices.len() == 8, "the waiter was not granted");
        std::mem::replace(&mut holder, waiter).wait()?;
    }
    holder.wait()?;
    let processes = procfs::process::all_processes()?.count();
    println!("a kill to the waiter's grant, searching {processes} processes: {times}");
    daemon.idle().await
}

fn until_started(job: &mut Child) -> Result<()> {
    let mut line = String::new();
    BufReader::new(job.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
    ensure!(!line.is_empty(), "the job did not start");
    Ok(())
}
