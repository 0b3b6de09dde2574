//! Checks a campaign's evidence against Hostler's promises. If the order of two times is uncertain,
//! the checker assumes the order that favours the daemon.

use std::collections::BTreeSet;

use super::evidence::{Evidence, Job, Lease, Listing, Observation, Outcome, Time};
use super::units::{Gpus, card_of, overlap};

/// A rule returns one sentence for each violation.
pub type Rule = fn(&Evidence) -> Vec<String>;

pub const RULES: [(&str, Rule); 7] = [
    ("the jobs ran through kills, waited and left stragglers", idle),
    ("no device, nor a card and its part, had two owners, and no share was overbooked", overbooked),
    ("nobody opened a device that was not theirs", foreign_opens),
    ("no lease's number was given twice", numbered_twice),
    ("every job kept its devices and its lease until it ended", lost_leases),
    ("every request that had been queued got its turn", lost_waiters),
    ("no lease, device, cgroup, pinned program, worker or runner was left", |it| it.leaks.clone()),
];

pub fn leased(evidence: &Evidence) -> impl Iterator<Item = (&Job, &Lease)> {
    evidence.jobs.iter().filter_map(|job| Some((job, job.lease.as_ref()?)))
}

fn notes(job: &Job) -> impl Iterator<Item = &Observation<Gpus>> + Clone {
    job.first.iter().chain(&job.straggler)
}

/// The interval during which at least one of the recording processes certainly ran.
fn span<'a>(notes: impl Iterator<Item = &'a Observation<Gpus>> + Clone) -> Option<(Time, Time)> {
    let (from, until) = (notes.clone().map(|it| it.until).min()?, notes.map(|it| it.from).max()?);
    (from < until).then_some((from, until))
}

/// The interval during which some process of a job certainly ran.
pub fn life(job: &Job) -> Option<(Time, Time)> {
    span(notes(job))
}

/// The listings that began and ended while the job's first process ran.
fn listings<'a>(evidence: &'a Evidence, job: &Job) -> impl Iterator<Item = &'a Listing> + use<'a> {
    let life = span(job.first.iter());
    let during =
        move |it: &&Listing| life.is_some_and(|(from, to)| from < it.from && it.until < to);
    evidence.listings.iter().filter(during)
}

/// This rule keeps a campaign in which nothing happened from passing.
pub fn idle(evidence: &Evidence) -> Vec<String> {
    let some = |test: &dyn Fn(&Job) -> bool| leased(evidence).any(|(job, _)| test(job));
    let needs = [
        ("no job was there for a listing", some(&|job| listings(evidence, job).count() > 0)),
        ("no job waited", some(&was_queued)),
        ("no job left a straggler", some(&|job| !job.straggler.is_empty())),
        ("the outsider tried nothing", !evidence.outsider.is_empty()),
    ];
    needs.into_iter().filter(|(_, met)| !met).map(|(lack, _)| lack.into()).collect()
}

/// A job owns its devices while any of its processes exists, whatever that process can open.
fn overbooked(evidence: &Evidence) -> Vec<String> {
    let mut changes = Vec::new();
    for (job, lease) in leased(evidence) {
        let Some((from, until)) = life(job) else {
            continue;
        };
        for &unit in &lease.gpus {
            let (card, owner) = (card_of(unit), (lease.id, unit, job.share));
            changes.extend([(card, from, true, owner), (card, until, false, owner)]);
        }
    }
    changes.sort_unstable();
    let (mut owners, mut violations) = (BTreeSet::new(), Vec::new());
    for (_, time, begins, owner @ (_, unit, _)) in changes {
        if !begins {
            owners.remove(&owner);
            continue;
        }
        owners.insert(owner);
        let rivals = owners.iter().filter(|it| overlap(it.1, unit));
        if rivals.clone().map(|it| it.2).sum::<u32>() > 1000 {
            let leases = Vec::from_iter(rivals.map(|it| it.0));
            violations.push(format!("leases {leases:?} had GPU {unit} at {time}"));
        }
    }
    violations
}

fn foreign_opens(evidence: &Evidence) -> Vec<String> {
    let tell =
        |who: &str, it: &Observation<Gpus>| format!("{who} opened {:?} at {}", it.what, it.from);
    let of_jobs = leased(evidence).filter_map(|(job, lease)| {
        let note = notes(job).find(|note| !note.what.is_subset(&lease.nodes()))?;
        Some(tell(&format!("lease {}, of {:?},", lease.id, lease.gpus), note))
    });
    let outsider = evidence.outsider.iter().find(|note| !note.what.is_empty());
    of_jobs.chain(outsider.map(|note| tell("the outsider", note))).collect()
}

fn numbered_twice(evidence: &Evidence) -> Vec<String> {
    let mut ids = BTreeSet::new();
    let repeated = leased(evidence).filter(|(_, lease)| !ids.insert(lease.id));
    repeated.map(|(_, lease)| format!("lease {} was given again", lease.id)).collect()
}

