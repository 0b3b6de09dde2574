//! Estimated starts, by example and against the state machine.

use proptest::prelude::*;

use super::scheduling::{gpus, node};
use super::*;
use crate::{
    Amount, Choice, Context, Drain, Executor, Input, Now, Policies, Portion, ProcessStatus, Queues,
    State, Step, Terms, Transition,
};

/// The state machine reconsiders its waiters this often, so every time here is a multiple of it.
const UNIT: Duration = Duration::from_secs(10);

/// Serves the oldest first, and takes the last devices, unlike the simulation's own first fit.
struct Site;

impl Policies for Site {
    fn rank(&self, _: &Queue, situation: &Situation) -> Ranking {
        situation.oldest_first()
    }

    fn choose(&self, _: &Ledger, mut eligible: EligibleDevices, _: &Lease) -> Choice {
        eligible.favour(|at| at >= 5);
        eligible.choose(|offer| offer.first_fit(String::new()))
    }
}

/// No lease has a process, so those that end together free their devices together.
#[derive(Default)]
struct World {
    started: BTreeMap<LeaseId, SystemTime>,
}

impl Executor for World {
    fn store(&mut self, Transition { lease, .. }: &Transition) -> Result<(), String> {
        self.started.extend(lease.grant.as_ref().map(|grant| (lease.id, grant.time)));
        Ok(())
    }

    fn enforce(&mut self, _: &Ledger, _: &Lease) -> Result<(), String> {
        Ok(())
    }

    fn applied(&mut self, _: &mut Ledger, _: &Transition, _: Option<LeaseState>) {}

    fn start(&mut self, id: LeaseId, step: Step) {
        panic!("nothing finishes {step:?} of lease {id}");
    }

    fn process_status(&self, _: &Lease) -> ProcessStatus {
        ProcessStatus::Running
    }
}

struct Node {
    state: State,
    world: World,
    clock: Duration,
}

impl Node {
    fn new(queues: impl IntoIterator<Item = Queue>) -> Self {
        let ledger = node(Queues::new(queues, Queues::HALF_LIFE, 4 * UNIT));
        let state = State::new(ledger, LeaseId(0), Duration::from_hours(1));
        Self { state, world: World::default(), clock: Duration::ZERO }
    }

    fn handle(&mut self, input: Input) {
        let now = Now { uptime: Uptime(self.clock), time: START + self.clock };
        let cx = &mut Context { now, policies: &Site, executor: &mut self.world };
        // A random request may be impossible.
        drop(self.state.handle(input, cx));
        self.state.settle(cx);
    }

    fn tick(&mut self) {
        self.clock += UNIT;
        self.handle(Input::Tick);
    }

    /// A time of 0 is no limit.
    fn draft(&self, uid: u32, request: Request, time: u32) -> Lease {
        let time = (time > 0).then(|| UNIT * time);
        let terms = Terms { queue: Queues::DEFAULT.into(), time, ..Terms::default() };
        let user = User { uid, name: ["ann", "bob", "cy"][uid as usize].into() };
        Lease::new(self.state.next_id(), user, request, terms, START + self.clock)
    }

    fn submit(&mut self, lease: Lease) {
        self.handle(Input::Submit { lease, wait: true });
    }

    fn ask(&mut self, uid: u32, words: &str, time: u32) {
        self.submit(self.draft(uid, request(words), time));
    }

    fn later(&mut self, words: &str, time: u32, count: u64) -> LaterJobs {
        let like = self.draft(0, request(words), time);
        let ids = Vec::from_iter((like.id.0..like.id.0 + count).map(LeaseId));
        self.state.reserve_id(*ids.last().unwrap());
        LaterJobs { like, ids, at_once: None, array: Vec::new() }
    }

    fn estimates(&self, later: &[LaterJobs]) -> BTreeMap<LeaseId, Estimate> {
        self.estimates_while(later, &|| true)
    }

    fn estimates_while(
        &self,
        later: &[LaterJobs],
        has_time: &dyn Fn() -> bool,
    ) -> BTreeMap<LeaseId, Estimate> {
        let cx = EstimateContext {
            now: START + self.clock,
            uptime: Uptime(self.clock),
            order: &mut fifo,
            place: &mut |ledger, eligible, lease| Site.choose(ledger, eligible, lease),
            has_time,
        };
        self.state.ledger.estimates(later, cx)
    }

