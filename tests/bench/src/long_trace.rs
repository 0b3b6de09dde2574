//! How a replay's time and memory grow with the length of the trace.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use serde_json::Value;

const MIB: [usize; 2] = [6, 60];
/// For each load, how many tasks arrive in a second. A task takes 1.9 GPUs for 2 s on average.
const LOADS: [(&str, usize); 2] = [("half loaded", 1), ("overloaded", 10)];
const GPUS: [u32; 8] = [1, 1, 1, 1, 1, 2, 4, 4];

pub fn run(hostler: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [trace, config, report] =
        ["trace.csv", "hostler.toml", "report.json"].map(|name| folder.path().join(name));
    fs::write(&config, "cache-dir = 'none'\n")?;
    for (load, rate) in LOADS {
        for mib in MIB {
            let tasks = write_trace(&trace, mib << 20, rate)?;
            let mut replay = Command::new(hostler);
            replay.args(["plugin", "replay", "--json", "--simulate", "dgx1-v100", "--config"]);
            replay.arg(&config).arg(&trace).stdout(File::create(&report)?);
            let (time, peak_kib) = measure(&mut replay)?;
            check(&fs::read(&report)?, tasks)?;
            let each = time / tasks as u32;
            let peak = peak_kib >> 10;
            println!(
                "{mib} MiB, {load}: {tasks} tasks in {time:.1?}, {each:.1?} each, peak {peak} MiB"
            );
        }
    }
    Ok(())
}

/// Returns the command's time, and the kernel's record of its peak resident memory in KiB.
fn measure(command: &mut Command) -> Result<(Duration, u64)> {
    let (started, mut child) = (Instant::now(), command.spawn()?);
    let (process, mut peak) = (Process::new(child.id().cast_signed())?, 0);
    loop {
        peak = process.status()?.vmhwm.unwrap_or(peak);
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "the replay failed");
            return Ok((started.elapsed(), peak));
        }
        sleep(Duration::from_millis(10));
    }
}

fn check(report: &[u8], tasks: usize) -> Result<()> {
    let report: Value = serde_json::from_slice(report)?;
    let runs = report["runs"].as_array().context("the report has no runs")?;
    let is_whole = |run: &Value| {
        let failures = ["ordering", "placement"].map(|policy| &run[policy]["failures"]);
        run["waits"]["jobs"] == tasks && failures.iter().all(|it| **it == 0)
    };
    ensure!(runs.len() == 4 && runs.iter().all(is_whole), "a task or a policy's call has failed");
    Ok(())
}

/// Writes short tasks of four users until the file has this size, and returns their number.
fn write_trace(path: &Path, bytes: usize, rate: usize) -> Result<usize> {
    let (mut file, mut random) = (BufWriter::new(File::create(path)?), fastrand::Rng::with_seed(1));
    writeln!(file, "user,num_gpu,gpu_milli,creation_time,scheduled_time,deletion_time")?;
    let (mut tasks, mut written) = (0, 0);
    while written < bytes {
        let (user, gpus) = (random.char('a'..='d'), GPUS[random.usize(..GPUS.len())]);
        let row = format!("{user},{gpus},1000,{},0,{}\n", tasks / rate, random.u8(1..=3));
        file.write_all(row.as_bytes())?;
        (tasks, written) = (tasks + 1, written + row.len());
    }
    file.flush()?;
    Ok(tasks)
}
