use hostler_sdk::fake::{admission_request, requester};

use super::*;

#[test]
fn only_a_guest_is_limited() {
    let decide = |group, gpus| Rule::admit(&admission_request(requester("bob", &[group]), gpus));
    assert!(matches!(decide("staff", 8), Ok(Decision::Accept)));
    assert!(matches!(decide("guests", 2), Ok(Decision::Refuse(_))));
    let Ok(Decision::Narrow(narrowing)) = decide("guests", 1) else { panic!("not narrowed") };
    assert_eq!(narrowing.time_limit_ms, Some(TWO_HOURS_MS));
}
