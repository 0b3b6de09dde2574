//! Each kind of lease in each state, and what a failing store or kernel does to it.

use LeaseState::*;
use Step::*;

use super::*;
use crate::{Availability, Maintenance, Obstacle};

const HOUR: Duration = Duration::from_secs(3600);

fn timed(node: &Node, kind: LeaseKind, gpus: u32) -> Lease {
    let mut lease = node.draft(kind, gpus);
    lease.terms.time = Some(HOUR);
    lease
}

#[test]
fn kind_and_state_select_the_steps_that_follow_an_end() {
    let all = [Notify, Terminate, AwaitHolders, CleanUp];
    let cases: [(_, _, &[Step]); 11] = [
        (NO_JOB, Waiting, &[]),
        (NO_JOB, Preparing, &[]),
        (NO_JOB, Active, &[]),
        (JOB, Waiting, &[Terminate]),
        (JOB, Preparing, &[Terminate]),
        (JOB, Active, &all),
        (reservation(), Waiting, &[]),
        (reservation(), Preparing, &[Notify]),
        (reservation(), Active, &all),
        (external(), Preparing, &[AwaitHolders, CleanUp]),
        (external(), Active, &[AwaitHolders, CleanUp]),
    ];
    for (kind, state, expected) in cases {
        for restarts in [false, true] {
            let mut node = Node::new(if state == Preparing { GPUS } else { 0 });
            if state == Waiting {
                node.ask(JOB, GPUS);
            }
            let id = node.ask(kind.clone(), 1);
            assert_eq!(node.state_of(id), Some(state));
            node.end(id).unwrap();
            if restarts {
                node.restart();
            }
            let steps =
                node.finish_all().into_iter().map(|(_, step)| step).filter(|&it| it != Prepare);
            assert_eq!(Vec::from_iter(steps), expected, "{kind:?} while {state}");
            assert_eq!((node.state_of(id), node.world.closed[&id]), (None, Outcome::Released));
        }
    }
}

#[test]
fn waiter_starts_only_after_the_last_step_of_the_lease_before_it() {
    let mut node = Node::new(0);
    let [first, second] = [GPUS, 1].map(|gpus| node.ask(JOB, gpus));
    node.end(first).unwrap();
    for step in [Notify, Terminate, AwaitHolders, CleanUp] {
        assert_eq!([first, second].map(|id| node.state_of(id)), [Some(Releasing), Some(Waiting)]);
        node.finish((first, step));
    }
    assert_eq!(node.state_of(second), Some(Active));
}

#[test]
fn inner_lease_ends_once_it_is_told_why_and_closes_before_the_search_for_holders() {
    let mut node = Node::new(0);
    let outer = node.ask(JOB, 2);
    let inner = node.submit(Lease { within: Some(outer), ..node.draft(JOB, 1) });
    node.handle(Input::End(outer, Outcome::OutOfTime, None)).unwrap();
    assert_eq!(node.state_of(inner), Some(Active));
    node.finish((outer, Notify));
    let cause = node.state.ledger.get(inner).unwrap().ending().to_string();
    assert_eq!(cause, "was released: lease 1, which it ran within, reached its time limit");
    let rest = [
        (outer, Terminate),
        (inner, Notify),
        (inner, Terminate),
        (outer, AwaitHolders),
        (outer, CleanUp),
    ];
    assert_eq!(node.finish_all(), rest);
}

#[test]
fn grant_that_cannot_be_stored_never_happens_and_is_tried_again() {
    let mut node = Node::new(0);
    node.state.ledger.pause(None);
    let waiter = node.ask(JOB, 1);
    node.world.store_fails = true;
    node.state.ledger.resume();
    let lease = node.draft(JOB, 1);
    assert!(matches!(
        node.handle(Input::Submit { lease, wait: true }),
        Err(Rejection::NotStored(_))
    ));
    node.pass(HOUR);
    assert_eq!((node.state.ledger.leases().count(), node.state_of(waiter)), (1, Some(Waiting)));
    node.world.store_fails = false;
    node.pass(RETRY);
    assert_eq!(node.state_of(waiter), Some(Active));
}

#[test]
fn repeated_release_succeeds_only_once_it_is_stored() {
    let mut node = Node::new(0);
    let id = node.ask(reservation(), 1);
    node.world.store_fails = true;
    for _ in 0..2 {
        assert!(matches!(node.end(id), Err(Rejection::EndNotStored(..))));
    }
    node.world.store_fails = false;
    node.end(id).unwrap();
    node.restart();
    assert_eq!(node.state_of(id), Some(Releasing));
}

#[test]
fn job_ends_on_a_full_disk_but_keeps_its_devices_until_that_is_stored() {
    let mut node = Node::new(0);
    // Their earlier deadlines cannot be stored either, and must not hold up the job's.
    let unentered = [0; ENDED_AT_ONCE + 1].map(|gpus| node.ask(NO_JOB, gpus));
    let job = node.submit(timed(&node, JOB, 1));
    node.world.store_fails = true;
    node.pass(HOUR + RETRY);
    assert_eq!(node.finish_all().len(), 4);
    assert!(node.state.awaits_store(job) && node.world.closed.is_empty());
    node.world.store_fails = false;
    node.pass(RETRY);
    let expired = unentered.map(|id| (id, Outcome::Expired)).into_iter();
    assert_eq!(node.world.closed, expired.chain([(job, Outcome::OutOfTime)]).collect());
}

