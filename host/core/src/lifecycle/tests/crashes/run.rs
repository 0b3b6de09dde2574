//! One life of a node, through many daemons, and what its clients were told on the way.

use proptest::sample::Index;

use super::super::*;
use super::actions::{Action, Ask};
use crate::{Allocation, Amount, Availability, Booking, Exit, Portion, Queues};

const URGENT: &str = "urgent";
const MINUTE: Duration = Duration::from_mins(1);

#[derive(Clone, Debug, Default)]
pub struct Counts {
    pub crashes: u64,
    /// Of a daemon that was still taking over from the last.
    pub crashes_at_start: u64,
    pub crashes_on_full_disk: u64,
    pub failed_writes: u64,
    pub leases: u64,
    pub preemptions: u64,
}

/// What a living daemon has told a lease's client.
#[derive(Debug, Default)]
struct Promise {
    devices: Vec<Allocation>,
    time: Option<Duration>,
    released: bool,
}

pub struct Run {
    node: Node,
    promises: BTreeMap<LeaseId, Promise>,
    /// After how many effects the next daemon dies.
    next_crash: Option<u32>,
    /// When the present daemon started.
    started: Uptime,
    counts: Counts,
}

impl Run {
    pub fn new(counts: Counts) -> Self {
        let mut node = Node::new(1);
        let ledger = &mut node.state.ledger;
        let mut inventory = Inventory::clone(ledger.inventory());
        inventory.share(Some("gpu"), Amount(1));
        ledger.set_inventory(Arc::new(inventory));
        let urgent = Queue { name: URGENT.into(), priority: 5, ..Queue::default() };
        let mut queues = Queues::new([urgent], 60 * MINUTE, 10 * MINUTE);
        (queues.booking.notice, queues.preemption.min_run_time) = (Duration::ZERO, Duration::ZERO);
        ledger.set_queues(queues);
        Self {
            node,
            promises: BTreeMap::new(),
            next_crash: None,
            started: Uptime(Duration::ZERO),
            counts,
        }
    }

    pub fn act(&mut self, action: Action) {
        match action {
            Action::Ask(ask) => self.ask(*ask),
            Action::Book { gpus, ahead, lasts } => self.book(gpus, ahead, lasts),
            Action::Attach(index) => self.send_for(index, |it| it.kind == NO_JOB, Input::Attach),
            Action::End(index) => self.release(index),
            Action::Exit(index) => {
                self.send_for(index, Lease::has_job, |id| Input::Exited(id, Some(Exit::SUCCESS)));
            }
            Action::Extend(index) => {
                let (time, user) = (6 * MINUTE, String::new());
                self.send_for(index, |_| true, |id| Input::Extend { id, time, user, admin: false });
            }
            Action::GiveBack(index, set) => {
                let gpus = (0..GPUS).filter(|at| set >> at & 1 == 1);
                let devices = gpus.map(|at| format!("gpu{at}").parse().unwrap()).collect();
                let give_back = |id| Input::GiveBack { id, devices, why: String::new() };
                self.send_for(index, Lease::is_reservation, give_back);
            }
            Action::Finish(index) => {
                if let Some(step) = pick(index, self.node.steps()) {
                    self.node.finish(step);
                }
            }
            Action::Pass(seconds) => self.pass(Duration::from_secs(seconds)),
            Action::Faults(set) => {
                let of = |at| match set >> at & 1 {
                    1 => Availability::Unhealthy(String::new()),
                    _ => Availability::Ready,
                };
                self.node.state.ledger.set_availability((0..GPUS).map(of).collect());
                self.node.handle(Input::Reconsider).unwrap();
            }
            Action::StoreFails(fails) => self.node.world.store_fails = fails,
            Action::WritesFail(writes) => self.node.world.failing_writes = writes.into(),
            Action::KernelFails(fails) => self.node.world.kernel_fails = fails,
            Action::Crash { after, again } => {
                (self.node.world.effects_left, self.next_crash) = (Some(after), again);
            }
        }
        self.restart_if_dead();
        self.note_promises();
    }

    /// Ends all failures. From then on a lease is released only once it is active, so each waiter
    /// and each booking must get there.
    pub fn serve_everybody(mut self) -> Counts {
        self.node.world.effects_left = None;
        self.act(Action::StoreFails(false));
        self.act(Action::WritesFail(0));
        self.act(Action::KernelFails(false));
        self.act(Action::Faults(0));
        let node = &mut self.node;
        node.pass(RETRY);
        while node.state.ledger.leases().next().is_some() {
            let finished = node.finish_all();
            let ledger = &node.state.ledger;
            let active = ledger.leases().filter(|it| it.state() == LeaseState::Active).last();
            let starts = ledger.bookings().filter_map(Lease::booking).map(|it| it.start);
            let next_booking = starts.filter(|&start| start > node.now().time).min();
            match (active.map(|lease| lease.id), next_booking) {
                (Some(id), _) => node.end(id).unwrap(),
                _ if !finished.is_empty() => {}
                (None, Some(start)) => node.pass(start.duration_since(node.now().time).unwrap()),
                (None, None) => panic!("stuck: {:#?}", Vec::from_iter(ledger.leases())),
            }
        }
        let World { stored, closed, users, failed_writes, .. } = &node.world;
        assert!(stored.is_empty() && users.is_empty(), "left over: {stored:?} {users:?}");
        self.counts.failed_writes += failed_writes;
        self.counts.leases += closed.len() as u64;
        self.counts.preemptions +=
            closed.values().filter(|it| **it == Outcome::Preempted).count() as u64;
        self.counts
    }

