//! Checks the promises about bookings. The event log says which devices were booked when, because a
//! booking may move. Its user's own notes say when it began.

use super::evidence::Booking;
use crate::crash::checker::{Rule, leased};
use crate::crash::evidence::{Entry, Evidence, Fact, SECOND, Time};

pub const RULES: [(&str, Rule); 4] = [
    ("bookings were made, and the daemon was killed before they began", idle),
    ("every acknowledged booking was listed until it was released", lost),
    ("every booking began, on its devices, and neither early nor late", mistimed),
    ("no job that cannot be preempted started and ran into a booking", encroached),
];

/// For how long daemons may be at work while a booking that nothing holds up does not begin.
const LATENESS: Time = 5 * SECOND;
/// A grant is logged a moment after it was decided.
const LOGGING: Time = SECOND / 2;

/// How slow the machine was around a booking: the longest that a new daemon took to answer. On a busy
/// machine everything else takes longer too.
fn slowness(evidence: &Evidence, booking: &Booking) -> Time {
    let (from, until) = (booking.acknowledged - 2 * LATENESS, booking.released + LATENESS);
    let near = evidence.listings.iter().filter(|it| from < it.until && it.from < until);
    near.map(|it| it.until - it.from).max().unwrap_or(0)
}

pub fn counts(evidence: &Evidence) -> [(usize, &'static str); 4] {
    let count =
        |test: &dyn Fn(&Booking) -> bool| evidence.bookings.iter().filter(|it| test(it)).count();
    [
        (evidence.bookings.len(), "acknowledged bookings"),
        (count(&|it| outlasted_a_kill(evidence, it)), "of them outlasted a kill before they began"),
        (count(&|it| !it.in_the_way.is_empty()), "of them were told of jobs in their way"),
        (count(&|it| placements(evidence, it).count() > 1), "of them moved to other devices"),
    ]
}

fn outlasted_a_kill(evidence: &Evidence, booking: &Booking) -> bool {
    let waiting = booking.acknowledged..booking.start;
    booking.beginning().is_some() && evidence.kills.iter().any(|kill| waiting.contains(kill))
}

/// Each entry that gave a booking its devices, with the entries during which it waited for those.
fn placements<'a>(
    evidence: &'a Evidence,
    booking: &Booking,
) -> impl Iterator<Item = (&'a Entry, &'a [Entry])> + use<'a> {
    let id = Some(booking.id);
    let entries = evidence.history.iter().enumerate();
    entries.filter(move |(_, it)| it.lease == id && it.fact == Fact::Booked).map(move |(at, it)| {
        let later = &evidence.history[at + 1..];
        (it, &later[..later.iter().position(|it| it.lease == id).unwrap_or(later.len())])
    })
}

/// This rule keeps a campaign in which nothing happened from passing.
pub fn idle(evidence: &Evidence) -> Vec<String> {
    let is_met = evidence.bookings.iter().any(|it| outlasted_a_kill(evidence, it));
    if is_met { Vec::new() } else { vec!["no booking outlasted a kill".into()] }
}

fn lost(evidence: &Evidence) -> Vec<String> {
    let violation = |booking: &Booking| {
        let listing = evidence.listings.iter().find(|it| {
            let is_during = booking.acknowledged < it.from && it.until < booking.released;
            is_during && !it.what.contains(&booking.id)
        })?;
        Some(format!("booking {} was not listed at {}", booking.id, listing.from))
    };
    evidence.bookings.iter().filter_map(violation).collect()
}

