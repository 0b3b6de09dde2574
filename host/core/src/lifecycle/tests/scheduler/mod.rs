//! Priorities, preemption and bookings, on a node whose jobs run on a virtual clock.

mod bookings;
mod preemption;
mod priorities;
mod promises;
mod resets;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::*;

const START: SystemTime = SystemTime::UNIX_EPOCH;
const KILL_AFTER: Duration = Duration::from_secs(5);

fn minutes(minutes: u64) -> Duration {
    Duration::from_mins(minutes)
}

fn gpus(count: u64) -> Amounts {
    [("gpu".into(), Amount(count * 1000))].into()
}

fn queue(name: &str, priority: i32) -> Queue {
    Queue { name: name.into(), priority, ..Queue::default() }
}

/// GPUs 0 and 1 are linked, 2 and 3 are, and so on. The last of more than four is another model.
fn inventory(count: u32) -> Arc<Inventory> {
    let gpu = |index| Device {
        model: if index > 3 && index == count - 1 { "odd" } else { "usual" }.into(),
        ..Device::new(format!("gpu{index}").parse().unwrap(), index, "a.com/gpu", "gpu")
    };
    let link = |a| Link { a, b: a + 1, kind: "nvlink".into(), count: 1, bandwidth: None };
    let links = (0..count as usize - 1).step_by(2).map(link).collect();
    let findings = Findings { devices: (0..count).map(gpu).collect(), links, ..Default::default() };
    let mut inventory = Inventory::join([("test", &findings)]);
    inventory.share(Some("gpu"), Amount(1));
    Arc::new(inventory)
}

/// It gives two GPUs a linked pair if it can.
struct Pairs;

impl Policies for Pairs {
    fn rank(&self, _: &Queue, situation: &Situation) -> Ranking {
        situation.oldest_first()
    }

    fn choose(&self, _: &Ledger, eligible: EligibleDevices, _: &Lease) -> Choice {
        eligible.choose(|offer| {
            let mut pairs = (0..8).step_by(2).map(|a| offer.accept(vec![a, a + 1], String::new()));
            pairs.find_map(Result::ok).unwrap_or_else(|| offer.first_fit(String::new()))
        })
    }
}

/// The store, and what the daemon has done outside it.
#[derive(Default)]
struct World {
    stored: BTreeMap<LeaseId, Lease>,
    closed: BTreeMap<LeaseId, Lease>,
    /// Every transition that was stored.
    history: Vec<Transition>,
    /// After this many more writes the daemon is dead, and does nothing more.
    writes_left: Option<u32>,
    steps: Vec<(LeaseId, Step)>,
    statuses: BTreeMap<LeaseId, ProcessStatus>,
}

impl Executor for World {
    fn store(&mut self, transition: &Transition) -> Result<(), String> {
        if let Some(left) = &mut self.writes_left {
            *left = left.checked_sub(1).ok_or("the daemon is dead")?;
        }
        let lease = transition.lease.clone();
        self.history.push(transition.clone());
        if matches!(transition.change, Change::Close(_)) {
            self.stored.remove(&lease.id);
            self.closed.insert(lease.id, lease);
            return Ok(());
        }
        self.stored.insert(lease.id, lease);
        let mut taken = BTreeMap::<_, u32>::new();
        for held in self.stored.values().filter(|it| it.within.is_none()).flat_map(Lease::devices) {
            *taken.entry(&held.id).or_default() += held.share;
        }
        assert!(taken.values().all(|&share| share <= WHOLE), "two owners: {taken:?}");
        Ok(())
    }

    fn enforce(&mut self, _: &Ledger, _: &Lease) -> Result<(), String> {
        Ok(())
    }

    fn applied(&mut self, _: &mut Ledger, _: &Transition, _: Option<LeaseState>) {}

    fn start(&mut self, id: LeaseId, step: Step) {
        self.steps.extend((step != Step::Watch).then_some((id, step)));
    }

    fn process_status(&self, lease: &Lease) -> ProcessStatus {
        self.statuses.get(&lease.id).copied().unwrap_or(ProcessStatus::Running)
    }
}

