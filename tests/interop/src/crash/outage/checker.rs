//! Checks the promises about resets and partitions. The fake driver's notes say what was done to
//! which card, and the jobs' notes say who was on it.

use super::evidence::{Change, Kind, Task};
use crate::crash::checker::{Rule, leased, life};
use crate::crash::evidence::{Entry, Evidence, Fact, Time};
use crate::crash::units::{LAID_OUT, LOSABLE, ON_DEMAND, Unit, card_of, cards_of, overlap};

pub const RULES: [(&str, Rule); 5] = [
    ("cards were reset and repartitioned, and the daemon was killed meanwhile", idle),
    ("no card was reset, and no part made or removed, under a job", disturbed),
    ("every acknowledged reset and layout was carried out, and every fault was reset", lost_tasks),
    ("no reset was reported as done unless it had run to its end", false_successes),
    ("no card that needed a reset was leased before it had one", unreset_grants),
];

pub fn counts(evidence: &Evidence) -> [(usize, &'static str); 8] {
    let tasks = |test: fn(&Kind) -> bool| evidence.tasks.iter().filter(|it| test(&it.kind)).count();
    let on_parts = leased(evidence).filter(|(_, it)| cards_of(&it.gpus) != it.gpus).count();
    [
        (tasks(|it| *it == Kind::Reset), "acknowledged orders for a reset"),
        (tasks(|it| *it == Kind::Fault), "faults that were left to an automatic reset"),
        (kills_in_resets(evidence), "kills of the daemon in the middle of a reset"),
        (tasks(|it| matches!(it, Kind::Layout(_))), "acknowledged layouts"),
        (changes_of(evidence, LAID_OUT).count(), "changes of a card for its layout"),
        (changes_of(evidence, ON_DEMAND).count(), "changes of a card on demand"),
        (kills_in_changes(evidence), "kills of the daemon in the middle of a change"),
        (on_parts, "jobs that ran on a part"),
    ]
}

fn changes_of(evidence: &Evidence, card: Unit) -> impl Iterator<Item = &Change> {
    evidence.changes.iter().filter(move |it| card_of(it.unit) == card)
}

fn entries_of(evidence: &Evidence, card: Unit) -> impl DoubleEndedIterator<Item = &Entry> {
    evidence.history.iter().filter(move |it| it.gpus.iter().any(|&unit| card_of(unit) == card))
}

/// Counts the kills that came after the driver had begun something, and before the log told of its
/// end.
fn kills_within(
    evidence: &Evidence,
    starts: impl Iterator<Item = (Unit, Time)>,
    is_end: fn(&Fact) -> bool,
) -> usize {
    let ends = Vec::from_iter(evidence.history.iter().filter(|it| is_end(&it.fact)));
    let mut kills = Vec::from_iter(starts.filter_map(|(card, time)| {
        let kill = *evidence.kills.get(evidence.kills.partition_point(|&kill| kill < time))?;
        let is_its = |it: &&Entry| (time..kill).contains(&it.time) && it.gpus.contains(&card);
        (!ends.iter().any(is_its)).then_some(kill)
    }));
    kills.sort_unstable();
    kills.dedup();
    kills.len()
}

fn kills_in_resets(evidence: &Evidence) -> usize {
    let starts = evidence.resets.iter().map(|it| (it.card, it.began));
    kills_within(evidence, starts, |it| matches!(it, Fact::ResetDone | Fact::ResetDropped))
}

fn kills_in_changes(evidence: &Evidence) -> usize {
    let starts = evidence.changes.iter().map(|it| (card_of(it.unit), it.time));
    kills_within(evidence, starts, |it| *it == Fact::Repartitioned)
}

/// This rule keeps a campaign in which nothing happened from passing.
pub fn idle(evidence: &Evidence) -> Vec<String> {
    let none = counts(evidence).into_iter().filter(|&(count, _)| count == 0);
    none.map(|(_, what)| format!("there were no {what}")).collect()
}

fn disturbed(evidence: &Evidence) -> Vec<String> {
    let resets = evidence.resets.iter();
    let resets = resets.map(|it| ("reset", it.card, it.began, it.finished.unwrap_or(it.began)));
    let changes = evidence.changes.iter().map(|it| ("changed", it.unit, it.time, it.time));
    let jobs = Vec::from_iter(leased(evidence).filter_map(|(job, it)| Some((it, life(job)?))));
    let violation = |(what, unit, from, until): (&str, Unit, Time, Time)| {
        let (lease, _) = jobs.iter().find(|(lease, life)| {
            life.0 < until && from < life.1 && lease.gpus.iter().any(|&it| overlap(it, unit))
        })?;
        Some(format!("{unit} was {what} at {from}, while lease {} had {:?}", lease.id, lease.gpus))
    };
    resets.chain(changes).filter_map(violation).collect()
}

fn was_reset(evidence: &Evidence, card: Unit, from: Time, until: Time) -> bool {
    let mut ends = evidence.resets.iter().filter(|it| it.card == card).filter_map(|it| it.finished);
    ends.any(|end| (from..=until).contains(&end))
}

fn lost_tasks(evidence: &Evidence) -> Vec<String> {
    let is_lost = |task: &&Task| {
        let Some(done) = task.done else { return true };
        if task.kind != Kind::Reset {
            return false;
        }
        // An order joins a reset that is pending, whose step may be over already.
        let mut entries = entries_of(evidence, task.card).filter(|it| it.time <= done);
        let ordered = entries_of(evidence, task.card)
            .rfind(|it| it.fact == Fact::ResetOrdered && it.time <= task.acknowledged);
        let Some(ordered) = ordered else { return true };
        // No plugin can reach a card that is lost.
        let has_failed = LOSABLE.contains(&task.card)
            && entries.any(|it| it.fact == Fact::ResetDropped && ordered.time <= it.time);
        !has_failed && !was_reset(evidence, task.card, ordered.time, done)
    };
    evidence.tasks.iter().filter(is_lost).map(|task| format!("{task:?}")).collect()
}

fn false_successes(evidence: &Evidence) -> Vec<String> {
    let violation = |done: &Entry| {
        let card = card_of(*done.gpus.first()?);
        let ordered = entries_of(evidence, card)
            .rfind(|it| it.fact == Fact::ResetOrdered && it.time <= done.time);
        let has_run = ordered.is_some_and(|it| was_reset(evidence, card, it.time, done.time));
        (!has_run).then(|| format!("the reset of {card} was called done at {}", done.time))
    };
    let successes = evidence.history.iter().filter(|it| it.fact == Fact::ResetDone);
    successes.filter_map(violation).collect()
}

/// The card may be leased until a daemon has read the line that tells of its fault.
fn unreset_grants(evidence: &Evidence) -> Vec<String> {
    let violation = |task: &Task| {
        let during = task.given..task.done.unwrap_or(Time::MAX);
        let entries = entries_of(evidence, task.card).filter(|it| during.contains(&it.time));
        let mut faulty = entries.skip_while(|it| it.fact != Fact::NeedsReset);
        let grant = faulty.find(|it| it.fact == Fact::Granted)?;
        (!was_reset(evidence, task.card, task.given, grant.time))
            .then(|| format!("{grant:?} followed the fault at {}", task.given))
    };
    evidence.tasks.iter().filter(|it| it.kind == Kind::Fault).filter_map(violation).collect()
}

#[cfg(test)]
mod tests {
    use super::super::evidence::ResetRun;
    use super::*;
    use crate::crash::evidence::planted::{entry, job, seen};
    use crate::crash::units::part;

    const NONE: [usize; 0] = [];

    fn task(kind: Kind, card: Unit, given: Time, done: Time) -> Task {
        Task { kind, card, given, acknowledged: given + 5, done: Some(done) }
    }

    /// Returns the indexes in `RULES` of the rules that a sound campaign breaks after this change.
    /// Card 5 is reset on an order, in two runs, and card 4 after a fault. Then cards 6 and 7 get a
    /// half each.
    fn broken(change: impl FnOnce(&mut Evidence)) -> Vec<usize> {
        let run = |card, began, finished| ResetRun { card, began, finished };
        let mut evidence = Evidence {
            jobs: vec![job(1, 5, 1000, [0, 10]), job(2, part(7, 1), 1000, [320, 390])],
            tasks: vec![
                task(Kind::Reset, 5, 10, 60),
                task(Kind::Fault, 4, 100, 190),
                task(Kind::Layout("3g.40gb".into()), 6, 200, 290),
            ],
            resets: vec![run(5, 20, None), run(5, 40, Some(45)), run(4, 130, Some(140))],
            changes: vec![
                Change { unit: part(6, 1), time: 210 },
                Change { unit: part(7, 1), time: 300 },
            ],
            history: vec![
                entry(12, 0, [5], Fact::ResetOrdered),
                entry(50, 0, [5], Fact::ResetDone),
                entry(105, 8, [4], Fact::Granted),
                entry(110, 0, [4], Fact::NeedsReset),
                entry(120, 0, [4], Fact::ResetOrdered),
                entry(150, 0, [4], Fact::ResetDone),
                entry(160, 9, [4], Fact::Granted),
                entry(230, 0, [6], Fact::Repartitioned),
                entry(310, 0, [7], Fact::Repartitioned),
            ],
            kills: vec![30, 220],
            ..Evidence::default()
        };
        change(&mut evidence);
        (0..RULES.len()).filter(|&at| !RULES[at].1(&evidence).is_empty()).collect()
    }

    #[test]
    fn sound_campaign_passes_and_one_that_missed_something_does_not() {
        assert_eq!(broken(|_| {}), NONE);
        assert_eq!(broken(|it| *it = Evidence::default()), [0]);
        assert_eq!(broken(|it| it.kills = vec![55, 220]), [0]);
        assert_eq!(broken(|it| it.kills = vec![30, 240]), [0]);
        assert_eq!(broken(|it| it.changes.truncate(1)), [0]);
        assert_eq!(broken(|it| it.jobs.truncate(1)), [0]);
    }

    #[test]
    fn reset_or_change_under_a_job_is_found_but_not_one_beside_it() {
        assert_eq!(broken(|it| it.jobs[0].straggler.push(seen(21, []))), [1]);
        assert_eq!(broken(|it| it.jobs.push(job(3, part(4, 2), 1000, [135, 170]))), [1]);
        let changed = |unit| broken(|it| it.changes.push(Change { unit, time: 350 }));
        assert_eq!(changed(7), [1]);
        assert_eq!(changed(part(7, 1)), [1]);
        assert_eq!(changed(part(7, 4)), [1]);
        assert_eq!(changed(part(7, 2)), NONE);
    }

    #[test]
    fn order_that_is_forgotten_or_never_ends_is_found() {
        assert_eq!(broken(|it| it.tasks[1].done = None), [2]);
        assert_eq!(broken(|it| it.tasks[2].done = None), [2]);
        assert_eq!(broken(|it| it.tasks.push(task(Kind::Reset, 3, 400, 450))), [2]);
        let failed = |card| {
            broken(|it| {
                it.tasks.push(task(Kind::Reset, card, 400, 450));
                it.history.push(entry(402, 0, [card], Fact::ResetOrdered));
                it.history.push(entry(440, 0, [card], Fact::ResetDropped));
            })
        };
        assert_eq!(failed(5), [2]);
        assert_eq!(failed(0), NONE);
    }

    #[test]
    fn reset_that_was_cut_short_neither_counts_as_done_nor_ends_a_fault() {
        assert_eq!(broken(|it| it.resets[1].finished = None), [2, 3]);
        assert_eq!(broken(|it| it.resets[2].finished = None), [3, 4]);
        assert_eq!(broken(|it| it.history.insert(4, entry(115, 7, [4], Fact::Granted))), [4]);
        let on_part = entry(115, 7, [part(4, 1)], Fact::Granted);
        assert_eq!(broken(|it| it.history.insert(4, on_part)), [4]);
    }
}
