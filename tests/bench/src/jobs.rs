//! How long a confined job takes that does nothing, under Hostler and under Slurm.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hostler_interop::checks::same;
use hostler_test_support::programs::output;

use super::daemon::Daemon;
use super::slurm::Slurm;
use super::times::Times;

const JOBS: usize = 200;
const RUN: [&str; 4] = ["run", "--gpus", "1", "--"];
const SRUN: [&str; 2] = ["srun", "--gres=gpu:1"];
/// This command prints the result of opening each of its arguments.
const OPEN: [&str; 4] = ["sh", "-c", r#"LC_ALL=C cat "$@" 2>&1; true"#, "sh"];

/// `slurm` is the folder of its packages.
pub async fn run(daemon: &Daemon, slurm: Option<&Path>) -> Result<()> {
    let devices = daemon.ready().await?.devices;
    let nodes = devices.iter().filter_map(|device| Some(&device.nodes.first()?.path));
    is_confined(&output(daemon.hostler(&RUN).args(OPEN).args(nodes))?)
        .context("Hostler does not confine its job; run it as root")?;
    let slurm = slurm.map(Slurm::start).transpose()?;
    if let Some(slurm) = &slurm {
        let nodes = Slurm::nodes();
        let job = SRUN.into_iter().chain(OPEN).chain(nodes.iter().map(String::as_str));
        is_confined(&slurm.run(&Vec::from_iter(job))?).context("Slurm does not confine its job")?;
    }

    let (mut ours, mut theirs) = (Times::default(), Times::default());
    let mut following = Times::default();
    for _ in 0..JOBS {
        ours.add(stopwatch(daemon.hostler(&RUN).arg("true"))?);
        following.add(after_another(daemon)?);
        if let Some(slurm) = &slurm {
            let nanoseconds =
                slurm.run(&[&["harness", "stopwatch"], &SRUN[..], &["true"]].concat())?;
            theirs.add(Duration::from_nanos(nanoseconds.parse()?));
        }
    }
    println!("hostler {} true: {ours}", RUN.join(" "));
    println!("… right after another, when the kernel can skip its wait: {following}");
    if slurm.is_some() {
        println!("{} true: {theirs}", SRUN.join(" "));
        println!("Hostler's p50 is {:.3} of Slurm's", ours.ratio(&theirs));
    }
    daemon.idle().await
}

/// Times a job that starts just after another. That one runs on, so that its end takes no time.
fn after_another(daemon: &Daemon) -> Result<Duration> {
    let mut other = daemon.hostler(&RUN);
    let mut other = other.arg("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    other.stdin.as_mut().context("no pipe")?.write_all(b"\n")?;
    other.stdout.as_mut().context("no pipe")?.read_exact(&mut [0])?;
    let time = time_of(daemon.hostler(&RUN).arg("true"));
    // Waiting closes its input.
    other.wait()?;
    time
}

/// Measures the time from a program's start to its end.
pub fn stopwatch(program: &mut Command) -> Result<Duration> {
    let_cgroups_rest();
    time_of(program)
}

fn time_of(program: &mut Command) -> Result<Duration> {
    let began = Instant::now();
    ensure!(program.status()?.success(), "{program:?} failed");
    Ok(began.elapsed())
}

/// The kernel moves a process to a cgroup faster just after it has moved another.
pub fn let_cgroups_rest() {
    std::thread::sleep(Duration::from_millis(100));
}

/// The nodes have no driver, which the kernel finds out only after its device filter.
fn is_confined(complaints: &str) -> Result<()> {
    let count = |error| complaints.matches(error).count();
    let found = [count("No such device or address"), count("Operation not permitted")];
    same("the GPUs allowed and denied", found, [1, 7]).with_context(|| complaints.to_owned())
}
