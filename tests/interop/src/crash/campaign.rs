//! Runs the campaign: users keep the node busy while faults are injected at random moments.

use std::fs;
use std::sync::atomic::AtomicU32;
use std::thread::{self, ScopedJoinHandle, sleep};
use std::time::Duration;

use anyhow::{Result, anyhow};
use fastrand::Rng;

use super::batch::killer::{self, LAUNCH_KILLS, RUNNER_KILLS};
use super::batch::users as submitters;
use super::booking::users::{self as bookers, BOOKERS};
use super::evidence::Evidence;
use super::history::History;
use super::kills::Killer;
use super::node::Node;
use super::outage::driver;
use super::outage::operators::Operator;
use super::patience::{begin_kills, end_kills, kills_go_on};
use super::report::RULES;
use super::users::{Attempt, Role, USERS, login};
use super::{EVIDENCE, HOME, STOP, witness};

/// These are enough jobs that some always wait.
const JOBS_AT_ONCE: [Role; 8] = {
    use Role::*;
    [Ordinary, Ordinary, Ordinary, Ordinary, Ordinary, Ordinary, OnPart, Urgent]
};
/// A short campaign can leave something untried by chance, so it goes on for some more rounds before
/// that counts as a failure.
const EXTRA_ROUNDS: u32 = 8;
const EXTRA_KILLS: u32 = 15;

fn is_stopped() -> bool {
    fs::exists(STOP).unwrap_or(false)
}

pub fn run(kills: u32, seed: u64) -> Result<()> {
    let (mut node, mut rng) = (Node::make()?, Rng::with_seed(seed));
    node.warm_up()?;
    let history = History::follow()?;
    let mut outsider = login(USERS[0], "harness crash witness outsider").spawn()?;

    let mut evidence = Evidence::default();
    let mut play = || -> Result<()> {
        for round in 0..=EXTRA_ROUNDS {
            let kills = if round == 0 { kills } else { EXTRA_KILLS };
            run_round(round, kills, &mut node, &history, &mut rng, &mut evidence)?;
            let missed = RULES.map(|group| group[0].1(&evidence)).concat();
            if missed.is_empty() || !evidence.leaks.is_empty() || is_stopped() {
                break;
            }
            println!("after {} kills, {}", evidence.kills.len(), missed.join(", and "));
        }
        Ok(())
    };
    let played = play();
    outsider.kill()?;
    outsider.wait()?;
    fs::write(format!("{HOME}/{EVIDENCE}"), serde_json::to_vec(&evidence)?)?;
    played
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
    begin_kills();
    let task_ages = &[AtomicU32::new(0), AtomicU32::new(0)];
    let (attempts, mut submissions, bookings, tasks, killed) = thread::scope(|scope| {
        let users = Vec::from_iter((0..JOBS_AT_ONCE.len()).map(|slot| {
            let rng = rng.fork();
            scope.spawn(move || run_jobs(round, slot, rng))
        }));
        let submitters = USERS.map(|user| {
            let rng = rng.fork();
            scope.spawn(move || submitters::run(user, round, rng))
        });
        let bookers = BOOKERS.map(|user| {
            let rng = rng.fork();
            scope.spawn(move || bookers::run(user, rng))
        });
        let [first, second] = task_ages.each_ref().map(|kills| Operator { kills });
        let [for_resets, for_layouts, for_killer] = [(); 3].map(|()| rng.fork());
        let operators = [
            scope.spawn(move || first.reset_cards(round, for_resets)),
            scope.spawn(move || second.lay_out_card(for_layouts)),
        ];
        let killer = scope.spawn(move || killer::run(for_killer));
        let mut daemons = Killer { node, history, rng: rng.fork(), evidence, task_ages };
        let injected = (1..=kills).take_while(|_| !is_stopped()).try_for_each(|kill| {
            if kill % 100 == 0 {
                println!("kill {kill} of {kills}");
            }
            daemons.kill_and_restart()
        });
        end_kills();
        let cleared = injected.and_then(|()| node.leases()).and_then(|_| node.clear_faults());
        cleared.and_then(|()| {
            let (attempts, submissions) = (joined(users)?, joined(submitters)?);
            Ok((attempts, submissions, joined(bookers)?, joined(operators)?, result_of(killer)?))
        })
    })?;

    submitters::finish(&mut submissions)?;
    *evidence.done.entry(RUNNER_KILLS.into()).or_default() += killed.runners;
    *evidence.done.entry(LAUNCH_KILLS.into()).or_default() += killed.launches.len() as u32;
    evidence.leaks = node.leaks();
    evidence.history = history.entries()?;
    evidence.outsider = witness::observations("outsider")?;
    (evidence.resets, evidence.changes) = (driver::resets()?, driver::changes()?);
    evidence.tasks.extend(tasks);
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

/// The users take the slot of the urgent jobs in turn.
fn run_jobs(round: u32, slot: usize, mut rng: Rng) -> Result<Vec<Attempt>> {
    let mut attempts = Vec::new();
    while kills_go_on() {
        let name = format!("job-{slot}-{round}-{}", attempts.len());
        let role = JOBS_AT_ONCE[slot];
        let is_urgent = role == Role::Urgent;
        let user = USERS[if is_urgent { attempts.len() } else { slot } % USERS.len()];
        let attempt = Attempt::make(user, name, role, &mut rng)?;
        if role == Role::OnPart {
            // Meanwhile a job may need the card whole.
            pause(&mut rng, 1500);
        } else if attempt.was_refused() || is_urgent {
            pause(&mut rng, 300);
        }
        attempts.push(attempt);
    }
    Ok(attempts)
}
