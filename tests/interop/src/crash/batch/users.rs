//! Users who submit jobs and arrays, make some depend on others, and hold or cancel some.

use std::collections::BTreeSet;
use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use hostler_api::ChangedJobs;
use hostler_test_support::programs::output;

use super::evidence::{Ban, Dependency, Listed, Order, Start, Submission};
use super::witness::{name_of, starts_of};
use crate::checks::{PATIENCE, eventually_within};
use crate::crash::campaign::pause;
use crate::crash::evidence::{Job, Outcome, Time, now};
use crate::crash::patience::{kills_go_on, patiently};
use crate::crash::terms;
use crate::crash::users::{REQUESTS, USERS, job_from_notes, login};

/// The exit code of `hostler wait` after its `--timeout`.
const STILL_WAITS: i32 = 75;
/// Asking more often would take CPU time from the daemon that is starting.
const RETRY: Duration = Duration::from_millis(200);

pub fn run(user: &str, round: u32, mut rng: Rng) -> Result<Vec<Submission>> {
    let mut submissions = Vec::<Submission>::new();
    while kills_go_on() {
        let last = submissions.last().and_then(|it| it.id);
        let name = format!("{user}-{round}-{}", submissions.len());
        submissions.push(submit(user, name, last, &mut rng)?);
        pause(&mut rng, 300);
        // This keeps the queue short, and starts the user's runner again if it has been killed.
        let Some(last) = last else { continue };
        for _ in 0..4 {
            let waited = login(user, &format!("hostler wait {last} --timeout 500ms")).output()?;
            if waited.status.code() != Some(STILL_WAITS) {
                break;
            }
        }
    }
    Ok(submissions)
}

fn submit(user: &str, name: String, last: Option<u64>, rng: &mut Rng) -> Result<Submission> {
    // The large requests are left to `hostler run`, which would otherwise seldom get a turn.
    let (gpus, share) = REQUESTS[rng.usize(..4)];
    let (jobs, retries, is_held) = (rng.usize(1..=4), rng.u32(..3), rng.u8(..6) == 0);
    let (depends, needs_success) = (rng.bool(), rng.u8(..3) > 0);
    let dependency = if depends { last.map(|on| Dependency { on, needs_success }) } else { None };
    let mut flags = format!("--name {name} --gpus {gpus} --retries {retries} -o {}", log(&name));
    let terms::Choice { terms, flags: asked, reaction } =
        if rng.u8(..8) == 0 { terms::urgent(rng) } else { terms::ordinary(rng) };
    flags += &format!(" {asked}");
    if jobs > 1 {
        flags += &format!(" --array 1-{jobs}%{}", rng.usize(2..=jobs));
    }
    if let Some(Dependency { on, needs_success }) = dependency {
        flags += &format!(" {} {on}", if needs_success { "--after" } else { "--after-any" });
    }
    if is_held {
        flags += " --hold";
    }
    let straggler = if rng.u8(..5) == 0 { "--straggler" } else { "" };
    let longest = if terms.preemptible { 2500 } else { 300 };
    let (ms, codes) = (rng.u64(..longest), ["0", "0", "0,3", "0,0,4"][rng.usize(..4)]);
    let job =
        format!("harness crash submitted {name} --ms {ms} --codes {codes} {straggler} {reaction}");
    let printed = login(user, &format!("hostler submit {flags} -- {job}")).output()?.stdout;
    let id = String::from_utf8(printed)?.trim().parse().ok();
    let mut submission =
        Submission { name, jobs, share, terms, retries, id, dependency, ..Submission::default() };

    pause(rng, 300);
    let order = [Order::Cancel, Order::CancelWaiting, Order::Hold].get(rng.usize(..7)).copied();
    if let Some((id, order)) = id.zip(order) {
        submission.may_be_cancelled = order != Order::Hold;
        submission.bans.push(give(user, order, id)?);
    }
    if is_held || order == Some(Order::Hold) {
        pause(rng, 700);
        let lifted = resume(user, &submission.name)?;
        let holds = submission.bans.iter_mut().filter(|ban| ban.order == Order::Hold);
        holds.for_each(|ban| ban.lifted = Some(lifted));
        submission.held_until = is_held.then_some(lifted);
    }
    Ok(submission)
}

/// Repeats the order until a daemon acknowledges it.
fn give(user: &str, order: Order, id: u64) -> Result<Ban> {
    let command = match order {
        Order::Cancel => "cancel",
        Order::CancelWaiting => "cancel --waiting",
        Order::Hold => "hold",
    };
    let answer = ask(user, &format!("{command} {id}"))?;
    let jobs = serde_json::from_str::<ChangedJobs>(&answer)?.jobs.iter().map(|id| id.0).collect();
    Ok(Ban { order, jobs, acknowledged: now(), lifted: None })
}

/// It goes by the name, since a submission that was not acknowledged may be there all the same.
fn resume(user: &str, name: &str) -> Result<Time> {
    let began = now();
    ask(user, &format!("resume --name {name}")).map(|_| began)
}

fn ask(user: &str, words: &str) -> Result<String> {
    patiently(|| {
        let answer = output(&mut login(user, &format!("hostler {words} --json")));
        answer.inspect_err(|_| sleep(RETRY))
    })
}

fn log(submission: &str) -> String {
    format!("/tmp/{submission}.out")
}

/// Gives the jobs time to end, and then adds what they noted and what the daemon says of them.
pub fn finish(submissions: &mut [Submission]) -> Result<()> {
    let list = || -> Result<Vec<Listed>> {
        Ok(serde_json::from_str(&output(&mut login(USERS[0], "hostler jobs --all --json"))?)?)
    };
    // The checker names the jobs that have not ended.
    let _ = eventually_within(2 * PATIENCE, || {
        sleep(RETRY);
        USERS.iter().try_for_each(|user| output(&mut login(user, "hostler runner")).map(drop))?;
        ensure!(list()?.iter().all(|job| job.state.is_over()), "a job has not ended");
        Ok(())
    });
    let listed = list()?;
    for submission in submissions {
        submission.starts = starts_of(&submission.name)?;
        submission.listed =
            listed.iter().filter(|it| it.name == submission.name).cloned().collect();
    }
    Ok(())
}

/// Each attempt as a job, for the rules that hold for every job. `killed` has the campaign's victims.
pub fn attempts(submission: &Submission, killed: &BTreeSet<u32>) -> Result<Vec<Job>> {
    let attempt = |start: &Start| {
        let outcome = if submission.may_be_cancelled || killed.contains(&start.pid) {
            Outcome::Ended
        } else {
            // An attempt that fails on purpose has still run to its end.
            Outcome::Exited(start.finish.map(|_| 0))
        };
        let stderr = fs::read_to_string(log(&submission.name))?;
        let Submission { name, share, terms, .. } = submission;
        job_from_notes(name_of(name, start), *share, *terms, stderr, outcome)
    };
    submission.starts.iter().map(attempt).collect()
}
