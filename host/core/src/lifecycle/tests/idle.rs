//! A reservation that gives back devices, and which idle devices waiters need.

use LeaseState::*;
use Step::*;

use super::*;
use crate::{Amount, Amounts, Booking, Queues};

const HOUR: Duration = Duration::from_secs(3600);

fn gpus(indexes: &[u32]) -> Vec<DeviceId> {
    indexes.iter().map(|index| format!("gpu{index}").parse().unwrap()).collect()
}

fn give_back(node: &mut Node, id: LeaseId, indexes: &[u32]) -> Result<(), Rejection> {
    node.handle(Input::GiveBack { id, devices: gpus(indexes), why: String::new() })
}

fn held(node: &Node, id: LeaseId) -> Vec<DeviceId> {
    node.state.ledger.get(id).unwrap().devices().iter().map(|it| it.id.clone()).collect()
}

#[test]
fn given_device_is_free_only_after_its_teardown_wherever_the_daemon_dies() {
    let steps = [Notify, Terminate, AwaitHolders, CleanUp];
    for dies_before in 0..=steps.len() {
        let mut node = Node::new(0);
        let [reserved, waiter] = [node.ask(reservation(), GPUS), node.ask(JOB, 2)];
        let split = node.state.next_id();
        give_back(&mut node, reserved, &[1, 3]).unwrap();
        for &step in &steps[..dies_before] {
            assert_eq!(
                [split, waiter].map(|id| node.state_of(id)),
                [Some(Releasing), Some(Waiting)]
            );
            node.finish((split, step));
        }
        node.restart();
        let repeated = if dies_before < steps.len() { &steps[..] } else { &[] };
        assert!(node.finish_all().into_iter().eq(repeated.iter().map(|&step| (split, step))));
        assert_eq!([held(&node, reserved), held(&node, waiter)], [gpus(&[0, 2]), gpus(&[1, 3])]);
        assert_eq!(node.world.closed, [(split, Outcome::Idle)].into());
        assert_eq!(node.state.ledger.get(reserved).unwrap().request.to_string(), "2 GPUs");
    }
}

#[test]
fn nothing_is_given_back_unless_that_is_stored() {
    let mut node = Node::new(0);
    let reserved = node.ask(reservation(), 2);
    node.world.store_fails = true;
    assert!(matches!(give_back(&mut node, reserved, &[1]), Err(Rejection::NotStored(_))));
    assert_eq!((held(&node, reserved), node.steps()), (gpus(&[0, 1]), vec![]));
}

#[test]
fn only_a_reservation_without_jobs_gives_back_and_never_all() {
    let mut node = Node::new(0);
    let [job, reserved] = [JOB, reservation()].map(|kind| node.ask(kind, 2));
    for (id, indexes) in [(job, &[0][..]), (reserved, &[2, 3]), (reserved, &[0])] {
        give_back(&mut node, id, indexes).unwrap();
    }
    node.submit(Lease { within: Some(reserved), ..node.draft(JOB, 2) });
    give_back(&mut node, reserved, &[3]).unwrap();
    assert_eq!([held(&node, job), held(&node, reserved)], [gpus(&[0, 1]), gpus(&[2, 3])]);
    assert_eq!(node.state.ledger.leases().count(), 3);
}

#[test]
fn past_use_counts_each_device_once_and_no_waiter_is_passed_over() {
    let mut node = Node::new(0);
    let reserved = node.ask(reservation(), GPUS);
    node.ask(JOB, GPUS);
    node.pass(HOUR);
    let used = |node: &Node| {
        let ledger = &node.state.ledger;
        let account = ledger.account(ledger.get(reserved).unwrap());
        ledger.use_until(&account, SystemTime::UNIX_EPOCH + node.clock).used["a.com/gpu"]
    };
    let before = used(&node);
    give_back(&mut node, reserved, &[0]).unwrap();
    let releasing = used(&node);
    node.finish_all();
    assert!([releasing, used(&node)].iter().all(|it| (it - before).abs() < 1e-6));
    assert!(node.state.ledger.passed_over().is_empty());
}

/// Which of these leases are needed, if each is idle as a whole.
fn needed(node: &Node, idle: &[LeaseId]) -> Vec<LeaseId> {
    needed_beside(node, idle, &[])
}

fn needed_beside(node: &Node, idle: &[LeaseId], stopped: &[LeaseId]) -> Vec<LeaseId> {
    let spare = idle.iter().map(|&id| (id, held(node, id))).collect();
    let (ledger, is_stopped) = (&node.state.ledger, |it: &Lease| stopped.contains(&it.id));
    let needed = ledger.needed_of(spare, node.now(), &mut |_, it| it.oldest_first(), &is_stopped);
    BTreeSet::from_iter(needed.into_iter().map(|(id, _)| id)).into_iter().collect()
}