#[test]
fn lease_that_the_kernel_refuses_fails_and_frees_its_devices() {
    for kind in [NO_JOB, JOB, reservation(), external()] {
        let mut node = Node::new(0);
        node.world.kernel_fails = true;
        let id = node.ask(kind, 1);
        node.finish_all();
        assert_eq!(node.world.closed, [(id, Outcome::Failed)].into());
    }
}

#[test]
fn devices_open_only_once_prepared_and_a_restart_prepares_them_again() {
    let mut node = Node::new(GPUS);
    let [good, bad] = [1, 1].map(|gpus| node.ask(JOB, gpus));
    node.restart();
    assert_eq!((node.steps(), node.world.users.len()), (vec![(good, Prepare), (bad, Prepare)], 0));
    node.finish((good, Prepare));
    node.handle(Input::Prepared(bad, Err("no image".into()))).unwrap();
    assert_eq!(Vec::from_iter(node.world.users.keys().map(|it| it.0)), [good]);
    assert_eq!(
        node.state.ledger.get(bad).unwrap().ending().to_string(),
        "could not start: no image"
    );
}

#[test]
fn lease_without_a_process_frees_its_devices_if_the_end_of_their_preparation_cannot_be_stored() {
    let mut node = Node::new(GPUS);
    let id = node.ask(NO_JOB, 1);
    node.world.store_fails = true;
    node.finish((id, Prepare));
    node.world.store_fails = false;
    node.pass(RETRY);
    assert_eq!(node.world.closed, [(id, Outcome::Failed)].into());
}

#[test]
fn waiter_without_a_process_lasts_while_it_is_renewed_and_one_process_may_enter_it() {
    let mut node = Node::new(0);
    node.ask(JOB, GPUS);
    let [forgotten, renewed] = [1, 1].map(|gpus| node.ask(NO_JOB, gpus));
    let impatient =
        node.submit(Lease { wait_deadline: Some(Uptime(HOUR / 2)), ..node.draft(JOB, 1) });
    node.handle(Input::Renew(renewed, HOUR)).unwrap();
    node.pass(HOUR);
    node.handle(Input::Attach(renewed)).unwrap();
    assert_eq!(node.handle(Input::Attach(renewed)), Err(Rejection::Entered(renewed)));
    node.pass(HOUR);
    node.finish_all();
    assert_eq!(
        node.world.closed,
        [(forgotten, Outcome::Expired), (impatient, Outcome::TimedOut)].into()
    );
}

#[test]
fn waiter_whose_process_is_stopped_or_gone_is_passed_over() {
    let mut node = Node::new(0);
    let [first, gone, stopped, next] = [GPUS; 4].map(|gpus| node.ask(JOB, gpus));
    node.world.statuses = [(gone, ProcessStatus::Ended), (stopped, ProcessStatus::Stopped)].into();
    node.end(first).unwrap();
    node.finish_all();
    assert_eq!(
        [gone, stopped, next].map(|id| node.state_of(id)),
        [None, Some(Waiting), Some(Active)]
    );
}

#[test]
fn extension_moves_the_deadline_and_in_maintenance_needs_an_admin() {
    let mut node = Node::new(0);
    let id = node.submit(timed(&node, reservation(), 1));
    let maintenance =
        Maintenance { user: "root".into(), note: None, since: SystemTime::UNIX_EPOCH };
    node.state.ledger.pause(Some(maintenance.clone()));
    let mut extend =
        |time, admin| node.handle(Input::Extend { id, time, user: "ann".into(), admin });
    let denied = |why| Err(Rejection::NotExtended(id, why));
    assert_eq!(
        extend(HOUR / 2, true),
        denied(ExtensionDenied::Shorter { has: HOUR, asked: HOUR / 2 })
    );
    assert_eq!(extend(2 * HOUR, false), denied(ExtensionDenied::Maintenance(maintenance)));
    assert_eq!([extend(2 * HOUR, true), extend(2 * HOUR, false)], [Ok(()), Ok(())]);
    assert_eq!(node.state.next_tick(node.now()), Some(Uptime(2 * HOUR)));
}

#[test]
fn request_that_may_not_wait_is_told_what_is_in_its_way() {
    let mut node = Node::new(0);
    let mut availability = vec![Availability::Ready; GPUS as usize];
    availability[0] = Availability::Unhealthy("hot".into());
    node.state.ledger.set_availability(availability);
    node.ask(JOB, 1);
    let mut refusal = |gpus| {
        node.handle(Input::Submit { lease: node.draft(JOB, gpus), wait: false }).unwrap_err()
    };
    assert!(
        matches!(refusal(GPUS), Rejection::Impossible(it) if it.cause.ends_with("gpu 0 is unhealthy (hot)"))
    );
    let Rejection::Busy(_, reasons) = refusal(GPUS - 1) else { panic!("it is not busy") };
    assert_eq!(
        (reasons.obstacle(), &*reasons.to_string()),
        (Obstacle::Leases, "held by lease 1 (ann)")
    );
}
