//! What a large array costs, and how fast empty jobs drain beside task-spooler and Slurm.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hostler_interop::checks::same;
use hostler_test_support::programs::output;
use procfs::process::Process;

use super::daemon::Daemon;
use super::footprint::proportional_mib;
use super::slurm::Slurm;
use super::times::Times;

const ARRAY: usize = 10_000;
const JOBS: usize = 1000;
/// How often Hostler and task-spooler each drain the jobs, in turn.
const ROUNDS: usize = 5;

/// The time to queue the jobs while none can start, and then the time until the last has ended.
struct Drain {
    queued: Duration,
    drained: Duration,
}

/// `slurm` is the folder of its packages.
pub async fn run(daemon: &Daemon, spooler: Option<&Path>, slurm: Option<&Path>) -> Result<()> {
    daemon.enforcing().await?;
    large_array(daemon).await?;
    let mut times: [[Times; 2]; 2] = Default::default();
    for _ in 0..ROUNDS {
        let drains = [Some(hostler(daemon)?), spooler.map(task_spooler).transpose()?];
        for (drain, [drained, in_all]) in drains.iter().flatten().zip(&mut times) {
            drained.add(drain.drained);
            in_all.add(drain.queued + drain.drained);
        }
        daemon.idle().await?;
    }
    let [[ours, ours_in_all], [theirs, theirs_in_all]] = &times;
    println!("{JOBS} jobs drain under Hostler: {ours}; with their submission: {ours_in_all}");
    if spooler.is_some() {
        println!("under task-spooler: {theirs}; with their submission: {theirs_in_all}");
        let (alone, in_all) = (theirs.ratio(ours), theirs_in_all.ratio(ours_in_all));
        println!("Hostler is {alone:.2} times as fast, and {in_all:.2} with the submission");
    }
    if let Some(slurm) = slurm {
        let Drain { queued, drained } = under_slurm(&Slurm::start(slurm)?)?;
        println!("under Slurm: {drained:.2?}; with their submission: {:.2?}", queued + drained);
        println!("Hostler is {:.1} times as fast", drained.div_duration_f64(ours.percentile(50)));
    }
    Ok(())
}

/// Runs `hostler` as a user whose files are in the daemon's folder.
fn client(daemon: &Daemon, line: &str) -> Result<String> {
    let mut command = daemon.hostler(&Vec::from_iter(line.split(' ')));
    command.env("XDG_STATE_HOME", daemon.path("home")).env("HOSTLER_LINGER", "no");
    output(command.current_dir(daemon.path("")))
}

async fn large_array(daemon: &Daemon) -> Result<()> {
    client(daemon, "reserve --gpus 8")?;
    let memory = |pid: i32| proportional_mib(&Process::new(pid)?);
    let before = memory(daemon.pid().cast_signed())?;
    let began = Instant::now();
    let array = client(daemon, &format!("submit --gpus 1 --array 1-{ARRAY} -- true"))?;
    let took = began.elapsed();
    let runner = daemon.client().runners().await?.pop().and_then(|runner| runner.pid);
    let after =
        memory(daemon.pid().cast_signed())? + memory(runner.context("there is no runner")?)?;
    println!(
        "an array of {ARRAY} is submitted in {took:.2?}, and adds {:.1} MiB PSS with its runner",
        after - before
    );
    let began = Instant::now();
    client(daemon, "jobs")?;
    let listed = began.elapsed();
    client(daemon, &format!("cancel {}", array.trim()))?;
    println!("it is listed in {listed:.2?}, and cancelled in {:.2?}", began.elapsed() - listed);
    client(daemon, "release 1")?;
    daemon.idle().await
}

fn hostler(daemon: &Daemon) -> Result<Drain> {
    let began = Instant::now();
    let array =
        client(daemon, &format!("submit --hold --gpus 1 --array 1-{JOBS} -o out/%j -- true"))?;
    let queued = began.elapsed();
    client(daemon, &format!("resume {}", array.trim()))?;
    // This fails unless every job has succeeded.
    client(daemon, &format!("wait {}", array.trim()))?;
    Ok(Drain { queued, drained: began.elapsed() - queued })
}

/// Its queue holds fewer than a thousand jobs, so it gets them in two halves, whose times are added.
fn task_spooler(program: &Path) -> Result<Drain> {
    let folder = tempfile::tempdir_in("/var/tmp")?;
    let spooler = |arguments: &[&str]| {
        let mut command = Command::new(program);
        command.args(arguments).env("TS_SOCKET", folder.path().join("socket"));
        command.env("TMPDIR", folder.path()).env("TS_SLOTS", "8").current_dir(&folder);
        command
    };
    // A job's process keeps a pipe open until the job has run, so its output is not read.
    let call = |arguments: &[&str]| -> Result<()> {
        ensure!(
            spooler(arguments).stdout(Stdio::null()).status()?.success(),
            "{arguments:?} failed"
        );
        Ok(())
    };
    output(Command::new("mkfifo").arg(folder.path().join("gate")))?;
    let mut total = Drain { queued: Duration::ZERO, drained: Duration::ZERO };
    for _ in 0..2 {
        call(&["-N", "8", "cat", "gate"])?;
        let began = Instant::now();
        (0..JOBS / 2).try_for_each(|_| call(&["true"]))?;
        let queued = began.elapsed();
        fs::write(folder.path().join("gate"), "")?;
        call(&["-w"])?;
        total.drained += began.elapsed() - queued;
        total.queued += queued;
        std::thread::sleep(Duration::from_millis(200));
        let finished = output(&mut spooler(&["-l"]))?.matches("finished").count();
        same("task-spooler's finished jobs", finished, JOBS / 2 + 1)?;
        call(&["-C"])?;
    }
    call(&["-K"]).map(|()| total)
}

fn under_slurm(slurm: &Slurm) -> Result<Drain> {
    slurm.run(&["mkdir", "/run/out"])?;
    let began = Instant::now();
    let submit = format!(
        "sbatch --parsable --hold --gres=gpu:1 --array=1-{JOBS} -o /run/out/%a --wrap true"
    );
    let array = slurm.run(&Vec::from_iter(submit.split(' ')))?;
    let queued = began.elapsed();
    slurm.run(&["scontrol", "release", array.trim()])?;
    while !slurm.run(&["squeue", "--noheader"])?.is_empty() {
        std::thread::sleep(Duration::from_millis(500));
    }
    let drained = began.elapsed() - queued;
    same("Slurm's jobs that ran", slurm.run(&["ls", "/run/out"])?.lines().count(), JOBS)?;
    Ok(Drain { queued, drained })
}