#[test]
fn only_as_many_idle_leases_are_needed_as_let_waiters_start() {
    let mut node = Node::new(0);
    let [a, b, pair] = [1, 1, 2].map(|gpus| node.ask(JOB, gpus));
    assert_eq!(needed(&node, &[a, b, pair]), []);
    node.ask(JOB, 2);
    assert_eq!(needed(&node, &[a]), []);
    assert_eq!(needed(&node, &[a, b, pair]), [a, b]);
    assert_eq!(needed(&node, &[a, pair, b]), [pair]);
    node.ask(JOB, 1);
    assert_eq!(needed(&node, &[b, pair, a]), [b, pair]);
}

#[test]
fn lease_that_is_ending_spares_an_idle_one_unless_an_outsider_holds_its_devices() {
    let mut node = Node::new(0);
    let [idle, ending, _] = [2, 2, 2].map(|gpus| node.ask(JOB, gpus));
    node.end(ending).unwrap();
    assert_eq!(needed(&node, &[idle]), []);
    node.state.ledger.set_lingering(ending, true);
    assert_eq!(needed(&node, &[idle]), [idle]);
}

#[test]
fn device_that_would_only_be_held_back_or_is_out_of_use_is_not_needed() {
    let mut node = Node::new(0);
    let [idle, _, large, _] = [1, GPUS - 1, GPUS, 1].map(|gpus| node.ask(JOB, gpus));
    assert_eq!(needed(&node, &[idle]), []);
    node.end(large).unwrap();
    node.finish_all();
    assert_eq!(needed(&node, &[idle]), [idle]);

    let mut availability = vec![crate::Availability::Ready; GPUS as usize];
    availability[0] = crate::Availability::Unhealthy(String::new());
    node.state.ledger.set_availability(availability);
    assert_eq!(needed(&node, &[idle]), []);
}

#[test]
fn waiter_at_its_limit_needs_only_a_lease_under_that_limit() {
    let mut node = Node::new(0);
    let per_user = Amounts::from([("gpu".into(), Amount::ONE)]);
    let queue = Queue { name: Queues::DEFAULT.into(), per_user, ..Queue::default() };
    node.state.ledger.set_queues(Queues::new([queue], HOUR, HOUR));
    let ben = User { uid: 1001, name: "ben".into() };
    let others = node.submit(Lease { user: ben, ..node.draft(JOB, 1) });
    let [own, _] = [1, 1].map(|gpus| node.ask(JOB, gpus));
    assert_eq!(needed(&node, &[others, own]), [own]);
}

#[test]
fn booking_needs_an_idle_lease_in_its_way_once_its_time_has_come() {
    let mut node = Node::new(0);
    let idle = node.ask(JOB, GPUS);
    let start = node.now().time + HOUR;
    let booking = Some(Booking::new(start, start + HOUR));
    let kind = LeaseKind::Reservation(Reservation { booking, ..Reservation::default() });
    node.handle(Input::Book { lease: node.draft(kind, 1), admin: true }).unwrap();
    assert_eq!(needed(&node, &[idle]), []);
    node.pass(HOUR);
    assert_eq!(needed(&node, &[idle]), [idle]);
}

#[test]
fn stopped_waiter_needs_nothing_and_hides_no_waiter_behind_it() {
    let mut node = Node::new(0);
    let [one, rest, stopped] = [1, GPUS - 1, GPUS].map(|gpus| node.ask(JOB, gpus));
    assert_eq!(needed_beside(&node, &[one, rest], &[stopped]), []);
    node.ask(JOB, GPUS - 1);
    assert_eq!(needed_beside(&node, &[one, rest], &[stopped]), [rest]);
}

#[test]
fn hundreds_of_idle_shares_that_free_no_device_are_not_needed() {
    let mut node = Node::new(0);
    let (whole, mut idle) = (node.ask(JOB, 1), Vec::new());
    let [busy, _] = [GPUS - 1, 1].map(|gpus| node.ask(JOB, gpus));
    let ledger = &mut node.state.ledger;
    let model = ledger.remove(busy).unwrap();
    for count in 0..600 {
        let (id, shares) = (LeaseId(10 + count), [(1 + count as usize / 200, 5)].into());
        let grant = Grant::of_shares(ledger.inventory(), &shares, String::new(), model.created);
        ledger.put(Lease { id, grant: Some(grant), ..model.clone() });
        // One share of each device is at work.
        idle.extend((count % 200 != 0).then_some(id));
    }
    idle.push(whole);
    assert_eq!(needed(&node, &idle), [whole]);
}
