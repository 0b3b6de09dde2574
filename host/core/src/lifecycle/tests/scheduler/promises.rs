//! What holds for any workload and any queues, whenever the daemon dies. [`World`] checks at each
//! write that no device has two owners.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const QUEUES: [&str; 3] = ["default", "one", "two"];
/// In minutes, as all times here.
const LONGEST_JOB: u64 = 12;
const PATIENCE: u64 = 20;
const HORIZON: u64 = 30;

pub fn config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[derive(Clone, Debug)]
struct Job {
    /// For [`Node::draft`].
    words: String,
    runs: u64,
    /// If it is a booking: how far ahead.
    ahead: Option<u64>,
    /// After how many more writes the daemon dies.
    crash: Option<u32>,
}

fn job(queues: std::ops::Range<usize>) -> impl Strategy<Value = Job> {
    let who = (queues, prop::sample::select(&["ann", "bob", "cy"][..]), -1..2i32, any::<bool>());
    let count = prop_oneof![4 => 1..3u32, 1 => 3..7u32];
    let what =
        (count, prop::option::weighted(0.25, 100..900u32), prop::option::weighted(0.3, 1..50u32));
    let when = (1..=LONGEST_JOB, any::<bool>(), prop::option::weighted(0.15, 1..HORIZON));
    (who, what, when, prop::option::weighted(0.1, 2..9u32)).prop_map(|(who, what, when, crash)| {
        let ((queue, user, priority, willing), (count, share, grace), (runs, limited, ahead)) =
            (who, what, when);
        let mut words = format!("{count} {user} q={} priority={priority}", QUEUES[queue]);
        words.extend((willing && ahead.is_none()).then_some(" preemptible"));
        words.extend(share.map(|it| format!(" share={it}")));
        words.extend(grace.map(|it| format!(" signal=USR1@{it}")));
        words.extend((limited || ahead.is_some()).then(|| format!(" time={runs}")));
        Job { words, runs, ahead, crash }
    })
}

fn queues() -> impl Strategy<Value = Queues> {
    let amounts =
        || prop::option::weighted(0.4, 1..7u64).prop_map(|it| it.map(gpus).unwrap_or_default());
    let one =
        ([amounts(), amounts(), amounts()], 0..3i32, prop::bool::weighted(0.2), any::<bool>());
    prop::collection::vec(one, 3).prop_map(|all| {
        let queues = all.into_iter().zip(QUEUES).map(|(rules, name)| {
            let (
                [guaranteed, maximum, per_user],
                priority,
                preemptible,
                preemptible_exceeds_per_user,
            ) = rules;
            Queue {
                guaranteed,
                maximum,
                per_user,
                preemptible,
                preemptible_exceeds_per_user,
                ..queue(name, priority)
            }
        });
        let mut queues = Queues::new(queues, minutes(60), minutes(PATIENCE));
        queues.booking.notice = minutes(2);
        queues
    })
}

struct Run {
    node: Node,
    /// The jobs that have not finished, by their present leases.
    jobs: BTreeMap<LeaseId, Job>,
    /// The bookings that had nothing in their way when they were made.
    sure: Vec<LeaseId>,
    /// The leases whose user or queue has agreed to preemption.
    willing: BTreeSet<LeaseId>,
}

impl Run {
    fn new(queues: Queues) -> Self {
        Self {
            node: Node::with(6, queues),
            jobs: BTreeMap::new(),
            sure: Vec::new(),
            willing: BTreeSet::new(),
        }
    }

    /// `before` is the lease of its last attempt.
    fn add(&mut self, job: Job, before: Option<Lease>) -> Option<LeaseId> {
        let node = &mut self.node;
        if let Some(ahead) = job.ahead {
            let id = node.book(&job.words, ahead).ok()?;
            self.sure.extend(
                node.state.ledger.in_the_way_of_booking(node.lease(id)).is_empty().then_some(id),
            );
            return Some(id);
        }
        let mut lease = node.draft(&job.words);
        if let Some(before) = before {
            lease.follow(&before);
        }
        let is_willing = lease.terms.preemptible
            || node.state.ledger.queues().get(&lease.terms.queue).preemptible;
        self.willing.extend(is_willing.then_some(lease.id));
        node.world.writes_left = job.crash.or(node.world.writes_left);
        let id = node.submit(lease).ok()?;
        self.jobs.insert(id, Job { crash: None, ..job });
        Some(id)
    }

    /// A preempted job starts again from its beginning.
    fn pass_a_minute(&mut self) {
        self.node.pass(minutes(1));
        for (id, job) in self.jobs.clone() {
            let lease = self.node.lease(id).clone();
            if self.node.world.closed.contains_key(&id) {
                self.jobs.remove(&id);
                if lease.outcome == Some(Outcome::Preempted) {
                    self.add(job, Some(lease));
                }
            } else if self.node.runs(id)
                && lease.run_time(self.node.now().time) >= minutes(job.runs)
            {
                self.node.finish(id);
            }
        }
    }

