//! A device that is kept free for a reset.

use super::*;

fn resetting() -> Availability {
    Availability::Resetting("about to be reset".into())
}

#[test]
fn request_waits_for_a_reset_and_holds_nothing_back_meanwhile() {
    let mut node = Node::new(2, []);
    node.set(0, resetting());
    let [both, one] = ["2", "1 bob"].map(|words| node.ask(words));
    assert!(!node.runs(both) && node.runs(one));
    node.finish(one);
    assert!(node.why(both).contains("0 is about to be reset"));
    node.set(0, Availability::Ready);
    assert!(node.runs(both));
}

#[test]
fn booking_moves_off_the_device_or_begins_after_the_reset() {
    let mut node = Node::new(2, []);
    let booking = node.book("1 time=60", 10).unwrap();
    node.set(0, resetting());
    assert_eq!(node.devices(booking), [1]);
    node.set(1, resetting());
    node.pass(minutes(20));
    assert!(!node.runs(booking));
    node.set(1, Availability::Ready);
    assert!(node.runs(booking));
}

#[test]
fn waiter_that_has_preempted_for_the_device_does_not_go_before_the_reset() {
    let mut node = Node::new(1, [queue("urgent", 5)]);
    let victim = node.ask("1 preemptible");
    node.pass(minutes(60));
    let urgent = node.ask("1 q=urgent");
    assert_eq!(node.preempted(), [victim]);
    node.set(0, resetting());
    node.pass(minutes(10));
    assert!(!node.runs(urgent) && node.lease(urgent).nomination.is_none());
    node.set(0, Availability::Ready);
    assert!(node.runs(urgent));
}
