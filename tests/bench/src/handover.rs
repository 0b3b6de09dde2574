//! Measures the time from a job's death until the next job has its devices.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hostler_api::Client;
use hostler_core::LeaseState;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::sleep;

use super::crowd::Crowd;
use super::daemon::{Daemon, PATIENCE};
use super::times::Times;

const JOBS: usize = 300;
/// For each process that holds many, below the usual limit on open files.
const DESCRIPTORS: usize = 10_000;
/// dash would keep every ended job as a zombie, for the search to visit.
const SHELL: &str = "bash";

pub async fn run(daemon: &Daemon) -> Result<()> {
    daemon.enforcing().await?;
    let quiet = measure(daemon, Command::new(SHELL)).await?;
    let processes = procfs::process::all_processes()?.count();
    println!("a kill to the waiter's grant, among {processes} processes: {quiet}");
    beside(daemon, &quiet, "1,000 sleeping processes", Crowd::asleep(1000, 0)?).await?;
    beside(daemon, &quiet, "15 sleeping processes", Crowd::asleep(15, DESCRIPTORS)?).await?;
    beside(daemon, &quiet, "40 sleeping processes", Crowd::asleep(40, DESCRIPTORS)?).await?;
    beside(daemon, &quiet, "a process that keeps waking", Crowd::awake(1, DESCRIPTORS)?).await?;

    // Only the outermost lease's devices are searched for outside holders.
    let within = measure(daemon, daemon.hostler(&["run", "--gpus", "8", "--", SHELL])).await?;
    println!("a kill to the waiter's grant, inside a lease, with no search: {within}");
    Ok(())
}

/// The jobs begin at once, so the slowest hand-over includes the first reading of the crowd.
async fn beside(daemon: &Daemon, quiet: &Times, who: &str, mut crowd: Crowd) -> Result<()> {
    let times = measure(daemon, Command::new(SHELL)).await?;
    let ratio = |percent| times.percentile(percent).div_duration_f64(quiet.percentile(percent));
    println!(
        "… beside {who} with {} descriptors: {times}, the slowest {:.2?}; \
         {:.1} times the quiet p50, and {:.1} times its p99",
        crowd.descriptors()?,
        times.percentile(100),
        ratio(50),
        ratio(99),
    );
    Ok(())
}

/// Each job that the shell starts takes every GPU, and is then killed for the next job.
async fn measure(daemon: &Daemon, mut shell: Command) -> Result<Times> {
    shell.env("HOSTLER", daemon.hostler(&[]).get_program());
    shell.env("HOSTLER_SOCKET", daemon.path("socket")).stderr(Stdio::null());
    let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut orders, said) = shell.stdin.take().zip(shell.stdout.take()).context("no pipe")?;
    let mut submit =
        || writeln!(orders, "\"$HOSTLER\" run --gpus 8 -- sh -c 'echo $$; exec sleep 60' &");
    let mut pids = BufReader::new(said).lines();
    let mut started = || Pid::from_raw(pids.next()?.ok()?.parse().ok()?);
    let (mut client, mut times) = (daemon.client(), Times::default());
    submit()?;
    for _ in 0..JOBS {
        let holder = started().context("the job did not start")?;
        submit()?;
        times.add(kill_for_waiter(&mut client, holder).await?);
    }
    kill_process(started().context("the job did not start")?, Signal::KILL)?;
    drop(orders);
    shell.wait()?;
    daemon.idle().await.map(|()| times)
}

/// Kills the job that has every GPU once another waits, and times the waiter's grant.
pub async fn kill_for_waiter(client: &mut Client, holder: Pid) -> Result<Duration> {
    let submitted = Instant::now();
    let waiting = loop {
        sleep(Duration::from_millis(5)).await;
        match client.leases().await?.pop().filter(|it| it.state == LeaseState::Waiting) {
            Some(lease) => break lease.id,
            None => ensure!(submitted.elapsed() < PATIENCE, "the job does not queue"),
        }
    };
    let began = Instant::now();
    kill_process(holder, Signal::KILL)?;
    let granted = client.watch(waiting, LeaseState::Waiting, PATIENCE).await?;
    let time = began.elapsed();
    ensure!(granted.devices.len() == 8, "the waiter was not granted");
    Ok(time)
}