/// A preempted job uses all of its grace time. Every other step takes no time.
struct Node {
    state: State,
    world: World,
    clock: Duration,
}

impl Node {
    fn new(count: u32, queues: impl IntoIterator<Item = Queue>) -> Self {
        Self::with(count, Queues::new(queues, minutes(60), minutes(600)))
    }

    fn with(count: u32, queues: Queues) -> Self {
        let mut ledger = Ledger::default();
        ledger.set_inventory(inventory(count));
        ledger.set_queues(queues.with_grace(KILL_AFTER));
        let state = State::new(ledger, LeaseId(0), minutes(1));
        Self { state, world: World::default(), clock: Duration::ZERO }
    }

    fn now(&self) -> Now {
        Now { uptime: Uptime(self.clock), time: START + self.clock }
    }

    fn handle(&mut self, input: Input) -> Result<(), Rejection> {
        let cx = &mut Context { now: self.now(), policies: &Pairs, executor: &mut self.world };
        let handled = self.state.handle(input, cx);
        self.state.settle(cx);
        if self.world.writes_left == Some(0) {
            self.restart();
        }
        self.finish_steps();
        handled
    }

    fn step_ends(&self, (id, step): (LeaseId, Step)) -> Duration {
        let ends = self.state.ledger.get(id).and_then(|it| it.grant.as_ref()?.ends);
        if step == Step::Grace { ends.unwrap().0 } else { self.clock }
    }

    fn finish_steps(&mut self) {
        while let Some(at) =
            self.world.steps.iter().position(|&it| self.step_ends(it) <= self.clock)
        {
            let (id, step) = self.world.steps.remove(at);
            drop(self.handle(Input::Finished(id, step)));
        }
    }

    /// The next daemon has only the store.
    fn restart(&mut self) {
        let (old, mut ledger) = (&self.state.ledger, Ledger::default());
        let passed = old.passed_over().clone();
        ledger.set_inventory(old.inventory().clone());
        ledger.set_queues(old.queues().clone());
        ledger.set_maintenance_window(old.maintenance_window().cloned());
        let count = old.inventory().devices().len();
        ledger.set_availability((0..count).map(|at| old.availability(at).clone()).collect());
        self.state = State::new(ledger, self.state.next_id(), minutes(1));
        (self.world.writes_left, self.world.steps) = (None, Vec::new());
        let stored = self.world.stored.clone();
        let cx = &mut Context { now: self.now(), policies: &Pairs, executor: &mut self.world };
        stored.into_values().for_each(|it| self.state.handle(Input::Restore(it), cx).unwrap());
        self.state.ledger.set_passed_over(passed);
        self.handle(Input::Reconsider).unwrap();
    }

    /// Ticks only when the state machine asks for that.
    fn pass(&mut self, time: Duration) {
        let until = self.clock + time;
        loop {
            let tick = self.state.next_tick(self.now()).map(|it| it.0);
            let steps = self.world.steps.iter().map(|&it| self.step_ends(it));
            let Some(next) = steps.chain(tick).min().filter(|&it| it <= until) else { break };
            self.clock = self.clock.max(next);
            self.finish_steps();
            if tick == Some(next) {
                self.handle(Input::Tick).unwrap();
            }
        }
        self.clock = until;
    }

    /// Reads words like `2 bob q=urgent preemptible priority=3 time=60 share=250 gpu1`, in which a
    /// time is in minutes.
    fn draft(&self, words: &str) -> Lease {
        let (user, terms) = (
            User { uid: 1, name: "ann".into() },
            Terms { queue: "default".into(), ..Terms::default() },
        );
        let mut lease =
            Lease::new(self.state.next_id(), user, Request::default(), terms, self.now().time);
        lease.kind = LeaseKind::Job { attached: true, container: false };
        for word in words.split_whitespace() {
            match word.split_once('=') {
                Some(("q", name)) => lease.terms.queue = name.into(),
                Some(("priority", n)) => lease.terms.priority = n.parse().unwrap(),
                Some(("time", n)) => lease.terms.time = Some(minutes(n.parse().unwrap())),
                Some(("signal", text)) => lease.terms.signal = Some(text.parse().unwrap()),
                Some(("share", n)) => {
                    lease.request.part = Some(Portion::Share(Amount(n.parse().unwrap())))
                }
                Some(_) => panic!("{word}"),
                None if word == "preemptible" => lease.terms.preemptible = true,
                None if word == "submitted" => lease.terms.job = Some(lease.id),
                None if word.starts_with("gpu") => lease.request.devices.extend(word.parse()),
                None => match word.parse() {
                    Ok(count) => drop(lease.request.resources.insert("gpu".into(), count)),
                    Err(_) => {
                        lease.user = User { uid: word.as_bytes()[0].into(), name: word.into() }
                    }
                },
            }
        }
        lease
    }