    fn check_preemptions(&self) {
        let Node { world, state, .. } = &self.node;
        let nominations = world
            .history
            .iter()
            .filter_map(|it| Some((it.lease.id, it.lease.nomination.as_ref()?)));
        let mut nominated = BTreeSet::<LeaseId>::new();
        for (waiter, Nomination { devices, victims, time, due, .. }) in nominations {
            let lease = self.node.lease(waiter);
            let grant = lease.grant.as_ref().expect("a waiter has preempted in vain");
            assert_eq!(grant.shares(), *devices);
            // It may also have waited for a job that another waiter had preempted.
            assert!(grant.time <= *due + minutes(1));
            let queue = state.ledger.queues().get(&lease.terms.queue);
            for victim in victims.iter().map(|&id| self.node.lease(id)) {
                assert!(victim.run_time(*time) >= state.ledger.queues().preemption.min_run_time);
                let has_limit = !queue.maximum.is_empty() || !queue.per_user.is_empty();
                let frees_a_limit = has_limit && victim.terms.queue == lease.terms.queue;
                assert!(
                    frees_a_limit || victim.devices().iter().any(|it| devices.contains_key(&it.id))
                );
            }
            nominated.extend(victims);
        }
        for id in self.node.preempted() {
            assert!(self.willing.contains(&id), "lease {id} never agreed to that");
            let cause = self.node.lease(id).detail.as_ref().unwrap();
            assert!(nominated.contains(&id) || cause.starts_with("the booking of"), "{cause}");
        }
    }

    fn check_bookings(&self) {
        for lease in self.sure.iter().map(|&id| self.node.lease(id)) {
            let late =
                lease.grant.as_ref().unwrap().time.duration_since(lease.booking().unwrap().start);
            // Only a job that was preempted before the booking was made can still be saving.
            assert!(late.unwrap() < minutes(1), "{lease:?}");
            assert_eq!(lease.until(), Some(lease.booking().unwrap().end));
        }
    }
}

#[test]
fn jobs_that_preempt_each_other_on_different_grounds_all_finish() {
    let one = Queue { per_user: gpus(2), preemptible_exceeds_per_user: true, ..queue("one", 2) };
    let mut run = Run::new(Queues::new([one, queue("two", 0)], minutes(60), minutes(PATIENCE)));
    for jobs in [
        &[("1 q=one", 4), ("2 q=one preemptible", 5)][..],
        &[("1", 9)],
        &[("1 q=one priority=-1 preemptible", 6)],
        &[("3 bob q=one share=100", 1), ("5 q=two preemptible", 2)],
    ] {
        for &(words, runs) in jobs {
            run.add(Job { words: words.into(), runs, ahead: None, crash: None }, None);
        }
        run.pass_a_minute();
    }
    (0..60).for_each(|_| run.pass_a_minute());
    assert_eq!(run.jobs.len(), 0);
}

#[test]
fn urgent_jobs_do_not_starve_an_overdue_waiter_by_preempting_what_backfills_it() {
    let queues = [queue("one", 0), Queue { per_user: gpus(2), ..queue("two", 1) }];
    let mut run = Run::new(Queues::new(queues, minutes(60), minutes(PATIENCE)));
    let job = |words: &str, runs| Job { words: words.into(), runs, ahead: None, crash: None };
    let stream = [
        Some(job("6 q=one preemptible", 1)),
        None,
        Some(job("1 q=one preemptible", 4)),
        Some(job("1 q=one preemptible time=2", 2)),
        Some(job("1 q=two time=11", 11)),
        Some(job("1 q=one", 1)),
    ];
    let mut ids = Vec::new();
    for job in stream.iter().cycle().take(130) {
        if run.jobs.len() < 12 {
            ids.extend(job.clone().and_then(|job| run.add(job, None)));
        }
        run.pass_a_minute();
    }
    // The sixth is the second job that wants the whole node.
    assert!(run.node.lease(ids[5]).grant.is_some(), "{}", run.node.why(ids[5]));
}

proptest! {
    #![proptest_config(config(250))]

    #[test]
    fn only_willing_jobs_are_ended_none_in_vain_and_every_booking_is_honoured(
        queues in queues(),
        minutes in prop::collection::vec(prop::collection::vec(job(0..3), 0..3), 1..25),
    ) {
        let mut run = Run::new(queues);
        for jobs in minutes {
            for job in jobs {
                run.add(job, None);
            }
            run.pass_a_minute();
        }
        // Jobs that preempted each other in circles would never finish.
        while !run.node.world.stored.is_empty() || !run.jobs.is_empty() {
            assert!(run.node.clock < Duration::from_hours(24), "{:?}", run.node.world.stored);
            run.pass_a_minute();
        }
        run.check_preemptions();
        run.check_bookings();
    }
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn no_waiter_starves_behind_urgent_jobs_borrowers_and_bookings(
        queues in queues(),
        stream in prop::collection::vec(job(1..3), 5..20),
        count in 1..7u32,
    ) {
        let others = queues.iter().filter(|it| &*it.name != "default").cloned();
        let mut rules = Queues::new(others.chain([queue("default", -1)]), minutes(60), minutes(PATIENCE));
        rules.booking = queues.booking;
        let (mut run, mut stream) = (Run::new(rules), stream.into_iter().cycle());
        let mut pass_a_minute = |run: &mut Run| {
            // The stream never lets the queue run dry, and never lets it grow without end.
            let job = stream.next().filter(|it| run.jobs.len() < 12 || it.ahead.is_some());
            job.map(|job| run.add(job, None));
            run.pass_a_minute();
        };
        (0..10).for_each(|_| pass_a_minute(&mut run));
        let job = Job { words: format!("{count} dee"), runs: 1, ahead: None, crash: None };
        let waiter = run.add(job, None).unwrap();
        // Each of the jobs ahead of it may be overdue too, and may wait for a booking first.
        let bound = run.node.clock + minutes(2 * PATIENCE + HORIZON + 14 * LONGEST_JOB);
        while run.node.lease(waiter).grant.is_none() {
            assert!(run.node.clock < bound, "{}", run.node.why(waiter));
            pass_a_minute(&mut run);
        }
    }
}
