use hostler_sdk::fake;

use super::*;

fn request() -> Request {
    fake::admission_request(fake::requester("alice", &[]), 1)
}

#[test]
fn job_without_a_time_limit_is_told_how_to_give_one() {
    let refusal = |kind: &str| match RequireTime::admit(&Request { kind: kind.into(), ..request() })
    {
        Ok(Decision::Refuse(reason)) => reason,
        other => panic!("{other:?}"),
    };
    assert!(refusal("job").ends_with("like --time 4h"));
    assert!(refusal("container").contains("within `hostler run"));
}

#[test]
fn job_with_a_time_limit_and_an_admins_job_are_accepted() {
    let mut limited = request();
    limited.requester.time_limit_ms = Some(60_000);
    for request in [limited, Request { admin: true, ..request() }] {
        assert_eq!(RequireTime::admit(&request), Ok(Decision::Accept));
    }
}
