//! Measures how soon a daemon answers, and what it uses while idle.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use procfs::process::{Process, all_processes};
use tokio::time::sleep;

use super::daemon::Daemon;
use super::reader::Reader;
use super::times::Times;

const STARTS: usize = 100;
/// Two rounds of discovery, and twelve of health checks.
const IDLE: Duration = Duration::from_secs(60);
const SAMPLES: u32 = 60;

pub async fn run(daemon: &mut Daemon) -> Result<()> {
    // The first start fills the compile cache.
    daemon.ready().await?;
    sleep(Duration::from_secs(5)).await;
    let mut times = Times::default();
    for _ in 0..STARTS {
        let started = daemon.restart()?;
        daemon.ready().await?;
        times.add(started.elapsed());
    }
    println!("start to first answer: {times}");

    let pid = daemon.pid().cast_signed();
    let belongs = |it: &Process| it.pid == pid || it.stat().is_ok_and(|stat| stat.ppid == pid);
    let family = Vec::from_iter(all_processes()?.flatten().filter(belongs));
    ensure!(family.len() == 2, "the daemon has {} children, not one worker", family.len() - 1);
    println!("just after the start, with the worker: {}", Memory::of(&family)?);

    sleep(Duration::from_secs(5)).await;
    let ticks = || family.iter().map(processor_time).sum::<Result<Duration>>();
    let (before, began) = (ticks()?, Instant::now());
    let mut most = Memory::default();
    for _ in 0..SAMPLES {
        sleep(IDLE / SAMPLES).await;
        let now = Memory::of(&family)?;
        most = if now.proportional > most.proportional { now } else { most };
    }
    let load = (ticks()? - before).div_duration_f64(began.elapsed()) * 100.0;
    println!("idle: at most {most}, and {load:.2}% of a core");

    // Each kind of request maps its code, which then stays mapped.
    let job = daemon.hostler(&["run", "--gpus", "1", "--", "true"]).status()?;
    ensure!(job.success(), "the job failed");
    let mut reader = Reader::connect(&daemon.path("socket")).await?;
    for route in ["/v1/status", "/metrics"] {
        reader.get(route).await?;
    }
    daemon.idle().await?;
    sleep(Duration::from_secs(5)).await;
    println!("idle again, after a job, a status and a scrape: {}", Memory::of(&family)?);
    Ok(())
}

/// In MiB.
#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub proportional: f64,
    /// The part that no file backs, and that the kernel therefore cannot drop.
    pub anonymous: f64,
}

impl Memory {
    pub fn of<'a>(processes: impl IntoIterator<Item = &'a Process>) -> Result<Self> {
        let mut sum = Self::default();
        for process in processes {
            sum.proportional += proportional_mib(process)?;
            sum.anonymous += mib(process, "Pss_Anon")?;
        }
        Ok(sum)
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1} MiB PSS ({:.1} anonymous)", self.proportional, self.anonymous)
    }
}

/// Returns the CPU time of all threads, including those that have ended, in ticks of 10 ms.
pub fn processor_time(process: &Process) -> Result<Duration> {
    let stat = process.stat()?;
    Ok(Duration::from_secs(stat.utime + stat.stime) / u32::try_from(procfs::ticks_per_second())?)
}

pub fn proportional_mib(process: &Process) -> Result<f64> {
    mib(process, "Pss")
}

fn mib(process: &Process, field: &str) -> Result<f64> {
    let sums = process.smaps_rollup()?.memory_map_rollup;
    let bytes = sums
        .iter()
        .find_map(|all| all.extension.map.get(field))
        .with_context(|| format!("it has no {field}"))?;
    Ok(*bytes as f64 / f64::from(1 << 20))
}
