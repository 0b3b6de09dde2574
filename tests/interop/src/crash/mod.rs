//! Several users run, submit and preempt jobs and book devices, while the daemon and their runners
//! are killed again and again. The jobs note when they start and what they can open, and a checker
//! judges their notes.

mod batch;
mod booking;
mod campaign;
mod checker;
mod evidence;
mod history;
mod node;
mod preemption;
mod terms;
mod users;
mod witness;

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use hostler_test_support::fake_nvml::FakeNvml;
use hostler_test_support::workspace;

use super::checks::Checks;
use super::guest::Guest;
use batch::evidence::Submission;
use evidence::{Evidence, Job, Outcome};

const NEEDS: [(&str, &str); 2] = [("/usr/bin/cc", "gcc"), ("/usr/sbin/useradd", "passwd")];
/// The folder, inside the namespaces, that holds all but the jobs' notes.
const HOME: &str = "/run/campaign";
/// The bundled plugins whose files are added to the plugin folder and removed again.
const SWAPPED: [&str; 2] = ["nvidia", "topology"];

#[derive(Args)]
pub struct Flags {
    /// How often the daemon is killed, or more often if that leaves something untried
    #[arg(long, default_value_t = 40)]
    kills: u32,
    /// Fixes what is done and the pauses, but not how the processes interleave
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(subcommand)]
    helper: Option<Helper>,
}

/// The helper processes that run inside the namespaces.
#[derive(Subcommand)]
enum Helper {
    #[command(hide = true)]
    Campaign,
    #[command(hide = true)]
    Witness(witness::Flags),
    #[command(hide = true)]
    Submitted(batch::witness::Flags),
}

pub fn run(flags: &Flags) -> Result<()> {
    match &flags.helper {
        Some(Helper::Campaign) => campaign::run(flags.kills, flags.seed),
        Some(Helper::Witness(flags)) => witness::run(flags).map(drop),
        Some(Helper::Submitted(flags)) => batch::witness::run(flags),
        None => judge(&gather(flags)?),
    }
}

fn gather(Flags { kills, seed, .. }: &Flags) -> Result<Evidence> {
    super::require(&NEEDS)?;
    let guest = Guest::new(&crate::hostler()?)?;
    guest.boot_idle()?;
    let files = tempfile::tempdir()?;
    FakeNvml(files.path()).compile()?;
    for file in SWAPPED.map(|name| format!("{name}.wasm")) {
        fs::copy(workspace().join("plugins/dist").join(&file), files.path().join(&file))?;
    }
    guest.copy_folder(files.path(), HOME)?;

    let campaign = format!("harness crash --kills {kills} --seed {seed} campaign");
    let start = format!("cd {HOME}; ({campaign}; echo $? >status) >output 2>&1 &");
    guest.sh(&start)?;
    let read = |name| fs::read_to_string(guest.path(&format!("{HOME}/{name}")));
    let mut shown = 0;
    let status = loop {
        let status = read("status").ok().filter(|status| !status.is_empty());
        let output = read("output").context("the namespaces have ended")?;
        print!("{}", &output[shown..]);
        shown = output.len();
        match status {
            Some(status) => break status,
            None => sleep(Duration::from_millis(250)),
        }
    };
    let log = workspace().join("target/crash.log");
    fs::write(&log, read("daemon.log")?)?;
    println!("# the daemons' log is {}", log.display());
    ensure!(status.trim() == "0", "the campaign did not get to its end");
    let evidence = read("evidence.json")?;
    fs::write(log.with_extension("json"), &evidence)?;
    println!("# the evidence is beside it, in crash.json");
    Ok(serde_json::from_str(&evidence)?)
}

fn judge(evidence: &Evidence) -> Result<()> {
    let is_booking = |job: &Job| {
        job.lease.as_ref().is_some_and(|lease| evidence.bookings.iter().any(|it| it.id == lease.id))
    };
    let jobs = Vec::from_iter(evidence.jobs.iter().filter(|job| !is_booking(job)));
    let ran = jobs.iter().filter(|job| job.lease.is_some()).count();
    let ended = jobs.iter().filter(|job| job.outcome == Outcome::Ended).count();
    println!(
        "# {} jobs, of which {ran} ran and {ended} were killed, released or out of time",
        jobs.len()
    );
    let submissions = &evidence.submissions;
    let count = |of: fn(&Submission) -> usize| submissions.iter().map(of).sum::<usize>();
    println!(
        "# {} of them were attempts of {} submitted jobs, from {} acknowledged submissions",
        count(|it| it.starts.len()),
        count(|it| it.listed.len()),
        count(|it| it.id.iter().count()),
    );
    println!("# {} acknowledged holds and cancellations", count(|it| it.bans.len()));
    for (what, count) in &evidence.done {
        println!("# {count} {what}");
    }
    let counts = preemption::counts(evidence).into_iter().chain(booking::checker::counts(evidence));
    counts.for_each(|(count, what)| println!("# {count} {what}"));
    let mut checks = Checks::default();
    let rules =
        [&checker::RULES[..], &batch::checker::RULES, &preemption::RULES, &booking::checker::RULES];
    for (claim, rule) in rules.concat() {
        checks.check(claim, || {
            let violations = rule(evidence);
            let first = &violations[..violations.len().min(5)];
            ensure!(violations.is_empty(), "{} times: {}", violations.len(), first.join("; "));
            Ok(())
        });
    }
    checks.finish()
}
