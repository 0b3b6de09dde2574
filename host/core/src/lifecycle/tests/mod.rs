//! The state machine on a virtual clock, with a store, a kernel and processes that the test controls.

mod crashes;
mod exits;
mod idle;
mod kinds;
mod scheduler;
mod world;

use std::sync::Arc;
use std::time::SystemTime;

use world::World;

use super::*;
use crate::{
    Choice, Claim, Device, DeviceId, EligibleDevices, Findings, Grant, Inventory, LeaseKind, Queue,
    Ranking, Request, Reservation, Situation, Steps, Terms, User, WHOLE,
};

const GPUS: u32 = 4;
const ENTER_WITHIN: Duration = Duration::from_secs(60);
const JOB: LeaseKind = LeaseKind::Job { attached: true, container: false };
const NO_JOB: LeaseKind = LeaseKind::Job { attached: false, container: false };

fn reservation() -> LeaseKind {
    LeaseKind::Reservation(Reservation { requester: Some((1, 1)), ..Default::default() })
}

fn external() -> LeaseKind {
    LeaseKind::External(Claim::default())
}

struct FirstFit;

impl Policies for FirstFit {
    fn rank(&self, _: &Queue, situation: &Situation) -> Ranking {
        situation.oldest_first()
    }

    fn choose(&self, _: &Ledger, eligible: EligibleDevices, _: &Lease) -> Choice {
        eligible.choose(|offer| offer.first_fit(String::new()))
    }
}

struct Node {
    state: State,
    world: World,
    clock: Duration,
}

impl Node {
    /// Every GPU is cleaned after a lease, and the first few are also `prepared` before one.
    fn new(prepared: u32) -> Self {
        let gpu = |index| Device {
            steps: Steps { prepare: index < prepared, clean_up: true },
            ..Device::new(format!("gpu{index}").parse().unwrap(), index, "a.com/gpu", "gpu")
        };
        let findings = Findings { devices: (0..GPUS).map(gpu).collect(), ..Default::default() };
        let mut ledger = Ledger::default();
        ledger.set_inventory(Arc::new(Inventory::join([("test", &findings)])));
        Self {
            state: State::new(ledger, LeaseId(0), ENTER_WITHIN),
            world: World::default(),
            clock: Duration::ZERO,
        }
    }

    fn now(&self) -> Now {
        Now { uptime: Uptime(self.clock), time: SystemTime::UNIX_EPOCH + self.clock }
    }

    fn handle_all(&mut self, inputs: impl IntoIterator<Item = Input>) -> Result<(), Rejection> {
        let cx = &mut Context { now: self.now(), policies: &FirstFit, executor: &mut self.world };
        let handled = inputs.into_iter().try_for_each(|input| self.state.handle(input, cx));
        self.state.settle(cx);
        handled
    }

    fn handle(&mut self, input: Input) -> Result<(), Rejection> {
        self.handle_all([input])
    }

    /// An external lease comes with the last `gpus` devices.
    fn draft(&self, kind: LeaseKind, gpus: u32) -> Lease {
        let request = Request { resources: [("gpu".into(), gpus)].into(), ..Default::default() };
        let (user, time) =
            (User { uid: 1000, name: "ann".into() }, SystemTime::UNIX_EPOCH + self.clock);
        let mut lease = Lease {
            kind,
            ..Lease::new(self.state.next_id(), user, request, Terms::default(), time)
        };
        if lease.is_external() {
            let shares = (GPUS - gpus..GPUS).map(|at| (at as usize, WHOLE)).collect();
            let grant =
                Grant::of_shares(self.state.ledger.inventory(), &shares, String::new(), time);
            lease.grant =
                Some(Grant { preparing: grant.devices.iter().any(|it| it.steps.prepare), ..grant });
        }
        lease
    }

    fn submit(&mut self, lease: Lease) -> LeaseId {
        let id = lease.id;
        self.handle(Input::Submit { lease, wait: true }).unwrap();
        id
    }

    fn ask(&mut self, kind: LeaseKind, gpus: u32) -> LeaseId {
        self.submit(self.draft(kind, gpus))
    }

    fn end(&mut self, id: LeaseId) -> Result<(), Rejection> {
        self.handle(Input::End(id, Outcome::Released, None))
    }

    fn state_of(&self, id: LeaseId) -> Option<LeaseState> {
        self.state.ledger.state(id)
    }

    /// The steps that will finish, which watching does not.
    fn steps(&self) -> Vec<(LeaseId, Step)> {
        self.world.running.iter().copied().filter(|&(_, step)| step != Step::Watch).collect()
    }

    fn finish(&mut self, (id, step): (LeaseId, Step)) {
        assert!(self.world.running.remove(&(id, step)));
        if step == Step::CleanUp {
            self.world.users.retain(|(user, _), _| *user != id);
        }
        drop(self.handle(if step == Step::Prepare {
            Input::Prepared(id, Ok(()))
        } else {
            Input::Finished(id, step)
        }));
    }

    /// Gives the steps in the order in which they ran.
    fn finish_all(&mut self) -> Vec<(LeaseId, Step)> {
        Vec::from_iter(std::iter::from_fn(|| {
            self.steps().first().copied().inspect(|&it| self.finish(it))
        }))
    }

    /// Ticks whenever the state machine asks for that.
    fn pass(&mut self, time: Duration) {
        let until = self.clock + time;
        while let Some(Uptime(due)) = self.state.next_tick(self.now()).filter(|it| it.0 <= until) {
            self.clock = self.clock.max(due);
            self.handle(Input::Tick).unwrap();
        }
        self.clock = until;
    }

    /// The daemon dies with its steps, and the next one has only the store.
    fn restart(&mut self) {
        let (old, mut ledger) = (&self.state.ledger, Ledger::default());
        ledger.set_inventory(old.inventory().clone());
        ledger.set_queues(old.queues().clone());
        ledger
            .set_availability((0..GPUS as usize).map(|at| old.availability(at).clone()).collect());
        let last_id = self.world.stored.keys().chain(self.world.closed.keys()).max();
        self.state = State::new(ledger, last_id.copied().unwrap_or(LeaseId(0)), ENTER_WITHIN);
        self.world.recover();
        self.handle_all(self.world.stored.clone().into_values().map(Input::Restore)).unwrap();
    }
}
