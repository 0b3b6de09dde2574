use hostler_sdk::fake::{self, Machine};

use super::*;

fn request(group: &str, hour: u8, minute: u8) -> Request {
    let request = fake::admission_request(fake::requester("alice", &[group]), 1);
    Request { starts: fake::local_time(hour, minute), ..request }
}

/// `None` if the student is refused.
fn minutes_given(hour: u8, minute: u8) -> Option<u64> {
    match NightOnly::admit(&request("students", hour, minute)) {
        Ok(Decision::Narrow(narrowing)) => narrowing.time_limit_ms.map(|ms| ms / 60_000),
        Ok(Decision::Refuse(_)) => None,
        other => panic!("{other:?}"),
    }
}

#[test]
fn group_is_refused_by_day_and_gets_the_rest_of_the_night() {
    let given = [(19, 59), (20, 0), (0, 30), (6, 59), (7, 0)].map(|it| minutes_given(it.0, it.1));
    assert_eq!(given, [None, Some(11 * 60), Some(390), Some(1), None]);
}

#[test]
fn night_need_not_span_midnight() {
    Machine::new().setting("from", 1).setting("until", 5);
    assert_eq!([0, 1, 5, 23].map(|hour| minutes_given(hour, 0)), [None, Some(240), None, None]);
}

#[test]
fn other_groups_and_submissions_are_accepted_by_day() {
    let submission = Request { kind: "submission".into(), ..request("students", 12, 0) };
    for request in [request("staff", 12, 0), submission] {
        assert_eq!(NightOnly::admit(&request), Ok(Decision::Accept));
    }
}

#[test]
fn setting_that_is_no_hour_is_an_error() {
    for wrong in [hostler_sdk::Value::from(24), "20:00".into()] {
        Machine::new().setting("from", wrong);
        assert!(NightOnly::admit(&request("students", 22, 0)).is_err());
    }
}

#[test]
fn group_that_is_no_text_is_an_error() {
    Machine::new().setting("group", 1001);
    assert!(NightOnly::admit(&request("1001", 12, 0)).is_err());
}
