//! The state machine on a virtual clock, with a store, a kernel and processes that the test controls.

mod exits;
mod idle;
mod kinds;
mod random;
mod scheduler;

use std::sync::Arc;
use std::time::SystemTime;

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

/// All that is outside the daemon. It knows nothing of the ledger, and fails the test by itself.
#[derive(Default)]
struct World {
    store_fails: bool,
    kernel_fails: bool,
    stored: BTreeMap<LeaseId, Lease>,
    /// How each lease ended that has been closed.
    closed: BTreeMap<LeaseId, Outcome>,
    /// The steps that have been started and not finished.
    running: BTreeSet<(LeaseId, Step)>,
    /// For each device, the outermost lease whose processes may have it open, or have left data on it.
    users: BTreeMap<DeviceId, LeaseId>,
    statuses: BTreeMap<LeaseId, ProcessStatus>,
}

impl Executor for World {
    fn store(&mut self, Transition { lease, change, .. }: &Transition) -> Result<(), String> {
        if self.store_fails {
            return Err("the disk is full".into());
        }
        if matches!(change, Change::Close(_)) {
            assert!(
                self.stored.values().all(|it| it.within != Some(lease.id)),
                "an inner lease is left"
            );
            self.stored.remove(&lease.id);
            self.closed.insert(lease.id, lease.outcome.unwrap());
            return Ok(());
        }
        for other in
            self.stored.values().filter(|it| it.id != lease.id && it.within == lease.within)
        {
            assert!(
                other.devices().iter().all(|it| !lease.devices().contains(it)),
                "{other:?} and {lease:?}"
            );
        }
        let before = self.stored.insert(lease.id, lease.clone());
        if let Change::Split(split) = change {
            let (had, parts) = (before.unwrap(), [lease.devices(), split.devices()].concat());
            assert!(had.devices().iter().all(|it| parts.contains(it)), "a device is lost");
            assert_eq!(had.devices().len(), parts.len());
            assert!(self.stored.insert(split.id, (**split).clone()).is_none());
            self.users.extend(split.devices().iter().map(|it| (it.id.clone(), split.id)));
        }
        Ok(())
    }

    fn enforce(&mut self, _: &Ledger, lease: &Lease) -> Result<(), String> {
        assert_eq!(self.stored.get(&lease.id), Some(lease), "it is enforced before it is stored");
        if self.kernel_fails {
            return Err("the kernel refuses".into());
        }
        for held in if lease.within.is_none() { lease.devices() } else { &[] } {
            let user = self.users.get(&held.id);
            assert!(user.is_none_or(|&user| user == lease.id), "{user:?} still uses {}", held.id);
            if lease.was_usable() && lease.kind != NO_JOB {
                self.users.insert(held.id.clone(), lease.id);
            }
        }
        Ok(())
    }

    fn applied(&mut self, ledger: &mut Ledger, transition: &Transition, _: Option<LeaseState>) {
        // The fence follows the ledger here, and would open a device that is in no lease.
        let held = BTreeSet::from_iter(ledger.holding().flat_map(Lease::devices).map(|it| &it.id));
        let is_restoring = transition.change == Change::InMemory;
        assert!(is_restoring || self.users.keys().all(|it| held.contains(it)));
    }

    fn start(&mut self, id: LeaseId, step: Step) {
        assert!(self.running.insert((id, step)), "{step:?} of lease {id} runs twice at once");
    }

    fn process_status(&self, waiter: &Lease) -> ProcessStatus {
        self.statuses.get(&waiter.id).copied().unwrap_or(ProcessStatus::Running)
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
            self.world.users.retain(|_, user| *user != id);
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
        ledger
            .set_availability((0..GPUS as usize).map(|at| old.availability(at).clone()).collect());
        let last_id = self.world.stored.keys().chain(self.world.closed.keys()).max();
        self.state = State::new(ledger, last_id.copied().unwrap_or(LeaseId(0)), ENTER_WITHIN);
        self.world.running.clear();
        self.handle_all(self.world.stored.clone().into_values().map(Input::Restore)).unwrap();
    }
}
