//! Keeps one daemon under mixed load for a long time, and fails if anything that it holds grows.
//!
//! It runs in private namespaces, so the daemon has its default folders and its default fence.

mod gauges;
mod load;
mod node;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hostler_interop::checks::eventually;
use hostler_interop::guest::Guest;
use hostler_test_support::fake_nvml::FakeNvml;
use hostler_test_support::workspace;

use gauges::{GAUGES, Sample};
use load::{ACTIVITIES, Tally};
use node::{HOME, Node, SWAPPED};

/// The first period is the warm-up. Growth is the last period's lowest sample less the second's median,
/// because a busy machine raises the peaks, and only a leak raises the floor.
const PERIODS: u32 = 6;
const SAMPLES_PER_PERIOD: u32 = 25;

pub fn run(hostler: &Path, minutes: u32) -> Result<()> {
    hostler_interop::require(&[("/usr/bin/cc", "gcc"), ("/usr/sbin/useradd", "passwd")])?;
    let guest = Guest::new(hostler)?;
    guest.boot_idle()?;
    let files = tempfile::tempdir()?;
    FakeNvml(files.path()).compile()?;
    for file in SWAPPED {
        std::fs::copy(workspace().join("plugins/dist").join(file), files.path().join(file))?;
    }
    guest.copy_folder(files.path(), HOME)?;
    let line = format!("harness soak-inside {minutes}");
    if !guest.follow(HOME, &line, |output| print!("{output}"))? {
        eprintln!("{}", guest.sh(&format!("grep -v INFO {HOME}/daemon.log | tail -n 20"))?);
        anyhow::bail!("the soak has failed");
    }
    Ok(())
}

pub fn run_inside(minutes: u32) -> Result<()> {
    let period = Duration::from_secs(60) * minutes / PERIODS;
    // The history reaches its full length early in the warm-up.
    let node = &Node::start(period / 3)?;
    let (before, began, spent) = (Sample::take(node)?, Instant::now(), node.processor_time()?);

    let over = &AtomicBool::new(false);
    let (periods, tallies) = thread::scope(|scope| {
        let threads = ACTIVITIES.each_ref().map(|it| scope.spawn(move || it.repeat(over)));
        let periods = Result::<Vec<_>>::from_iter((1..=PERIODS).map(|number| {
            let samples = watch(node, period);
            println!("# period {number} of {PERIODS} is over");
            samples
        }));
        over.store(true, Relaxed);
        (periods, threads.map(|thread| thread.join().ok()))
    });
    let cores = (node.processor_time()? - spent).div_duration_f64(began.elapsed());
    let tallies = Option::<Vec<Tally>>::from_iter(tallies).context("an activity panicked")?;
    let periods = periods?;
    let medians = Vec::from_iter(periods.iter().map(|samples| Sample::median(samples)));

    // The last connections and cgroups take a moment to go.
    let mut after = before;
    let left = eventually(|| {
        sleep(Duration::from_secs(1));
        after = Sample::take(node)?;
        let left = after.left_since(&before);
        ensure!(left.is_empty(), "the idle daemon has more than before: {}", left.join(", "));
        Ok(())
    });

    let mut failures = Vec::from_iter(left.err().map(|error| error.root_cause().to_string()));
    for (activity, tally) in ACTIVITIES.iter().zip(tallies) {
        println!("{:>8} {}", tally.done, activity.name);
        if tally.failed > 0 {
            println!("{:>8} more failed, the last with {}", tally.failed, tally.last_error);
        }
        failures.extend(tally.is_short().then(|| format!("too many {} failed", activity.name)));
    }
    println!("the daemon and its load took {cores:.2} of a core");
    print_table(&before, &medians, &after);
    failures.extend(Sample::lowest(&periods[periods.len() - 1]).grown_since(&medians[1]));
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    println!("nothing grew in {minutes} minutes");
    Ok(())
}

fn watch(node: &Node, period: Duration) -> Result<Vec<Sample>> {
    let began = Instant::now();
    let samples = (1..=SAMPLES_PER_PERIOD).map(|number| {
        sleep((period * number / SAMPLES_PER_PERIOD).saturating_sub(began.elapsed()));
        Sample::take(node)
    });
    samples.collect()
}

fn print_table(before: &Sample, periods: &[Sample], after: &Sample) {
    let titles = String::from_iter((2..=PERIODS).map(|number| format!("{number:>9}")));
    println!("{:<34}{:>9}{:>9}{titles}{:>9}", "median of each period", "idle", "warm-up", "idle");
    for (at, gauge) in GAUGES.iter().enumerate() {
        let samples = [before].into_iter().chain(periods).chain([after]);
        let values = String::from_iter(samples.map(|sample| format!("{:>9}", sample.0[at])));
        println!("{:<34}{values}", gauge.name);
    }
}