    fn submit(&mut self, lease: Lease) -> Result<LeaseId, Rejection> {
        let id = lease.id;
        self.handle(Input::Submit { lease, wait: true }).map(|()| id)
    }

    fn ask(&mut self, words: &str) -> LeaseId {
        self.submit(self.draft(words)).unwrap()
    }

    /// `start` is in minutes from now. The error is the sentence that a user would read.
    fn book(&mut self, words: &str, start: u64) -> Result<LeaseId, String> {
        let (mut lease, start) = (self.draft(words), self.now().time + minutes(start));
        let booking = Some(Booking::new(start, start + lease.terms.time.unwrap()));
        lease.kind = LeaseKind::Reservation(Reservation { booking, ..Reservation::default() });
        let id = lease.id;
        self.handle(Input::Book { lease, admin: false })
            .map(|()| id)
            .map_err(|it| Refusal::from(it).error)
    }

    /// Asks for the next lease of a submitted job that was preempted.
    fn requeue(&mut self, words: &str, last: LeaseId) -> LeaseId {
        let (mut lease, last) = (self.draft(words), self.lease(last));
        lease.follow(last);
        self.submit(lease).unwrap()
    }

    fn finish(&mut self, id: LeaseId) {
        drop(self.handle(Input::Exited(id, Some(Exit::SUCCESS))));
    }

    fn set(&mut self, at: usize, availability: Availability) {
        let ledger = &mut self.state.ledger;
        let mut all = Vec::from_iter(
            (0..ledger.inventory().devices().len()).map(|it| ledger.availability(it).clone()),
        );
        all[at] = availability;
        ledger.set_availability(all);
        self.handle(Input::Reconsider).unwrap();
    }

    fn lease(&self, id: LeaseId) -> &Lease {
        self.world.stored.get(&id).or(self.world.closed.get(&id)).unwrap()
    }

    fn runs(&self, id: LeaseId) -> bool {
        self.lease(id).state() == LeaseState::Active
    }

    /// The indexes of the GPUs that it has, or has booked.
    fn devices(&self, id: LeaseId) -> Vec<usize> {
        let lease = self.lease(id);
        let booked = lease.booking().into_iter().flat_map(|it| it.devices.keys());
        let ids = BTreeSet::from_iter(lease.devices().iter().map(|it| &it.id).chain(booked));
        ids.into_iter().map(|id| self.state.ledger.inventory().position(id).unwrap()).collect()
    }

    fn preempted(&self) -> Vec<LeaseId> {
        let all = self.world.stored.values().chain(self.world.closed.values());
        let preempted = all.filter(|it| it.outcome == Some(Outcome::Preempted));
        BTreeSet::from_iter(preempted.map(|it| it.id)).into_iter().collect()
    }

    fn why(&self, id: LeaseId) -> String {
        let position = self.state.position_of(self.lease(id), self.now(), &Pairs);
        self.state.ledger.wait_reasons(self.lease(id), &position).to_string()
    }

    /// In minutes since the start.
    fn estimate(&self, id: LeaseId) -> Result<f64, NoEstimate> {
        let Now { time, uptime } = self.now();
        let cx = EstimateContext {
            now: time,
            uptime,
            order: &mut |queue, it| Pairs.rank(queue, it),
            place: &mut |ledger, it, lease| Pairs.choose(ledger, it, lease),
            has_time: &|| true,
        };
        let start = self.state.ledger.estimates(&[], cx).remove(&id).unwrap()?;
        Ok(start.duration_since(START).unwrap().as_secs_f64() / 60.0)
    }
}