fn lost_leases(evidence: &Evidence) -> Vec<String> {
    let loss = |(job, lease): (&Job, &Lease)| {
        let denied = job.first.iter().find(|note| !lease.nodes().is_subset(&note.what));
        let unlisted = listings(evidence, job).find(|it| !it.what.contains(&lease.id));
        let how = match (job.outcome, denied, unlisted) {
            (_, _, Some(listing)) => format!("was not listed at {}", listing.from),
            (Outcome::Ended, ..) | (Outcome::Exited(Some(0)), None, _) => return None,
            (_, None, _) if job.terms.preemptible && job.was_preempted() => return None,
            (_, Some(note), _) => format!("opened only {:?} at {}", note.what, note.from),
            (outcome, ..) => format!("ended as {outcome:?}: {}", job.stderr),
        };
        Some(format!("lease {} ({}) {how}", lease.id, job.name))
    };
    leased(evidence).filter_map(loss).collect()
}

fn was_queued(job: &Job) -> bool {
    job.stderr.contains(" waits for ")
}

/// A request may be refused, as it is while there is no daemon, but not once it has been queued.
fn lost_waiters(evidence: &Evidence) -> Vec<String> {
    let excused = |job: &Job| match job.outcome {
        Outcome::Ended => true,
        // It had its turn, but lost it before its command began.
        _ if job.terms.preemptible && job.was_preempted() => true,
        Outcome::Exited(Some(125)) => !was_queued(job),
        _ => false,
    };
    let lost = evidence.jobs.iter().filter(|job| job.lease.is_none() && !excused(job));
    lost.map(|job| format!("{} ended as {:?}: {}", job.name, job.outcome, job.stderr)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crash::evidence::planted::{job, seen};
    use crate::crash::units::part;

    /// Returns the indexes in `RULES` of the rules that a sound campaign breaks after this change.
    fn broken(change: impl FnOnce(&mut Evidence)) -> Vec<usize> {
        let mut evidence = Evidence {
            jobs: vec![
                job(1, 0, 1000, [0, 90]),
                job(2, 0, 500, [100, 190]),
                job(3, 0, 500, [110, 180]),
            ],
            outsider: vec![seen(0, [])],
            listings: vec![seen(50, [1, 2])],
            ..Evidence::default()
        };
        change(&mut evidence);
        (0..RULES.len()).filter(|&at| !RULES[at].1(&evidence).is_empty()).collect()
    }

    #[test]
    fn sound_campaign_passes_and_an_empty_one_does_not() {
        assert_eq!(broken(|_| {}), [0; 0]);
        assert_eq!(broken(|it| it.jobs.clear()), [0]);
    }

    #[test]
    fn straggler_that_meets_the_next_owner_or_a_third_half_is_found() {
        assert_eq!(broken(|it| it.jobs[0].straggler.push(seen(105, []))), [1]);
        assert_eq!(broken(|it| it.jobs.push(job(4, 0, 500, [120, 130]))), [1]);
        assert_eq!(broken(|it| it.jobs.push(job(4, 1, 500, [120, 130]))), [0; 0]);
    }

    #[test]
    fn part_has_one_owner_with_its_card_and_the_parts_around_it() {
        let both = |a, b| {
            broken(|it| it.jobs.extend([job(4, a, 1000, [200, 290]), job(5, b, 500, [210, 220])]))
        };
        assert_eq!(both(part(7, 1), 7), [1]);
        assert_eq!(both(part(7, 3), part(7, 1)), [1]);
        assert_eq!(both(part(7, 3), part(7, 2)), [0; 0]);
        let mut prying = job(4, part(7, 1), 1000, [200, 290]);
        prying.first[1].what.insert(part(7, 2));
        assert_eq!(broken(|it| it.jobs.push(prying)), [2]);
    }

    #[test]
    fn device_that_opens_for_the_wrong_process_is_found() {
        assert_eq!(broken(|it| it.jobs[0].straggler.push(seen(96, [3]))), [2]);
        assert_eq!(broken(|it| it.outsider.push(seen(7, [3]))), [2]);
    }

    #[test]
    fn lease_that_is_forgotten_in_any_way_is_found() {
        assert_eq!(broken(|it| it.jobs.push(job(2, 5, 500, [300, 310]))), [3]);
        assert_eq!(broken(|it| it.listings.push(seen(150, [2]))), [4]);
        assert_eq!(broken(|it| it.jobs[0].first[1].what.clear()), [4]);
        assert_eq!(broken(|it| it.jobs[0].outcome = Outcome::Exited(None)), [4]);
        let refused =
            Job { lease: None, outcome: Outcome::Exited(Some(125)), ..job(4, 0, 0, [0, 0]) };
        assert_eq!(broken(|it| it.jobs.push(refused.clone())), [5]);
        assert_eq!(broken(|it| it.jobs.push(Job { stderr: String::new(), ..refused })), [0; 0]);
    }

    #[test]
    fn preemption_excuses_only_a_willing_jobs_end_and_not_the_loss_of_its_device() {
        let preempted = |preemptible, last_note: &[u32]| {
            broken(|it| {
                let job = &mut it.jobs[0];
                (job.terms.preemptible, job.signals) = (preemptible, vec![50]);
                job.first[1].what = last_note.iter().copied().collect();
                job.outcome = Outcome::Exited(None);
            })
        };
        assert_eq!(preempted(true, &[0]), [0; 0]);
        assert_eq!(preempted(false, &[0]), [4]);
        assert_eq!(preempted(true, &[]), [4]);
    }
}