    /// Each estimate in units of time, or the reason for none, by id.
    fn told(&self, later: &[LaterJobs]) -> Vec<String> {
        let units = |time: SystemTime| time.duration_since(START).unwrap().div_duration_f64(UNIT);
        let text = |it: Estimate| it.map_or_else(|why| why.to_string(), |it| units(it).to_string());
        self.estimates(later).into_values().map(text).collect()
    }
}

fn limited(per_user: u32) -> Queue {
    Queue { name: Queues::DEFAULT.into(), per_user: gpus(per_user), ..Queue::default() }
}

#[test]
fn waiters_start_as_the_limits_before_them_run_out_and_a_short_one_is_backfilled() {
    let mut node = Node::new([]);
    for (words, time) in [("gpu=6", 5), ("gpu=2", 1), ("gpu=8", 3), ("gpu=2", 9), ("gpu=2", 4)] {
        node.ask(0, words, time);
    }
    assert_eq!(node.told(&[]), ["5", "8", "1"]);
}

#[test]
fn lease_without_a_limit_is_named_only_to_those_who_cannot_start_beside_it() {
    let mut node = Node::new([]);
    node.ask(1, "g0", 0);
    for (words, time) in [("gpu=7", 2), ("gpu=7", 1), ("gpu=8", 1), ("g7", 1)] {
        node.ask(0, words, time);
    }
    let cause = "lease 1 (bob) has no time limit";
    assert_eq!(node.told(&[]), ["2", cause, cause]);
}

#[test]
fn waiter_without_a_limit_has_an_estimate_and_is_the_cause_for_the_next() {
    let mut node = Node::new([limited(2)]);
    for (uid, words, time) in [(1, "gpu=1", 0), (0, "gpu=2", 3), (0, "gpu=2", 0), (0, "gpu=1", 1)] {
        node.ask(uid, words, time);
    }
    assert_eq!(node.told(&[]), ["3", "lease 3 (ann) has no time limit"]);
}

#[test]
fn whatever_else_prevents_an_estimate_is_named() {
    let mut node = Node::new([]);
    node.ask(0, "gpu=8", 5);
    let impatient = Some(Uptime(2 * UNIT));
    node.submit(Lease { wait_deadline: impatient, ..node.draft(0, request("gpu=1"), 1) });
    ["g0", "g1", "gpu=1", "gpu=1"].into_iter().for_each(|words| node.ask(0, words, 1));
    for time in [3, 3, 3] {
        node.submit(Lease { within: Some(LeaseId(1)), ..node.draft(0, request("gpu=8"), time) });
    }
    let mut availability = vec![Availability::Ready; 8];
    (availability[0], availability[1]) = (Availability::Excluded, Availability::Occupied(vec![]));
    node.state.ledger.set_availability(availability);
    node.state.ledger.set_stopped(LeaseId(5), true);
    let outer_ends = "lease 1, which it runs within, will end before its turn comes";
    let expected = [
        "it will give up waiting before its turn comes",
        "the node cannot meet its request for now",
        "a process without a lease uses gpu 1",
        "its process is stopped",
        "5",
        "3",
        outer_ends,
    ];
    assert_eq!(node.told(&[]), expected);

    node.state.ledger.pause(Some(Drain { user: "root".into(), note: None, since: START }));
    let paused = "the node is in maintenance";
    assert_eq!(node.told(&[]), [paused, paused, paused, expected[3], paused, "3", outer_ends]);
}

#[test]
fn lease_that_is_over_frees_its_devices_now_unless_an_outside_process_keeps_them() {
    let mut node = Node::new([]);
    (0..2).for_each(|_| node.ask(1, "gpu=8", 0));
    let holder = node.state.ledger.get(LeaseId(1)).unwrap().clone();
    node.state.ledger.put(Lease { outcome: Some(Outcome::Exited), ..holder });
    assert_eq!(node.told(&[]), ["0"]);
    node.state.ledger.set_lingering(LeaseId(1), true);
    assert_eq!(node.told(&[]), ["a process outside lease 1 (bob) still uses its devices"]);
}

