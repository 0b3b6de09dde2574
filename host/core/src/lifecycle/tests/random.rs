//! Random requests, exits, faults, failed commits and restarts. [`World`] checks at each step that
//! no device has two owners.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::Availability;

#[derive(Clone, Debug)]
enum Action {
    Ask {
        kind: Box<LeaseKind>,
        gpus: u32,
        minutes: Option<u64>,
        within: Option<Index>,
    },
    Attach(Index),
    End(Index),
    /// With one bit for each GPU.
    GiveBack(Index, u8),
    Finish(Index),
    Pass(u64),
    /// One bit for each GPU.
    Faults(u8),
    StoreFails(bool),
    KernelFails(bool),
    Restart,
}

fn action() -> impl Strategy<Value = Action> {
    let kind = prop::sample::select(vec![JOB, JOB, NO_JOB, reservation(), external()]);
    let ask =
        (kind, 1..=GPUS, prop::option::of(1..5u64), prop::option::weighted(0.3, any::<Index>()));
    prop_oneof![
        8 => ask.prop_map(|(kind, gpus, minutes, within)| Action::Ask { kind: Box::new(kind), gpus, minutes, within }),
        2 => any::<Index>().prop_map(Action::Attach),
        4 => any::<Index>().prop_map(Action::End),
        3 => (any::<Index>(), any::<u8>()).prop_map(|(index, set)| Action::GiveBack(index, set)),
        12 => any::<Index>().prop_map(Action::Finish),
        2 => (1..90u64).prop_map(Action::Pass),
        1 => (any::<u8>(), any::<u8>()).prop_map(|(a, b)| Action::Faults(a & b)),
        2 => prop::bool::weighted(0.3).prop_map(Action::StoreFails),
        1 => prop::bool::weighted(0.3).prop_map(Action::KernelFails),
        1 => Just(Action::Restart),
    ]
}

fn pick<T: Copy>(index: Index, among: Vec<T>) -> Option<T> {
    (!among.is_empty()).then(|| *index.get(&among))
}

fn act(node: &mut Node, action: Action) {
    let leases = |wanted: fn(&Lease) -> bool| {
        Vec::from_iter(node.state.ledger.leases().filter(|it| wanted(it)).map(|it| it.id))
    };
    match action {
        Action::Ask { kind, gpus, minutes, within } => {
            let mut lease = node.draft(*kind, gpus);
            lease.terms.time = minutes.map(Duration::from_mins);
            if lease.has_job() {
                lease.within = within.and_then(|index| pick(index, leases(Lease::has_job)));
            }
            // A manager hands out only what it knows to be free.
            let is_free = |at| node.state.ledger.booked(at as usize) == 0;
            if !lease.is_external() || (GPUS - gpus..GPUS).all(is_free) {
                drop(node.handle(Input::Submit { lease, wait: true }));
            }
        }
        Action::Attach(index) => drop(
            pick(index, leases(|it| it.kind == NO_JOB)).map(|id| node.handle(Input::Attach(id))),
        ),
        Action::End(index) => drop(pick(index, leases(|_| true)).map(|id| node.end(id))),
        Action::GiveBack(index, set) => {
            let gpus = (0..GPUS).filter(|at| set >> at & 1 == 1);
            let devices = gpus.map(|at| format!("gpu{at}").parse().unwrap()).collect();
            if let Some(id) = pick(index, leases(Lease::is_reservation)) {
                drop(node.handle(Input::GiveBack { id, devices, why: String::new() }));
            }
        }
        Action::Finish(index) => {
            pick(index, node.steps()).into_iter().for_each(|step| node.finish(step))
        }
        Action::Pass(seconds) => node.pass(Duration::from_secs(seconds)),
        Action::Faults(set) => {
            let of = |at| {
                if set >> at & 1 == 1 {
                    Availability::Unhealthy(String::new())
                } else {
                    Availability::Ready
                }
            };
            node.state.ledger.set_availability((0..GPUS).map(of).collect());
            node.handle(Input::Reconsider).unwrap();
        }
        Action::StoreFails(fails) => node.world.store_fails = fails,
        Action::KernelFails(fails) => node.world.kernel_fails = fails,
        Action::Restart => node.restart(),
    }
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_device_has_two_owners_and_every_waiter_is_served(actions in prop::collection::vec(action(), 1..120)) {
        let mut node = Node::new(1);
        actions.into_iter().for_each(|action| act(&mut node, action));
        for action in [Action::StoreFails(false), Action::KernelFails(false), Action::Faults(0)] {
            act(&mut node, action);
        }
        node.pass(RETRY);

        // From here on a lease ends only after it has been active, so each waiter must get there.
        while node.state.ledger.leases().next().is_some() {
            let finished = node.finish_all();
            let active = node.state.ledger.leases().filter(|it| it.state() == LeaseState::Active).last();
            match active.map(|lease| lease.id) {
                Some(id) => node.end(id).unwrap(),
                None => assert!(!finished.is_empty(), "stuck: {:?}", Vec::from_iter(node.state.ledger.leases())),
            }
        }
        assert!(node.world.stored.is_empty() && node.world.users.is_empty());
    }
}
