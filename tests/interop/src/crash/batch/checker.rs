//! Checks the promises about submitted jobs. If the order of two times is uncertain, the checker
//! assumes the order that favours the daemon.

use std::collections::BTreeSet;

use hostler_core::JobState;

use super::evidence::{Ban, Listed, Order, Start, Submission};
use super::killer::{LAUNCH_KILLS, RUNNER_KILLS};
use crate::crash::checker::Rule;
use crate::crash::evidence::Evidence;

pub const RULES: [(&str, Rule); 7] = [
    ("submitted jobs ran through kills, with retries, dependencies and orders", idle),
    ("no attempt was started twice, or without being counted", started_twice),
    ("no acknowledged submission was lost, and none was queued twice", lost_submissions),
    ("no job started after its cancellation was acknowledged, or while it was held", banned_starts),
    ("no job started before its dependency was met", early_starts),
    ("every submitted job ended", unfinished),
    ("no failure reads as a success, and no exit code is wrong", wrong_results),
];

pub fn starts(evidence: &Evidence) -> impl Iterator<Item = (&Submission, &Start)> {
    evidence.submissions.iter().flat_map(|it| it.starts.iter().map(move |start| (it, start)))
}

fn listed(evidence: &Evidence) -> impl Iterator<Item = (&Submission, &Listed)> {
    evidence.submissions.iter().flat_map(|it| it.listed.iter().map(move |job| (it, job)))
}

fn attempt(start: &Start) -> String {
    format!("attempt {} of job {}", start.attempt, start.job)
}

/// This rule keeps a campaign in which nothing happened from passing.
pub fn idle(evidence: &Evidence) -> Vec<String> {
    let was_done = |what| evidence.done.get(what).is_some_and(|&count| count > 0);
    let mut bans = evidence.submissions.iter().flat_map(|it| &it.bans);
    let needs = [
        ("no job succeeded", listed(evidence).any(|(_, it)| it.state == JobState::Succeeded)),
        ("no job was retried", starts(evidence).any(|(_, start)| start.attempt > 1)),
        ("no job ran after another", starts(evidence).any(|(it, _)| it.dependency.is_some())),
        ("no job was held or cancelled", bans.any(|ban| !ban.jobs.is_empty())),
        ("no runner was killed", was_done(RUNNER_KILLS)),
        ("no process was killed while it became a job", was_done(LAUNCH_KILLS)),
    ];
    needs.into_iter().filter(|(_, met)| !met).map(|(lack, _)| lack.into()).collect()
}

fn started_twice(evidence: &Evidence) -> Vec<String> {
    let mut seen = BTreeSet::new();
    let violation = |(submission, start): (&Submission, &Start)| {
        let is_short = |job: &Listed| job.id == start.job && job.attempts < start.attempt;
        if seen.insert((start.job, start.attempt)) {
            let is_uncounted = submission.listed.iter().any(is_short);
            is_uncounted.then(|| format!("{} was not counted", attempt(start)))
        } else {
            Some(format!("{} was started again at {}", attempt(start), start.began))
        }
    };
    starts(evidence).filter_map(violation).collect()
}

/// A submission that was not acknowledged may be there or not, but never in part.
fn lost_submissions(evidence: &Evidence) -> Vec<String> {
    let violation = |it: &Submission| {
        let is_its = |job: &&Listed| it.id.is_none_or(|id| id == job.array.unwrap_or(job.id));
        let (found, own) = (it.listed.len(), it.listed.iter().filter(is_its).count());
        let never_arrived = it.id.is_none() && found == 0 && it.starts.is_empty();
        if !never_arrived && (found, own) != (it.jobs, it.jobs) {
            return Some(format!("{} had {} jobs, and has {own} of {found}", it.name, it.jobs));
        }
        let has_failed =
            |other: &Submission| other.listed.iter().any(|job| job.state != JobState::Succeeded);
        let is_unmet = it.dependency.is_some_and(|dependency| {
            dependency.needs_success && find(evidence, dependency.on).is_some_and(has_failed)
        });
        let cancelled = it.listed.iter().find(|job| job.state == JobState::Cancelled)?;
        let is_explained = it.may_be_cancelled || is_unmet;
        (!is_explained).then(|| format!("job {} was dropped: {}", cancelled.id, cancelled.reason))
    };
    evidence.submissions.iter().filter_map(violation).collect()
}