#[test]
fn later_jobs_keep_their_places_and_their_arrays_limit() {
    let mut node = Node::new([]);
    node.ask(0, "gpu=4", 2);
    let mut array = node.later("gpu=4", 2, 3);
    node.ask(1, "gpu=8", 1);
    assert_eq!(node.told(&[array.clone()]), ["0", "2", "2", "4"]);
    (array.at_once, array.array) = (Some(1), vec![LeaseId(1)]);
    assert_eq!(node.told(&[array]), ["2", "4", "6", "8"]);

    let mut node = Node::new([]);
    let array = LaterJobs { at_once: Some(2), ..node.later("gpu=0", 0, 3) };
    assert_eq!(node.told(&[array])[1..], ["0", "lease 1 (ann) has no time limit"]);
}

#[test]
fn long_queue_and_slow_policy_cut_the_estimates_short() {
    let mut node = Node::new([]);
    let array = [node.later("gpu=1", 1, 10_000)];
    let estimates = node.estimates(&array);
    assert_eq!(estimates.len(), 10_000);
    assert_eq!(estimates[&LeaseId(1000)], Ok(START + 124 * UNIT));
    assert_eq!(estimates[&LeaseId(3000)], Err(NoEstimate::TooFar));
    assert!(node.estimates_while(&array, &|| false).values().all(Result::is_err));
}

#[derive(Clone, Debug)]
struct Arrival {
    uid: u32,
    in_team: bool,
    request: Request,
    time: u32,
    wait: Option<u32>,
    /// Which of the leases that have devices it runs within.
    within: Option<usize>,
    copies: usize,
    then_tick: bool,
}

fn any_request() -> impl Strategy<Value = Request> {
    let count = |count: u32| request(&format!("gpu={count}"));
    let with = move |n: u32, change: fn(&mut Request)| {
        let mut request = count(n);
        change(&mut request);
        request
    };
    prop_oneof![
        6 => (1..=8u32).prop_map(count),
        2 => (1..=3u32).prop_map(count),
        1 => (0..8).prop_map(|at| request(&format!("g{at}"))),
        1 => (1..3u32).prop_map(move |n| with(n, |it| it.part = Some(Portion::Share(Amount(400))))),
        1 => (2..4u32).prop_map(move |n| with(n, |it| it.select.linked = true)),
        1 => (1..5u32).prop_map(move |n| with(n, |it| it.select.same_numa = true)),
    ]
}

prop_compose! {
    fn any_arrival()(
        uid in 0..3u32,
        in_team in any::<bool>(),
        request in any_request(),
        time in prop_oneof![1 => Just(0), 12 => 1..7u32],
        wait in prop::option::weighted(0.1, 1..9u32),
        within in prop::option::weighted(0.15, 0..8usize),
        copies in prop_oneof![6 => Just(1), 1 => 2..8usize],
        then_tick in prop::bool::weighted(0.2),
    ) -> Arrival {
        Arrival { uid, in_team, request, time, wait, within, copies, then_tick }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn waiter_starts_when_estimated_if_every_job_runs_to_its_limit(
        arrivals in prop::collection::vec(any_arrival(), 1..16),
        (per_user, guaranteed, maximum) in (4..12u32, 0..5u32, 4..12u32),
    ) {
        let (guaranteed, maximum) = (gpus(guaranteed), gpus(maximum));
        let team = Queue { name: "team".into(), guaranteed, maximum, ..Queue::default() };
        let mut node = Node::new([limited(per_user), team]);
        for it in arrivals {
            let outer = it.within.and_then(|nth| Some(node.state.ledger.holding().nth(nth)?.id));
            for _ in 0..it.copies {
                let mut lease = node.draft(it.uid, it.request.clone(), it.time);
                lease.terms.queue = if it.in_team { "team" } else { Queues::DEFAULT }.into();
                lease.wait_deadline = it.wait.map(|wait| Uptime(node.clock + UNIT * wait));
                node.submit(Lease { within: outer, ..lease });
            }
            if it.then_tick {
                node.tick();
            }
        }
        let estimates = node.estimates(&[]);
        let last = estimates.values().flatten().max().copied().unwrap_or(START + node.clock);
        // After the last start, any limit and any wait runs out within this time.
        while START + node.clock < last + 12 * UNIT {
            node.tick();
        }
        for (id, estimate) in estimates {
            let started = node.world.started.get(&id);
            prop_assert_eq!(estimate.as_ref().ok(), started, "lease {}: {:?}", id, estimate);
        }
    }
}
