//! Runs the campaign: users keep the node busy while faults are injected at random moments.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle, sleep};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use hostler_test_support::fake_nvml::GPUS;

use super::batch::killer::{self, LAUNCH_KILLS, RUNNER_KILLS};
use super::batch::users as submitters;
use super::booking::users::{self as bookers, BOOKERS};
use super::checker::Rule;
use super::evidence::{Evidence, Observation, now};
use super::history::History;
use super::node::{Node, configure};
use super::users::{Attempt, USERS, login};
use super::{HOME, SWAPPED, batch, booking, checker, preemption, witness};
use crate::checks::eventually_within;

/// This is enough jobs that some always wait.
const JOBS_AT_ONCE: usize = 7;
/// How long a kill waits for a preemption to fall into.
const AMBUSH: Duration = Duration::from_secs(1);
/// The rules that say what a campaign has failed to exercise. A short one can miss something by
/// chance, so it goes on for some more rounds before that counts as a failure.
const COVERAGE: [Rule; 4] =
    [checker::idle, batch::checker::idle, preemption::idle, booking::checker::idle];
const EXTRA_ROUNDS: u32 = 6;
const EXTRA_KILLS: u32 = 15;

pub fn run(kills: u32, seed: u64) -> Result<()> {
    let (mut node, mut rng) = (Node::make()?, Rng::with_seed(seed));
    node.start()?;
    node.warm_up()?;
    let history = History::follow()?;
    let mut outsider = login(USERS[0], "harness crash witness outsider").spawn()?;

    let mut evidence = Evidence::default();
    for round in 0..=EXTRA_ROUNDS {
        let kills = if round == 0 { kills } else { EXTRA_KILLS };
        run_round(round, kills, &mut node, &history, &mut rng, &mut evidence)?;
        let missed = COVERAGE.map(|rule| rule(&evidence)).concat();
        if missed.is_empty() || !evidence.leaks.is_empty() {
            break;
        }
        println!("# after {} kills, {}", evidence.kills.len(), missed.join(", and "));
    }
    outsider.kill()?;
    outsider.wait()?;
    Ok(fs::write(format!("{HOME}/evidence.json"), serde_json::to_vec(&evidence)?)?)
}

/// Keeps the node busy through these kills, lets all its work end, and adds to the evidence.
fn run_round(
    round: u32,
    kills: u32,
    node: &mut Node,
    history: &History,
    rng: &mut Rng,
    evidence: &mut Evidence,
) -> Result<()> {
    let over = &AtomicBool::new(false);
    let (attempts, mut submissions, bookings, killed) = thread::scope(|scope| {
        let users = Vec::from_iter((0..=JOBS_AT_ONCE).map(|slot| {
            let rng = rng.fork();
            scope.spawn(move || run_jobs(round, slot, rng, over))
        }));
        let submitters = USERS.map(|user| {
            let rng = rng.fork();
            scope.spawn(move || submitters::run(user, round, rng, over))
        });
        let bookers = BOOKERS.map(|user| {
            let rng = rng.fork();
            scope.spawn(move || bookers::run(user, rng, over))
        });
        let killers_rng = rng.fork();
        let killer = scope.spawn(move || killer::run(killers_rng, over));
        let injected = (1..=kills).try_for_each(|kill| {
            if kill % 100 == 0 {
                println!("# kill {kill} of {kills}");
            }
            kill_and_restart(node, history, rng, evidence)
        });
        over.store(true, Ordering::Relaxed);
        let cleared = injected.and_then(|()| node.leases()).and_then(|_| node.clear_faults());
        cleared.and_then(|()| {
            Ok((joined(users)?, joined(submitters)?, joined(bookers)?, result_of(killer)?))
        })
    })?;

    submitters::finish(&mut submissions)?;
    *evidence.done.entry(RUNNER_KILLS.into()).or_default() += killed.runners;
    *evidence.done.entry(LAUNCH_KILLS.into()).or_default() += killed.launches.len() as u32;
    evidence.leaks = node.leaks();
    evidence.history = history.entries()?;
    evidence.outsider = witness::read("outsider")?;
    for attempt in attempts {
        evidence.jobs.push(attempt.with_notes()?);
    }
    for submission in &submissions {
        evidence.jobs.extend(submitters::attempts(submission, &killed.launches)?);
    }
    evidence.jobs.extend(bookers::as_jobs(&bookings, evidence));
    evidence.submissions.extend(submissions);
    evidence.bookings.extend(bookings);
    Ok(())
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

/// The last slot is that of the urgent jobs, which the users take in turn.
fn run_jobs(round: u32, slot: usize, mut rng: Rng, over: &AtomicBool) -> Result<Vec<Attempt>> {
    let mut attempts = Vec::new();
    while !over.load(Ordering::Relaxed) {
        let name = format!("job-{slot}-{round}-{}", attempts.len());
        let is_urgent = slot == JOBS_AT_ONCE;
        let user = USERS[if is_urgent { attempts.len() } else { slot } % USERS.len()];
        let attempt = Attempt::make(user, name, is_urgent, &mut rng)?;
        if attempt.was_refused() || is_urgent {
            pause(&mut rng, 300);
        }
        attempts.push(attempt);
    }
    Ok(attempts)
}

/// Kills the daemon that has just been started, and starts the next.
fn kill_and_restart(
    node: &mut Node,
    history: &History,
    rng: &mut Rng,
    evidence: &mut Evidence,
) -> Result<()> {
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
        if rng.u8(..4) == 0 {
            let _ = eventually_within(AMBUSH, || {
                ensure!(history.is_preempting(), "no waiter is preempting");
                Ok(())
            });
        } else {
            pause(rng, 300);
        }
        count("kills of a daemon that was answering");
    }
    node.kill()?;
    evidence.kills.push(now());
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
