//! The time that the state machine takes to choose an urgent request's victims among 640 leases.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context as _, Result, ensure};
use hostler_core::{
    Amount, Choice, Context, Device, EligibleDevices, Executor, Findings, Grant, Input, Inventory,
    Lease, LeaseId, LeaseKind, LeaseState, Ledger, Now, Outcome, Policies, Portion, ProcessStatus,
    Queue, Queues, Ranking, Refusal, Request, Situation, State, Step, Terms, Transition, Uptime,
    User, WHOLE,
};
use hostler_sandbox::{Orderer, Policy};

use crate::fixture::Fixture;

const LEASES: usize = 640;
const USERS: usize = 20;
/// How many requests wait already, in the victims' queue.
const WAITERS: [usize; 2] = [0, 100];
const PASSES: usize = 31;
const URGENT: &str = "urgent";
const UPTIME: Duration = Duration::from_hours(24);

pub fn run() -> Result<()> {
    let fixture = Fixture::new()?;
    let plugins = Plugins {
        placer: fixture.policy("topology")?.into(),
        orderer: fixture.orderer("fair-share")?.into(),
        time: Cell::default(),
        failure: RefCell::default(),
    };
    let (mesh, switched) = (fixture.gpus("dgx1-v100")?, fixture.gpus("dgx2-v100")?);
    let nodes = [
        ("dgx1-v100: 640 shares", Node::new(&mesh, 0)),
        ("dgx1-v100: 4 whole, 636 shares", Node::new(&mesh, 4)),
        ("dgx2-v100: 640 shares", Node::new(&switched, 0)),
        ("640 whole devices", Node::new(&unlinked(LEASES)?, LEASES)),
    ];
    let mut linked = gpus(4);
    linked.select.linked = true;
    let half = Request { part: Some(Portion::Share(Amount(500))), ..gpus(1) };
    let requests =
        [("half", half), ("1", gpus(1)), ("4", gpus(4)), ("4 linked", linked), ("8", gpus(8))];
    println!(
        "{:31} {:8} {:>7} {:>7} {:>9} {:>10} {:>9}",
        "leases", "GPUs", "waiters", "victims", "chosen", "in plugins", "settled"
    );
    for (name, node) in &nodes {
        plugins.placer.borrow_mut().warm(&node.inventory)?;
        for (wants, request) in &requests {
            if request.select.linked && !node.has_links {
                continue;
            }
            for waiters in WAITERS {
                let passes = (0..PASSES).map(|_| preempt(node.state(waiters), request, &plugins));
                let passes = passes.collect::<Result<Vec<_>>>();
                let passes = passes.with_context(|| format!("{wants} GPUs on {name}"))?;
                let median = |time: fn(&Pass) -> Duration| {
                    let mut times = Vec::from_iter(passes.iter().map(time));
                    *times.select_nth_unstable(PASSES / 2).1
                };
                println!(
                    "{name:31} {wants:8} {waiters:7} {:7} {:9.2?} {:10.2?} {:9.2?}",
                    passes[0].victims,
                    median(|it| it.chosen),
                    median(|it| it.in_plugins),
                    median(|it| it.settled),
                );
            }
        }
    }
    Ok(())
}

/// Its times count from the urgent request.
struct Pass {
    victims: usize,
    /// Until the choice of victims and devices is to be stored.
    chosen: Duration,
    /// The part of `chosen` that the policies took.
    in_plugins: Duration,
    /// Until every victim has been preempted, and the other waiters have been considered again.
    settled: Duration,
}

fn preempt(mut state: State, request: &Request, plugins: &Plugins) -> Result<Pass> {
    let lease = lease(state.next_id(), USERS, URGENT, request.clone());
    let now = Now { uptime: Uptime(UPTIME), time: UNIX_EPOCH + UPTIME };
    plugins.time.take();
    let mut stopwatch = Stopwatch { plugins, began: Instant::now(), chosen: None };
    let cx = &mut Context { now, policies: plugins, executor: &mut stopwatch };
    state.handle(Input::Submit { lease, wait: true }, cx).map_err(Refusal::from)?;
    state.settle(cx);
    let settled = stopwatch.began.elapsed();
    plugins.failure.take().map_or(Ok(()), Err)?;
    let (chosen, in_plugins) = stopwatch.chosen.context("no victim was chosen")?;
    let victims = state.ledger.leases().filter(|it| it.outcome == Some(Outcome::Preempted)).count();
    ensure!(victims > 0, "no job was preempted");
    Ok(Pass { victims, chosen, in_plugins, settled })
}

struct Node {
    inventory: Arc<Inventory>,
    has_links: bool,
    /// How many of its devices have one lease each. The other leases share the rest equally.
    whole: usize,
}