fn mistimed(evidence: &Evidence) -> Vec<String> {
    let violation = |booking: &Booking| {
        let how = match (booking.beginning(), placements(evidence, booking).last()) {
            (None, _) => "never began".into(),
            (_, None) => "is not in the event log".into(),
            _ if booking.opened[0].until < booking.start => "began early".into(),
            (Some(note), Some((entry, _))) if note.what != entry.gpus => {
                format!("had booked {:?}, and got {:?}", entry.gpus, note.what)
            }
            (Some(note), Some((entry, meanwhile))) => {
                let due = due(evidence, booking, entry, meanwhile);
                let late = evidence.time_at_work(due, note.from);
                (late > LATENESS + 3 * slowness(evidence, booking))
                    .then(|| format!("began after daemons had worked for {late} µs"))?
            }
        };
        Some(format!("booking {}, from {}, {how}", booking.id, booking.start))
    };
    evidence.bookings.iter().filter_map(violation).collect()
}

/// The time from which nothing excuses a delay. A booking may have to wait for a device that has
/// failed or is being reset or changed, and for the leases that it was told of. One that has moved may
/// have to wait for any earlier lease.
fn due(evidence: &Evidence, booking: &Booking, placed: &Entry, meanwhile: &[Entry]) -> Time {
    let has_moved = placements(evidence, booking).count() > 1;
    let is_in_the_way = |id| {
        let was_there = || evidence.grant_of(id).is_some_and(|it| it.time <= placed.time);
        booking.in_the_way.contains(&id) || (has_moved && was_there())
    };
    let on_its_gpus = meanwhile.iter().filter(|it| !it.gpus.is_disjoint(&placed.gpus));
    let mut failed = false;
    let excuses = on_its_gpus.filter(|it| match it.fact {
        Fact::Ended => it.lease.is_some_and(is_in_the_way),
        Fact::ResetDone | Fact::ResetDropped | Fact::Repartitioned => true,
        Fact::Failed | Fact::NeedsReset => !std::mem::replace(&mut failed, true),
        Fact::Usable => std::mem::take(&mut failed),
        _ => false,
    });
    excuses.map(|it| it.time).fold(booking.start.max(placed.time), Time::max)
}

