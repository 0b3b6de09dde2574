//! Help for placement and ordering policies.

use std::cmp::Reverse;

use hostler_sdk::{Attribute, fake};

#[test]
fn rank_yields_to_required_devices_and_to_doubts_about_health() {
    let mut request = fake::request(3, 0..6);
    assert_eq!(request.lowest(|candidate| Reverse(candidate.device)), [5, 4, 3]);
    request.demands[0].required = vec![1];
    request.demands[0].candidates[5].last_resort = true;
    assert_eq!(request.lowest(|candidate| Reverse(candidate.device)), [1, 4, 3]);
}

#[test]
fn every_demand_is_met_from_its_own_candidates() {
    let mut request = fake::request(1, [2, 3]);
    request.demands.extend(fake::request(2, [7, 8, 9]).demands);
    assert_eq!(request.lowest(|candidate| candidate.device), [2, 7, 8]);
}

#[test]
fn waiters_of_equal_rank_go_oldest_first() {
    let waiters = [4, 1, 2, 1].map(|gpus| fake::waiter(0, gpus, 0));
    let situation = fake::situation(&[fake::account("alice", 0)], &waiters);
    let turns = situation.lowest_first("it is smaller", |waiter| waiter.wants[0]);
    assert_eq!(Vec::from_iter(turns.iter().map(|turn| turn.waiter)), [1, 3, 2, 0]);
    assert_eq!(turns[0].reason, "it is smaller");
}

#[test]
fn a_time_limit_is_read_from_the_attributes() {
    let mut waiter = fake::waiter(0, 1, 0);
    assert_eq!(waiter.time_limit_ms(), None);
    waiter.attributes.push(Attribute::new("time-limit-ms", 90_000));
    assert_eq!(waiter.time_limit_ms(), Some(90_000));
}
