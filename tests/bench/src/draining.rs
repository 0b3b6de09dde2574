//! Measures how fast a queue of real `hostler run` processes drains, at two lengths.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hostler_test_support::programs::Running;

use super::daemon::Daemon;
use super::times::Times;

const SHORT: usize = 80;
const LONG: usize = 800;
const SHORT_ROUNDS: usize = 5;

pub async fn run(daemon: &Daemon) -> Result<()> {
    daemon.enforcing().await?;
    let mut times = Times::default();
    for _ in 0..SHORT_ROUNDS {
        times.add(drain(daemon, SHORT).await?);
    }
    let short = SHORT as f64 / times.percentile(50).as_secs_f64();
    let long = LONG as f64 / drain(daemon, LONG).await?.as_secs_f64();
    println!("draining {SHORT} waiters: {short:.0} jobs a second");
    println!("draining {LONG} waiters: {long:.0} jobs a second, {:.2} of that rate", long / short);
    Ok(())
}

/// Queues jobs that take every GPU behind one that has them, and times them from its death.
async fn drain(daemon: &Daemon, waiters: usize) -> Result<Duration> {
    let start = |command| {
        let mut job = daemon.hostler(&["run", "--gpus", "8", "--", command]);
        job.stdin(Stdio::null()).stdout(Stdio::null());
        job
    };
    let first = Running(start("sleep").arg("600").spawn()?);
    daemon.until_leases(|leases| leases.iter().any(|it| !it.devices.is_empty())).await?;
    let queue = (0..waiters).map(|_| start("true").spawn().map(Running));
    let mut queue = queue.collect::<Result<Vec<_>, _>>()?;
    daemon.until_leases(|leases| leases.len() == waiters + 1).await?;

    let began = Instant::now();
    drop(first);
    for job in &mut queue {
        ensure!(job.0.wait()?.success(), "a waiter did not run");
    }
    let time = began.elapsed();
    daemon.idle().await.map(|()| time)
}