fn find(evidence: &Evidence, id: u64) -> Option<&Submission> {
    evidence.submissions.iter().find(|it| it.id == Some(id))
}

fn banned_starts(evidence: &Evidence) -> Vec<String> {
    let violation = |(submission, start): (&Submission, &Start)| {
        if submission.held_until.is_some_and(|resumed| start.began < resumed) {
            return Some(format!("{} started although it was submitted held", attempt(start)));
        }
        let forbids = |ban: &&Ban| {
            // A plain cancel also takes a job that has just been let in, and whose command may still
            // begin before the signal comes. The other orders name only jobs that were not running.
            let time = if ban.order == Order::Cancel { start.forked } else { start.began };
            ban.jobs.contains(&start.job)
                && ban.acknowledged < time
                && ban.lifted.is_none_or(|lifted| time < lifted)
        };
        let ban = submission.bans.iter().find(forbids)?;
        Some(format!("{} started after {:?} at {}", attempt(start), ban.order, ban.acknowledged))
    };
    starts(evidence).filter_map(violation).collect()
}

fn early_starts(evidence: &Evidence) -> Vec<String> {
    let violation = |(submission, start): (&Submission, &Start)| {
        let dependency = submission.dependency?;
        let other = find(evidence, dependency.on)?;
        let last_sign = |it: &Start| it.finish.map_or(it.began, |finish| finish.time);
        let had_ended = other.starts.iter().all(|it| last_sign(it) < start.began);
        let successes = other.starts.iter().filter(|it| it.finish.is_some_and(|it| it.code == 0));
        let has_succeeded = BTreeSet::from_iter(successes.map(|it| it.job)).len() == other.jobs;
        let was_met = had_ended && (has_succeeded || !dependency.needs_success);
        (!was_met).then(|| format!("{} did not wait for {}", attempt(start), dependency.on))
    };
    starts(evidence).filter_map(violation).collect()
}

fn unfinished(evidence: &Evidence) -> Vec<String> {
    let left = listed(evidence).filter(|(_, job)| !job.state.is_over());
    left.map(|(_, job)| format!("job {} is {:?}: {}", job.id, job.state, job.reason)).collect()
}

fn wrong_results(evidence: &Evidence) -> Vec<String> {
    let violation = |(submission, job): (&Submission, &Listed)| {
        let is_last = |it: &&Start| (it.job, it.attempt) == (job.id, job.attempts);
        let code = submission.starts.iter().find(is_last).and_then(|it| Some(it.finish?.code));
        let is_wrong = job.state == JobState::Succeeded && code != Some(0)
            || job.exit_code.zip(code).is_some_and(|(listed, noted)| listed != noted);
        let Listed { id, state, exit_code, .. } = job;
        is_wrong.then(|| format!("job {id} is {state:?} with {exit_code:?}, but noted {code:?}"))
    };
    listed(evidence).filter_map(violation).collect()
}

#[cfg(test)]
mod tests {
    use JobState::*;

    use super::super::evidence::{Dependency, Finish};
    use super::*;
    use crate::crash::evidence::Time;

    const NONE: [usize; 0] = [];

    fn start(job: u64, attempt: u32, began: Time, code: u8) -> Start {
        let finish = Some(Finish { time: began + 10, code });
        let (restarts, forked) = (attempt - 1, began - 5);
        Start { job, lease: 0, attempt, restarts, pid: 0, forked, began, finish }
    }

    fn submission(id: u64, state: JobState, starts: Vec<Start>) -> Submission {
        let (name, reason, attempts) = (id.to_string(), String::new(), starts.len() as u32);
        let exit_code = starts.last().and_then(|it| Some(it.finish?.code));
        let (array, preemptions) = (None, 0);
        let listed =
            vec![Listed { id, name, array, state, reason, attempts, preemptions, exit_code }];
        Submission { jobs: 1, id: Some(id), starts, listed, ..Submission::default() }
    }