    fn ask(&mut self, ask: Ask) {
        let mut lease = self.node.draft(ask.kind, ask.gpus);
        lease.terms.time = ask.minutes.map(Duration::from_mins);
        if lease.is_external() {
            // A manager hands out only what it knows to be free.
            let ledger = &self.node.state.ledger;
            if (GPUS - ask.gpus..GPUS).any(|at| ledger.booked(at as usize) > 0) {
                return;
            }
        } else {
            lease.request.part = ask.share.map(|share| Portion::Share(Amount(share)));
            lease.terms.queue = if ask.urgent { URGENT } else { Queues::DEFAULT }.into();
        }
        if lease.has_job() {
            lease.within = ask.within.and_then(|index| self.choose(index, Lease::has_job));
            lease.terms.preemptible = ask.preemptible && lease.within.is_none();
        }
        drop(self.node.handle(Input::Submit { lease, wait: true }));
    }

    fn book(&mut self, gpus: u32, ahead: u64, lasts: u64) {
        let (start, time) =
            (self.node.now().time + Duration::from_mins(ahead), Duration::from_mins(lasts));
        let booking = Some(Booking::new(start, start + time));
        let kind = LeaseKind::Reservation(Reservation { booking, ..Reservation::default() });
        let mut lease = self.node.draft(kind, gpus);
        lease.terms.time = Some(time);
        drop(self.node.handle(Input::Book { lease, admin: false }));
    }

    fn release(&mut self, index: Index) {
        let Some(id) = self.choose(index, |_| true) else { return };
        if self.node.end(id).is_ok() && !self.node.world.daemon_is_dead() {
            self.promises.entry(id).or_default().released = true;
        }
    }

    /// Ticks whenever the state machine asks for that.
    fn pass(&mut self, time: Duration) {
        let until = self.node.clock + time;
        while let Some(Uptime(due)) =
            self.node.state.next_tick(self.node.now()).filter(|it| it.0 <= until)
        {
            self.node.clock = self.node.clock.max(due);
            self.node.handle(Input::Tick).unwrap();
            self.restart_if_dead();
            self.note_promises();
        }
        self.node.clock = until;
        for job in self.node.state.ledger.leases().filter(|it| it.has_job()) {
            let ends = job.grant.as_ref().and_then(|grant| grant.ends);
            // If its end could not be stored, each new daemon has to end it again.
            let is_overdue = ends.is_some_and(|ends| ends.max(self.started).after(RETRY).0 < until);
            assert!(!is_overdue || job.outcome.is_some(), "it outlives its limit: {job:?}");
        }
    }

    fn choose(&self, index: Index, wanted: fn(&Lease) -> bool) -> Option<LeaseId> {
        let leases = self.node.state.ledger.leases().filter(|it| wanted(it));
        pick(index, leases.map(|it| it.id).collect())
    }

    /// Any such input may be refused.
    fn send_for(
        &mut self,
        index: Index,
        wanted: fn(&Lease) -> bool,
        input: impl FnOnce(LeaseId) -> Input,
    ) {
        if let Some(id) = self.choose(index, wanted) {
            drop(self.node.handle(input(id)));
        }
    }

    /// A client may read whatever the ledger has.
    fn note_promises(&mut self) {
        for lease in self.node.state.ledger.leases() {
            let promise = self.promises.entry(lease.id).or_default();
            (promise.devices, promise.time) = (lease.devices().to_vec(), lease.terms.time);
        }
    }

    fn restart_if_dead(&mut self) {
        let mut at_start = false;
        while self.node.world.daemon_is_dead() {
            self.counts.crashes += 1;
            self.counts.crashes_at_start += u64::from(at_start);
            self.counts.crashes_on_full_disk += u64::from(self.node.world.store_fails);
            self.check_promises();
            self.node.world.effects_left = self.next_crash.take();
            self.node.restart();
            (at_start, self.started) = (true, self.node.now().uptime);
        }
    }

    fn check_promises(&mut self) {
        let World { stored, closed, .. } = &self.node.world;
        self.promises.retain(|id, _| !closed.contains_key(id));
        for (id, promise) in &self.promises {
            let lease = stored.get(id).unwrap_or_else(|| panic!("lease {id} is lost"));
            assert!(!promise.released || lease.outcome.is_some(), "a release is lost: {lease:?}");
            // It may have given back some devices just before the crash.
            let given = lease.reservation().map(|it| it.given_back.clone()).unwrap_or_default();
            let is_kept = |it: &Allocation| lease.devices().contains(it) || given.contains(&it.id);
            assert!(promise.devices.iter().all(is_kept), "a grant is lost: {promise:?} {lease:?}");
            let is_extended = promise.devices.is_empty() || lease.terms.time >= promise.time;
            assert!(is_extended, "an extension is lost: {promise:?} {lease:?}");
        }
    }
}

fn pick<T: Copy>(index: Index, among: Vec<T>) -> Option<T> {
    (!among.is_empty()).then(|| *index.get(&among))
}