impl Node {
    fn new(findings: &Findings, whole: usize) -> Self {
        let mut inventory = Inventory::join([("vendor", findings)]);
        inventory.share(Some("gpu"), Amount(1));
        Self { inventory: Arc::new(inventory), has_links: !findings.links.is_empty(), whole }
    }

    /// Every job is preemptible, and has had its minimum run time.
    fn state(&self, waiters: usize) -> State {
        let mut ledger = Ledger::default();
        ledger.set_inventory(self.inventory.clone());
        let urgent = Queue { name: URGENT.into(), priority: 1, ..Default::default() };
        ledger.set_queues(Queues::new([urgent], Queues::HALF_LIFE, Queues::PATIENCE));
        let shared = self.inventory.devices().len() - self.whole;
        for number in 0..LEASES {
            let (at, share) = match number.checked_sub(self.whole) {
                None => (number, WHOLE),
                Some(nth) => {
                    let on_each = (LEASES - self.whole).div_ceil(shared);
                    (self.whole + nth % shared, WHOLE / on_each as u32)
                }
            };
            let part = (share < WHOLE).then_some(Portion::Share(Amount(share.into())));
            let mut job = job(number, Request { part, ..gpus(1) });
            // The jobs' ages differ, in an order that has nothing to do with their devices.
            let started = UNIX_EPOCH + Duration::from_mins((number * 389 % 641) as u64);
            let shares = [(at, share)].into();
            job.grant = Some(Grant::of_shares(&self.inventory, &shares, String::new(), started));
            ledger.put(job);
        }
        for number in LEASES..LEASES + waiters {
            ledger.put(job(number, gpus(1 << (number / USERS % 3))));
        }
        State::new(ledger, LeaseId((LEASES + waiters) as u64), Duration::MAX)
    }
}

fn job(number: usize, request: Request) -> Lease {
    let mut lease = lease(LeaseId(number as u64), number % USERS, Queues::DEFAULT, request);
    lease.terms.preemptible = true;
    lease
}

fn lease(id: LeaseId, user: usize, queue: &str, request: Request) -> Lease {
    let user = User { uid: 1000 + user as u32, name: format!("user{user}") };
    let terms = Terms { queue: queue.into(), ..Default::default() };
    let kind = LeaseKind::Job { attached: true, container: false };
    Lease { kind, ..Lease::new(id, user, request, terms, UNIX_EPOCH) }
}

fn gpus(count: u32) -> Request {
    Request { resources: [("gpu".into(), count)].into(), ..Default::default() }
}

fn unlinked(count: usize) -> Result<Findings> {
    let gpu = |at| Ok(Device::new(format!("gpu-{at}").parse()?, at, "example.com/gpu", "gpu"));
    Ok(Findings {
        devices: (0..count as u32).map(gpu).collect::<Result<_>>()?,
        ..Default::default()
    })
}

struct Plugins {
    placer: RefCell<Policy>,
    orderer: RefCell<Orderer>,
    time: Cell<Duration>,
    /// A fallback would be faster than the plugin, so any failure ends the benchmark.
    failure: RefCell<Option<anyhow::Error>>,
}

impl Plugins {
    fn call<T>(&self, call: impl FnOnce() -> Result<T>) -> Option<T> {
        let began = Instant::now();
        let answer = call();
        self.time.update(|time| time + began.elapsed());
        answer.map_err(|error| self.failure.replace(Some(error))).ok()
    }
}

impl Policies for Plugins {
    fn rank(&self, _: &Queue, situation: &Situation) -> Ranking {
        let ranking = self.call(|| Ok(self.orderer.borrow_mut().order(situation)?));
        ranking.unwrap_or_else(|| situation.oldest_first())
    }

    fn choose(&self, ledger: &Ledger, eligible: EligibleDevices, _: &Lease) -> Choice {
        eligible.choose(|offer| {
            let choice =
                self.call(|| Ok(self.placer.borrow_mut().place(ledger.inventory(), offer)?));
            choice.unwrap_or_else(|| offer.first_fit(String::new()))
        })
    }
}

/// Stands in for the store and the kernel, and notes when the victims are chosen.
struct Stopwatch<'a> {
    plugins: &'a Plugins,
    began: Instant,
    /// The time until then, and the policies' part of it.
    chosen: Option<(Duration, Duration)>,
}

impl Executor for Stopwatch<'_> {
    fn store(&mut self, transition: &Transition) -> Result<(), String> {
        if transition.lease.nomination.is_some() {
            self.chosen.get_or_insert((self.began.elapsed(), self.plugins.time.get()));
        }
        Ok(())
    }

    fn enforce(&mut self, _: &Ledger, _: &Lease) -> Result<(), String> {
        Ok(())
    }

    fn applied(&mut self, _: &mut Ledger, _: &Transition, _: Option<LeaseState>) {}

    fn start(&mut self, _: LeaseId, _: Step) {}

    fn process_status(&self, _: &Lease) -> ProcessStatus {
        ProcessStatus::Running
    }
}