    fn ban(order: Order, job: u64, acknowledged: Time, lifted: Option<Time>) -> Ban {
        Ban { order, jobs: [job].into(), acknowledged, lifted }
    }

    /// Returns the indexes in `RULES` of the rules that a sound campaign breaks after this change.
    /// Job 1 succeeds at its second attempt, job 2 runs after it, and job 3 is cancelled.
    fn broken(change: impl FnOnce(&mut Vec<Submission>)) -> Vec<usize> {
        let mut submissions = vec![
            submission(1, Succeeded, vec![start(1, 1, 10, 3), start(1, 2, 30, 0)]),
            Submission {
                dependency: Some(Dependency { on: 1, needs_success: true }),
                ..submission(2, Failed, vec![start(2, 1, 50, 4)])
            },
            Submission {
                may_be_cancelled: true,
                bans: vec![ban(Order::Cancel, 3, 70, None)],
                ..submission(3, Cancelled, Vec::new())
            },
        ];
        change(&mut submissions);
        let done = [RUNNER_KILLS, LAUNCH_KILLS].map(|what| (what.into(), 1)).into();
        let evidence = Evidence { submissions, done, ..Evidence::default() };
        (0..RULES.len()).filter(|&at| !RULES[at].1(&evidence).is_empty()).collect()
    }

    #[test]
    fn sound_campaign_passes_and_an_empty_one_does_not() {
        assert_eq!(broken(|_| {}), NONE);
        assert_eq!(broken(Vec::clear), [0]);
    }

    #[test]
    fn attempt_that_is_repeated_or_not_counted_is_found() {
        assert_eq!(broken(|it| it[1].starts.push(start(2, 1, 80, 4))), [1]);
        assert_eq!(broken(|it| it[1].starts.push(start(2, 2, 80, 4))), [1]);
    }

    #[test]
    fn submission_that_is_lost_doubled_or_dropped_is_found() {
        assert_eq!(broken(|it| it[2].listed.clear()), [2]);
        assert_eq!(broken(|it| it[2].listed.extend(submission(4, Failed, vec![]).listed)), [2]);
        assert_eq!(broken(|it| it[2].listed[0].id = 4), [2]);
        assert_eq!(broken(|it| it[2].may_be_cancelled = false), [2]);
        assert_eq!(broken(|it| it[1].listed[0].state = Cancelled), [2]);
        assert_eq!(broken(|it| it.push(Submission { jobs: 1, ..Submission::default() })), NONE);
    }

    #[test]
    fn start_that_an_order_forbids_is_found() {
        // Job 2 is forked at 45, and its command begins at 50.
        let after = |order, time, lifted| broken(|it| it[1].bans.push(ban(order, 2, time, lifted)));
        assert_eq!(after(Order::Cancel, 44, None), [3]);
        assert_eq!(after(Order::Cancel, 46, None), NONE);
        assert_eq!(after(Order::CancelWaiting, 46, None), [3]);
        assert_eq!(after(Order::Hold, 46, Some(51)), [3]);
        assert_eq!(after(Order::Hold, 46, Some(49)), NONE);
        assert_eq!(broken(|it| it[1].held_until = Some(51)), [3]);
    }

    #[test]
    fn start_before_a_dependency_or_after_its_failure_is_found() {
        assert_eq!(broken(|it| it[1].starts[0].began = 35), [4]);
        let after_failure = |needs_success| {
            let dependency = Some(Dependency { on: 2, needs_success });
            let job = submission(4, Succeeded, vec![start(4, 1, 90, 0)]);
            broken(|it| it.push(Submission { dependency, ..job }))
        };
        assert_eq!(after_failure(true), [4]);
        assert_eq!(after_failure(false), NONE);
    }

    #[test]
    fn job_that_is_stuck_or_has_the_wrong_result_is_found() {
        assert_eq!(broken(|it| it[2].listed[0].state = Waiting), [5]);
        assert_eq!(broken(|it| it[1].listed[0].state = Succeeded), [6]);
        assert_eq!(broken(|it| it[2].listed[0].state = Succeeded), [6]);
        assert_eq!(broken(|it| it[1].listed[0].exit_code = Some(0)), [6]);
    }
}
