//! Help for placement policies.

use std::cmp::Reverse;

use hostler_sdk::fake;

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