/// A waiter that had been promised the devices before they were booked is no newcomer.
fn encroached(evidence: &Evidence) -> Vec<String> {
    let violation = |booking: &Booking, placed: &Entry, grant: &Entry| {
        let (job, lease) = leased(evidence).find(|(_, lease)| Some(lease.id) == grant.lease)?;
        let was_promised = evidence.history.iter().any(|it| {
            it.lease == grant.lease
                && matches!(it.fact, Fact::Preempts(_))
                && it.time <= placed.time
        });
        let latest = booking.start + LOGGING + slowness(evidence, booking);
        let fits = job.terms.limit.is_some_and(|it| grant.time + it <= latest);
        let (id, gpus) = (lease.id, &lease.gpus);
        (!job.terms.preemptible && !fits && !was_promised).then(|| {
            format!("lease {id} got {gpus:?} at {}, and booking {}", grant.time, booking.id)
        })
    };
    let mut violations = Vec::new();
    for booking in &evidence.bookings {
        for (placed, meanwhile) in placements(evidence, booking) {
            let grants = meanwhile.iter().filter(|it| it.fact == Fact::Granted);
            let grants = grants.filter(|it| !it.gpus.is_disjoint(&placed.gpus));
            violations.extend(grants.filter_map(|grant| violation(booking, placed, grant)));
        }
    }
    violations
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crash::evidence::planted::{entry, job, seen};
    use crate::crash::evidence::{Job, Terms};

    const NONE: [usize; 0] = [];
    const START: Time = 10 * SECOND;

    /// Returns the indexes in `RULES` of the rules that a sound campaign breaks after this change.
    /// Lease 1 books GPU 0, and the daemon is killed before that begins.
    fn broken(change: impl FnOnce(&mut Evidence)) -> Vec<usize> {
        let (opened, released) = (vec![seen(START + 5, [0])], 100 * SECOND);
        let booking = Booking { id: 1, count: 1, acknowledged: 20, ..Booking::default() };
        let mut evidence = Evidence {
            bookings: vec![Booking { start: START, opened, released, ..booking }],
            history: vec![entry(10, 1, [0], Fact::Booked), entry(START, 1, [0], Fact::Granted)],
            listings: vec![seen(0, []), seen(40, [1]), seen(released, [])],
            kills: vec![30],
            ..Evidence::default()
        };
        change(&mut evidence);
        (0..RULES.len()).filter(|&at| !RULES[at].1(&evidence).is_empty()).collect()
    }

    #[test]
    fn sound_campaign_passes_and_one_that_missed_something_does_not() {
        assert_eq!(broken(|_| {}), NONE);
        assert_eq!(broken(|it| it.bookings.clear()), [0]);
        assert_eq!(broken(|it| it.kills = vec![15, START + 1]), [0]);
    }

    #[test]
    fn booking_that_is_forgotten_or_begins_wrongly_is_found() {
        assert_eq!(broken(|it| it.listings[1].what.clear()), [1]);
        assert_eq!(broken(|it| it.bookings[0].opened.clear()), [0, 2]);
        assert_eq!(broken(|it| it.bookings[0].count = 2), [0, 2]);
        assert_eq!(broken(|it| it.history.clear()), [2]);
        assert_eq!(broken(|it| it.bookings[0].opened = vec![seen(START - 5, [0])]), [2]);
        assert_eq!(broken(|it| it.bookings[0].opened = vec![seen(START + 5, [1])]), [2]);
    }

    #[test]
    fn late_booking_is_found_unless_downtime_a_named_job_or_a_fault_explains_it() {
        const LATE: Time = START + 2 * LATENESS;
        let late = |entries: &[Entry], change: fn(&mut Evidence)| {
            broken(|it| {
                it.bookings[0].opened = vec![seen(LATE + 5, [0])];
                it.history.splice(1..1, entries.iter().cloned());
                change(it);
            })
        };
        assert_eq!(late(&[], |_| {}), [2]);
        assert_eq!(late(&[], |it| it.kills.push(START + SECOND)), NONE);
        assert_eq!(late(&[], |it| it.listings[1].until += SECOND), [2]);
        assert_eq!(late(&[], |it| it.listings[1].until += 2 * SECOND), NONE);
        let ended = [entry(LATE, 7, [0], Fact::Ended)];
        assert_eq!(late(&ended, |_| {}), [2]);
        assert_eq!(late(&ended, |it| it.bookings[0].in_the_way = [7].into()), NONE);
        let fault = [entry(50, 0, [0], Fact::Failed), entry(LATE, 0, [0], Fact::Usable)];
        assert_eq!(late(&fault, |_| {}), NONE);
        assert_eq!(late(&fault[1..], |_| {}), [2]);
        assert_eq!(late(&[entry(LATE, 0, [0], Fact::ResetDone)], |_| {}), NONE);
        assert_eq!(late(&[entry(LATE, 0, [1], Fact::ResetDone)], |_| {}), [2]);
    }

    #[test]
    fn job_that_runs_into_a_booking_is_found_unless_it_can_be_preempted() {
        let after = |earlier: Option<Entry>, gpu, preemptible, limit| {
            broken(|it| {
                it.history.insert(1, entry(SECOND, 2, [gpu], Fact::Granted));
                it.history.splice(0..0, earlier);
                let terms = Terms { preemptible, limit };
                it.jobs.push(Job { terms, ..job(2, gpu, 500, [SECOND, 2 * SECOND]) });
            })
        };
        assert_eq!(after(None, 0, false, None), [3]);
        assert_eq!(after(None, 0, false, Some(START)), [3]);
        assert_eq!(after(None, 0, false, Some(START - SECOND)), NONE);
        assert_eq!(after(None, 0, true, None), NONE);
        assert_eq!(after(None, 1, false, None), NONE);
        assert_eq!(after(Some(entry(5, 2, [0], Fact::Preempts([].into()))), 0, false, None), NONE);
    }
}
