//! Runs the campaign: users keep the node busy while faults are injected at random moments.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle, sleep};
use std::time::Duration;

use anyhow::{Result, anyhow};
use fastrand::Rng;
use hostler_test_support::fake_nvml::GPUS;

use super::batch::killer::{self, LAUNCH_KILLS, RUNNER_KILLS};
use super::batch::users as submitters;
use super::evidence::{Evidence, Observation};
use super::node::{Node, configure};
use super::users::{Attempt, USERS, login};
use super::{HOME, SWAPPED, witness};

/// This is enough jobs that some always wait.
const JOBS_AT_ONCE: usize = 7;

pub fn run(kills: u32, seed: u64) -> Result<()> {
    let (mut node, mut rng) = (Node::make()?, Rng::with_seed(seed));
    node.start()?;
    node.leases()?;
    let mut outsider = login(USERS[0], "harness crash witness outsider").spawn()?;

    let (mut evidence, over) = (Evidence::default(), &AtomicBool::new(false));
    let (attempts, submissions, killed) = thread::scope(|scope| {
        let users = Vec::from_iter((0..JOBS_AT_ONCE).map(|slot| {
            let rng = rng.fork();
            scope.spawn(move || run_jobs(slot, rng, over))
        }));
        let submitters = USERS.map(|user| {
            let rng = rng.fork();
            scope.spawn(move || submitters::run(user, rng, over))
        });
        let killers_rng = rng.fork();
        let killer = scope.spawn(move || killer::run(killers_rng, over));
        let injected = (1..=kills).try_for_each(|kill| {
            if kill % 100 == 0 {
                println!("# kill {kill} of {kills}");
            }
            kill_and_restart(&mut node, &mut rng, &mut evidence)
        });
        over.store(true, Ordering::Relaxed);
        let cleared = injected.and_then(|()| node.leases()).and_then(|_| node.clear_faults());
        cleared.and_then(|()| Ok((joined(users)?, joined(submitters)?, result_of(killer)?)))
    })?;

    evidence.submissions = submissions;
    submitters::finish(&mut evidence.submissions)?;
    evidence.done.insert(RUNNER_KILLS.into(), killed.runners);
    evidence.done.insert(LAUNCH_KILLS.into(), killed.launches.len() as u32);
    evidence.leaks = node.leaks();
    outsider.kill()?;
    outsider.wait()?;
    evidence.outsider = witness::read("outsider")?;
    evidence.jobs = attempts.into_iter().map(Attempt::with_notes).collect::<Result<_>>()?;
    for submission in &evidence.submissions {
        evidence.jobs.extend(submitters::attempts(submission, &killed.launches)?);
    }
    Ok(fs::write(format!("{HOME}/evidence.json"), serde_json::to_vec(&evidence)?)?)
}

fn result_of<T>(thread: ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a thread of the campaign panicked"))?
}

fn joined<'a, T>(
    threads: impl IntoIterator<Item = ScopedJoinHandle<'a, Result<Vec<T>>>>,
) -> Result<Vec<T>> {
    let lists = threads.into_iter().map(result_of).collect::<Result<Vec<_>>>()?;
    Ok(lists.into_iter().flatten().collect())
}

pub fn pause(rng: &mut Rng, longest_ms: u64) {
    sleep(Duration::from_micros(rng.u64(..longest_ms * 1000)));
}

fn run_jobs(slot: usize, mut rng: Rng, over: &AtomicBool) -> Result<Vec<Attempt>> {
    let mut attempts = Vec::new();
    while !over.load(Ordering::Relaxed) {
        let name = format!("job-{slot}-{}", attempts.len());
        let attempt = Attempt::make(USERS[slot % USERS.len()], name, &mut rng)?;
        if attempt.was_refused() {
            pause(&mut rng, 300);
        }
        attempts.push(attempt);
    }
    Ok(attempts)
}

/// Kills the daemon that has just been started, and starts the next.
fn kill_and_restart(node: &mut Node, rng: &mut Rng, evidence: &mut Evidence) -> Result<()> {
    let mut count = |what: &str| *evidence.done.entry(what.into()).or_default() += 1;
    if rng.u8(..5) == 0 {
        pause(rng, 150);
        count("kills of a daemon within 150 ms of its start");
    } else {
        node.leases()?;
        evidence.listings.push(Observation::of(|| node.leases())?);
        for _ in 0..rng.u8(..4) {
            pause(rng, 300);
            inject_fault(node, rng)?.map(&mut count);
        }
        pause(rng, 300);
        count("kills of a daemon that was answering");
    }
    node.kill()?;
    pause(rng, 50);
    node.start()
}

/// Returns the name under which the injected fault is counted.
fn inject_fault(node: &mut Node, rng: &mut Rng) -> Result<Option<&'static str>> {
    Ok(match rng.u8(..6) {
        0 | 1 => node.kill_worker()?.then_some("kills of the NVML worker"),
        2 => node.swap_plugin(rng.usize(..SWAPPED.len())).map(|()| Some("plugins swapped"))?,
        3 => configure(["topology", "spread"][rng.usize(..2)]).map(|()| Some("reloads"))?,
        4 => node.fail(rng.u32(..GPUS), rng.bool()).map(|()| Some("faults injected"))?,
        _ => node.clear_faults().map(|()| None)?,
    })
}
