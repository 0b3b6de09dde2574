//! Checks the promises about preemption. The event log says which waiter was promised which devices.
//! The jobs' own notes say who was signalled, and who got those devices.

use std::collections::{BTreeMap, BTreeSet};

use hostler_core::JobState;

use super::batch::evidence::{Start, Submission};
use super::checker::{Rule, leased};
use super::evidence::{Entry, Evidence, Fact, Job, Lease, Nomination, SECOND, Time, nominations};
use super::outage::evidence::Kind;

pub const RULES: [(&str, Rule); 6] = [
    ("jobs of both kinds were preempted, and the daemon was killed meanwhile", idle),
    ("the event log has each job's grant once, with the devices that the job got", wrong_grants),
    ("no job was preempted or signalled without its consent", unwilling_victims),
    ("no job was preempted but for a stored nomination or a booking", needless_victims),
    ("the devices that a preemption freed went to its waiter, and to nobody else", diverted),
    ("every preempted submitted job ran again, with its restart count and its retries", not_rerun),
];

/// A victim's grace time and `leases.kill-after`. It is told this long before a booking begins.
const LEAD_TIME: Time = SECOND * 6 / 5;

pub fn counts(evidence: &Evidence) -> [(usize, &'static str); 5] {
    let victims = evidence.jobs.iter().filter(|job| job.was_preempted()).count();
    let served = nominations(&evidence.history).filter(|it| it.was_served()).count();
    [
        (nominations(&evidence.history).count(), "preemptions by a waiter"),
        (served, "of them ended with the grant of the promised devices"),
        (kills_within(evidence), "kills of the daemon between such a promise and its grant"),
        (victims, "jobs that were told of their preemption"),
        (reruns(evidence), "submitted attempts that followed a preempted one"),
    ]
}

fn kills_within(evidence: &Evidence) -> usize {
    let served = nominations(&evidence.history).filter(|it| it.was_served());
    let spans = Vec::from_iter(served.filter_map(|it| Some(it.entry.time..it.result?.time)));
    evidence.kills.iter().filter(|kill| spans.iter().any(|span| span.contains(kill))).count()
}

/// Each attempt that was told of its preemption.
fn preempted_starts(evidence: &Evidence) -> impl Iterator<Item = (&Submission, &Start)> {
    let victims = leased(evidence).filter(|(job, _)| job.was_preempted());
    let victims = BTreeSet::from_iter(victims.map(|(_, lease)| lease.id));
    super::batch::checker::starts(evidence).filter(move |(_, it)| victims.contains(&it.lease))
}

fn reruns(evidence: &Evidence) -> usize {
    let was_rerun = |(submission, start): &(&Submission, &Start)| {
        submission.starts.iter().any(|it| (it.job, it.attempt) == (start.job, start.attempt + 1))
    };
    preempted_starts(evidence).filter(was_rerun).count()
}

/// This rule keeps a campaign in which nothing happened from passing.
pub fn idle(evidence: &Evidence) -> Vec<String> {
    let victims = leased(evidence).filter(|(job, _)| job.was_preempted()).count();
    let needs = [
        ("no job of `hostler run` was preempted", victims > preempted_starts(evidence).count()),
        ("no submitted job ran again after a preemption", reruns(evidence) > 0),
        ("no job got its signal", evidence.jobs.iter().any(|job| !job.signals.is_empty())),
        ("no kill fell between a nomination and its grant", kills_within(evidence) > 0),
    ];
    needs.into_iter().filter(|(_, met)| !met).map(|(lack, _)| lack.into()).collect()
}

/// The other rules take the order of the grants from the log, so it has to be true.
fn wrong_grants(evidence: &Evidence) -> Vec<String> {
    let mut grants = BTreeMap::<_, Vec<_>>::new();
    for entry in evidence.history.iter().filter(|it| it.fact == Fact::Granted) {
        grants.entry(entry.lease).or_default().push(entry);
    }
    let violation = |(job, lease): (&Job, &Lease)| {
        let began = job.first.first().map_or(Time::MAX, |note| note.until);
        match grants.get(&Some(lease.id)).map(Vec::as_slice) {
            Some([grant]) if grant.gpus == lease.gpus && grant.time <= began => None,
            logged => Some(format!("lease {} got {:?}, not {logged:?}", lease.id, lease.gpus)),
        }
    };
    leased(evidence).filter_map(violation).collect()
}

/// A job that any other signal has ended is found by the rule about lost leases.
fn unwilling_victims(evidence: &Evidence) -> Vec<String> {
    let named = BTreeSet::from_iter(evidence.history.iter().flat_map(|it| match &it.fact {
        Fact::Preempts(victims) => victims.clone(),
        Fact::Preempted => BTreeSet::from_iter(it.lease),
        _ => BTreeSet::new(),
    }));
    let is_named = |job: &Job| job.lease.as_ref().is_some_and(|it| named.contains(&it.id));
    let unwilling = evidence.jobs.iter().filter(|job| !job.terms.preemptible);
    let victims = unwilling.filter(|job| job.was_preempted() || is_named(job));
    victims.map(|job| format!("{} was a victim: {}", job.name, job.stderr)).collect()
}

fn needless_victims(evidence: &Evidence) -> Vec<String> {
    let is_needless = |(job, lease): &(&Job, &Lease)| {
        // A victim without a signal of its own has noted no time.
        let told = job.signals.first().copied().unwrap_or(Time::MAX);
        let last_sign = job.first.last().map_or(Time::MAX, |note| note.until);
        let granted = evidence.grant_of(lease.id).map_or(last_sign, |it| it.time);
        let closed = evidence.end_of(lease.id).map_or(Time::MAX, |it| it.time);
        let mut earlier = evidence.history.iter().filter(|it| it.time <= told);
        !earlier.any(|entry| match &entry.fact {
            Fact::Preempts(victims) => victims.contains(&lease.id),
            Fact::Booked if !entry.gpus.is_disjoint(&lease.gpus) => {
                let booking = evidence.bookings.iter().find(|it| Some(it.id) == entry.lease);
                booking.is_some_and(|it| {
                    it.start - LEAD_TIME <= told.min(closed) && granted < it.released
                })
            }
            _ => false,
        })
    };
    let victims = leased(evidence).filter(|(job, _)| job.terms.preemptible && job.was_preempted());
    let needless = victims.filter(is_needless);
    needless
        .map(|(job, lease)| format!("lease {} went for nothing: {}", lease.id, job.stderr))
        .collect()
}

/// Whether an older booking had one of the devices. A waiter that is held up may run into that.
fn meets_older_booking(evidence: &Evidence, promise: &Entry, result: &Entry) -> bool {
    let mut pending = evidence.bookings.iter().filter(|it| promise.time < it.released);
    pending.any(|booking| {
        let entries = evidence.history.iter().filter(|it| it.lease == Some(booking.id));
        let mut placements = entries.filter(|it| it.fact == Fact::Booked && it.time <= result.time);
        placements.clone().any(|it| it.time <= promise.time)
            && placements.any(|it| !it.gpus.is_disjoint(&promise.gpus))
    })
}

/// Whether an operator's layout for one of the devices was pending.
fn meets_layout(evidence: &Evidence, promise: &Entry, result: &Entry) -> bool {
    let mut layouts = evidence.tasks.iter().filter(|it| matches!(it.kind, Kind::Layout(_)));
    layouts.any(|it| {
        promise.gpus.contains(&it.card)
            && it.given <= result.time
            && it.done.is_none_or(|done| promise.time <= done)
    })
}

/// A waiter loses its claim if it ends, if one of the devices fails or is to be reset or split, or to
/// an older booking. Any booking comes before it.
fn diverted(evidence: &Evidence) -> Vec<String> {
    let shares = BTreeMap::from_iter(leased(evidence).map(|(job, lease)| (lease.id, job.share)));
    let share = |lease: Option<u64>| shares.get(&lease?).copied();
    let takes_away = |it: &Fact| matches!(it, Fact::Failed | Fact::NeedsReset | Fact::ResetOrdered);
    let violation = |nomination: Nomination| {
        let Nomination { entry, meanwhile, result } = nomination;
        let waiter = format!("lease {}, which was promised {:?},", entry.lease?, entry.gpus);
        let Some(result) = result else {
            return Some(format!("{waiter} still waits"));
        };
        let mut on_its_gpus = meanwhile.iter().filter(|it| !it.gpus.is_disjoint(&entry.gpus));
        if result.fact == Fact::Ended
            || on_its_gpus.clone().any(|it| takes_away(&it.fact))
            || meets_layout(evidence, entry, result)
            || meets_older_booking(evidence, entry, result)
        {
            return None;
        }
        if !nomination.was_served() {
            return Some(format!("{waiter} went on with {result:?}"));
        }
        let intruder = on_its_gpus.find(|it| {
            let is_booking = evidence.bookings.iter().any(|booking| Some(booking.id) == it.lease);
            // Two halves fit on a device. A job that never ran may have been such a half.
            let both = share(it.lease).unwrap_or(500) + share(entry.lease).unwrap_or(500);
            it.fact == Fact::Granted && !is_booking && both > 1000
        })?;
        Some(format!("{waiter} was passed by lease {}", intruder.lease?))
    };
    nominations(&evidence.history).filter_map(violation).collect()
}

fn not_rerun(evidence: &Evidence) -> Vec<String> {
    let starts = super::batch::checker::starts(evidence);
    let miscounted = starts.filter(|(_, it)| it.restarts + 1 != it.attempt).map(|(_, it)| {
        format!("attempt {} of job {} had the restart count {}", it.attempt, it.job, it.restarts)
    });
    let mut preempted = BTreeMap::<_, (_, Vec<_>)>::new();
    for (submission, start) in preempted_starts(evidence) {
        preempted.entry(start.job).or_insert((submission, Vec::new())).1.push(start.attempt);
    }
    let violation = |(id, (submission, attempts)): (u64, (&Submission, Vec<u32>))| {
        let job = submission.listed.iter().find(|it| it.id == id)?;
        let own = job.attempts.saturating_sub(attempts.len() as u32);
        // An attempt that was killed before it could note anything has been counted all the same.
        let how = if submission.may_be_cancelled {
            return None;
        } else if attempts.contains(&job.attempts) {
            "did not run again"
        } else if (job.preemptions as usize) < attempts.len() {
            "is listed with too few preemptions"
        } else if job.state == JobState::Failed && own <= submission.retries {
            "has paid for that with a retry"
        } else {
            return None;
        };
        Some(format!("job {id} was preempted in attempts {attempts:?}, and {how}: {}", job.reason))
    };
    miscounted.chain(preempted.into_iter().filter_map(violation)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crash::batch::evidence::Listed;
    use crate::crash::booking::evidence::Booking;
    use crate::crash::evidence::planted::{entry, job};
    use crate::crash::outage::evidence::Task;

    const NONE: [usize; 0] = [];
    /// Where the sound campaign's log has the nomination, and its waiter's grant.
    const NOMINATION: usize = 2;
    const GRANT: usize = 5;

    fn victim(id: u64, gpu: u32) -> Job {
        let mut job = Job { signals: vec![21], ..job(id, gpu, 1000, [10, 30]) };
        job.terms.preemptible = true;
        job
    }

    /// Returns the indexes in `RULES` of the rules that a sound campaign breaks after this change.
    /// Lease 3 preempts lease 1 and submitted job 2, which runs again as lease 4.
    fn broken(change: impl FnOnce(&mut Evidence)) -> Vec<usize> {
        let start = |lease, attempt| {
            let restarts = attempt - 1;
            Start { job: 2, lease, attempt, restarts, pid: 0, forked: 0, began: 0, finish: None }
        };
        let listed = Listed {
            id: 2,
            name: String::new(),
            array: None,
            state: JobState::Failed,
            reason: String::new(),
            attempts: 2,
            preemptions: 1,
            exit_code: Some(3),
        };
        let (starts, listed) = (vec![start(2, 1), start(4, 2)], vec![listed]);
        let mut waiter = job(3, 0, 1000, [51, 60]);
        waiter.lease = Some(Lease { id: 3, gpus: [0, 1].into() });
        let mut evidence = Evidence {
            jobs: vec![victim(1, 0), victim(2, 1), waiter, job(4, 1, 1000, [71, 80])],
            submissions: vec![Submission { starts, listed, ..Submission::default() }],
            history: vec![
                entry(1, 1, [0], Fact::Granted),
                entry(2, 2, [1], Fact::Granted),
                entry(20, 3, [0, 1], Fact::Preempts([1, 2].into())),
                entry(40, 1, [0], Fact::Preempted),
                entry(41, 2, [1], Fact::Preempted),
                entry(50, 3, [0, 1], Fact::Granted),
                entry(70, 4, [1], Fact::Granted),
            ],
            kills: vec![25],
            ..Evidence::default()
        };
        change(&mut evidence);
        (0..RULES.len()).filter(|&at| !RULES[at].1(&evidence).is_empty()).collect()
    }

    #[test]
    fn sound_campaign_passes_and_one_that_missed_something_does_not() {
        assert_eq!(broken(|_| {}), NONE);
        assert_eq!(broken(|it| *it = Evidence::default()), [0]);
        assert_eq!(broken(|it| it.kills = vec![19, 51]), [0]);
        assert_eq!(broken(|it| it.jobs[0].signals.clear()), [0]);
        assert_eq!(broken(|it| it.submissions[0].starts.truncate(1)), [0]);
    }

    #[test]
    fn log_that_disagrees_with_a_job_is_found() {
        assert_eq!(broken(|it| it.history[6].gpus = [2].into()), [1]);
        assert_eq!(broken(|it| it.history[6].time = 75), [1]);
        assert_eq!(broken(|it| it.history.truncate(6)), [1]);
        assert_eq!(broken(|it| it.history.push(it.history[6].clone())), [1]);
    }

    #[test]
    fn unwilling_job_that_is_signalled_told_or_named_is_found() {
        assert_eq!(broken(|it| it.jobs[2].signals.push(55)), [2]);
        assert_eq!(broken(|it| it.jobs[2].stderr += "lease 3 was preempted"), [2]);
        assert_eq!(broken(|it| it.jobs[2].stderr += "lease 1 was preempted"), NONE);
        assert_eq!(broken(|it| it.history.push(entry(90, 4, [1], Fact::Preempted))), [2]);
        let victims = Fact::Preempts([1, 2, 4].into());
        assert_eq!(broken(|it| it.history[NOMINATION].fact = victims), [2]);
    }

    #[test]
    fn victim_that_is_told_before_a_nomination_or_a_booking_needs_it_is_found() {
        assert_eq!(broken(|it| it.jobs[0].signals = vec![19]), [3]);
        let for_booking = |gpu, start, released| {
            broken(|it| {
                it.history[NOMINATION].fact = Fact::Preempts([2].into());
                it.history.insert(2, entry(5, 9, [gpu], Fact::Booked));
                it.bookings.push(Booking { id: 9, start, released, ..Booking::default() });
            })
        };
        assert_eq!(for_booking(0, SECOND, 2 * SECOND), NONE);
        assert_eq!(for_booking(5, SECOND, 2 * SECOND), [3]);
        assert_eq!(for_booking(0, 2 * SECOND, 3 * SECOND), [3]);
        assert_eq!(for_booking(0, 0, 1), [3]);
    }

    #[test]
    fn freed_device_that_another_lease_gets_first_is_found() {
        let passed = |gpu, shares: [u32; 2], bookings| {
            broken(|it| {
                it.history.insert(GRANT, entry(42, 9, [gpu], Fact::Granted));
                it.jobs.push(job(9, gpu, shares[0], [43, 45]));
                (it.jobs[2].share, it.bookings) = (shares[1], bookings);
            })
        };
        assert_eq!(passed(0, [500, 1000], vec![]), [4]);
        assert_eq!(passed(0, [1000, 500], vec![]), [4]);
        assert_eq!(passed(0, [500, 500], vec![]), NONE);
        assert_eq!(passed(5, [1000, 1000], vec![]), NONE);
        assert_eq!(passed(0, [1000, 1000], vec![Booking { id: 9, ..Booking::default() }]), NONE);
    }

    #[test]
    fn nomination_that_is_forgotten_is_found_unless_its_device_failed() {
        let followed_by = |facts: &[(u64, u32, Fact)]| {
            broken(|it| {
                it.history.push(entry(90, 8, [3], Fact::Preempts([].into())));
                let later = facts.iter().map(|(id, gpu, it)| entry(95, *id, [*gpu], it.clone()));
                it.history.extend(later);
            })
        };
        assert_eq!(followed_by(&[]), [4]);
        assert_eq!(followed_by(&[(8, 4, Fact::Granted)]), [4]);
        assert_eq!(followed_by(&[(8, 3, Fact::Preempts([].into())), (8, 3, Fact::Granted)]), [4]);
        assert_eq!(followed_by(&[(0, 5, Fact::Failed), (8, 4, Fact::Granted)]), [4]);
        assert_eq!(followed_by(&[(0, 3, Fact::Failed), (8, 4, Fact::Granted)]), NONE);
        assert_eq!(followed_by(&[(0, 3, Fact::ResetOrdered), (8, 4, Fact::Granted)]), NONE);
        assert_eq!(followed_by(&[(8, 3, Fact::Ended)]), NONE);
    }

    #[test]
    fn only_an_older_booking_of_its_devices_may_cost_a_waiter_its_nomination() {
        let with_booking = |made, gpu, released| {
            broken(|it| {
                it.history.extend([
                    entry(made, 9, [gpu], Fact::Booked),
                    entry(90, 8, [3], Fact::Preempts([].into())),
                    entry(95, 8, [4], Fact::Granted),
                ]);
                it.bookings.push(Booking { id: 9, released, ..Booking::default() });
            })
        };
        assert_eq!(with_booking(85, 3, 99), NONE);
        assert_eq!(with_booking(91, 3, 99), [4]);
        assert_eq!(with_booking(85, 5, 99), [4]);
        assert_eq!(with_booking(85, 3, 89), [4]);
    }

    #[test]
    fn only_a_pending_layout_of_its_card_may_cost_a_waiter_its_nomination() {
        let with_layout = |card, given, done| {
            broken(|it| {
                it.history.push(entry(90, 8, [6], Fact::Preempts([].into())));
                it.history.push(entry(95, 8, [4], Fact::Granted));
                let (kind, done) = (Kind::Layout(String::new()), Some(done));
                it.tasks.push(Task { kind, card, given, acknowledged: given, done });
            })
        };
        assert_eq!(with_layout(6, 92, 99), NONE);
        assert_eq!(with_layout(7, 92, 99), [4]);
        assert_eq!(with_layout(6, 80, 89), [4]);
        assert_eq!(with_layout(6, 96, 99), [4]);
    }

    #[test]
    fn preempted_job_that_is_dropped_miscounted_or_charged_a_retry_is_found() {
        assert_eq!(broken(|it| it.submissions[0].starts[1].restarts = 0), [5]);
        assert_eq!(broken(|it| it.submissions[0].listed[0].attempts = 1), [5]);
        assert_eq!(broken(|it| it.submissions[0].listed[0].preemptions = 0), [5]);
        assert_eq!(broken(|it| it.submissions[0].retries = 1), [5]);
    }
}
