//! What admission plugins can and cannot do to a request.

use std::collections::BTreeSet;

use super::*;
use crate::{
    Application, ApplicationKind, Code, Decision, DeviceId, FactsWanted, Members, Narrowing,
    Refusal,
};

const HOUR: Duration = Duration::from_hours(1);
const JOB: Applicant = Applicant { kind: ApplicationKind::Job, admin: false, jobs: 1 };

type Answer = Result<Decision, String>;

fn site() -> Ledger {
    let queue = |name: &str| Queue { name: name.into(), ..Queue::default() };
    let members = Some(Members { users: Vec::new(), groups: vec!["staff".into()] });
    let queues =
        [Queue { max_time: Some(HOUR), ..queue("short") }, Queue { members, ..queue("staff") }];
    let mut ledger = ledger(mixed());
    ledger.set_queues(Queues::new(queues, HOUR, HOUR));
    ledger
}

fn draft(id: u64, words: &str, hours: Option<u32>) -> Lease {
    let mut lease = waiter(id, request(words), None);
    (lease.terms.queue, lease.terms.time) = (Queues::DEFAULT.into(), hours.map(|it| it * HOUR));
    lease
}

fn ids(words: &str) -> BTreeSet<DeviceId> {
    request(words).devices
}

fn narrow(change: impl FnOnce(&mut Narrowing)) -> Answer {
    let mut narrowing = Narrowing { reason: "why".into(), ..Narrowing::default() };
    change(&mut narrowing);
    Ok(Decision::Narrow(narrowing))
}

/// The plugins are called `p0`, `p1` and so on. Returns what each was shown.
fn judge(
    ledger: &Ledger,
    lease: &mut Lease,
    applicant: Applicant,
    answers: &[Answer],
) -> Result<Vec<Application>, Refusal> {
    let (plugins, mut shown) =
        (Vec::from_iter((0..answers.len()).map(|at| format!("p{at}"))), vec![]);
    ledger.judge(lease, applicant, &plugins, START, |_, application, _| {
        shown.push(application.clone());
        answers[shown.len() - 1].clone()
    })?;
    Ok(shown)
}

#[test]
fn each_plugin_sees_what_the_last_left_and_cannot_undo_it() {
    let (ledger, mut lease) = (site(), draft(1, "a.com/gpu=1", Some(9)));
    let answers = [
        narrow(|it| (it.time, it.except) = (Some(2 * HOUR), ids("a0"))),
        narrow(|it| (it.time, it.only) = (Some(5 * HOUR), Some(ids("a0 a1 a2")))),
        Ok(Decision::Accept),
    ];
    let shown = judge(&ledger, &mut lease, JOB, &answers).unwrap();
    let seen = |at: usize| (shown[at].requester.time.unwrap(), &shown[at].ruled_out[..]);
    assert_eq!([seen(0), seen(1)], [(9 * HOUR, &[][..]), (2 * HOUR, &[0])]);
    assert_eq!(seen(2), (2 * HOUR, &[0, 3, 4, 5, 6, 7][..]));
    let notes = [
        "plugin p0 limits it to 2h and keeps it off a.com/gpu:0: why",
        "plugin p1 keeps it off a.com/gpu:3: why",
    ];
    assert_eq!(lease.terms.admission, notes);

    // A submitted job is judged again for each attempt.
    let before = lease.clone();
    judge(&ledger, &mut lease, JOB, &answers).unwrap();
    assert_eq!(lease, before);
}

#[test]
fn move_needs_membership_and_never_lengthens_the_time_limit() {
    let moved = |queue: &str, hours, groups: &[&str]| {
        let mut lease = draft(1, "gpu=1", hours);
        lease.terms.groups = groups.iter().map(|&it| it.into()).collect();
        let answer = narrow(|it| (it.queue, it.time) = (Some(queue.into()), Some(7 * HOUR)));
        let judged = judge(&site(), &mut lease, JOB, &[answer]);
        judged.map(|_| (lease.terms.queue, lease.terms.time.unwrap())).map_err(|it| it.error)
    };
    assert_eq!(moved("short", Some(3), &[]), Ok(("short".into(), HOUR)));
    assert_eq!(moved("short", None, &[]), Ok(("short".into(), HOUR)));
    assert_eq!(moved("staff", Some(3), &["staff"]), Ok(("staff".into(), 3 * HOUR)));
    assert!(moved("staff", Some(3), &[]).unwrap_err().contains("not a member of queue staff"));
}

#[test]
fn move_to_a_queue_that_does_not_exist_is_a_failure_which_admins_pass() {
    let (ledger, mut lease) = (site(), draft(1, "gpu=1", None));
    let answers = [narrow(|it| it.queue = Some("gone".into()))];
    let refusal = judge(&ledger, &mut lease, JOB, &answers).unwrap_err();
    assert!(refusal.error.starts_with("admission plugin p0 failed: it names the queue"));
    judge(&ledger, &mut lease, Applicant { admin: true, ..JOB }, &answers).unwrap();
    assert_eq!(lease.terms.queue, Queues::DEFAULT);
}

#[test]
fn failure_refuses_all_but_admins_whom_the_other_plugins_still_bind() {
    let (ledger, admin) = (site(), Applicant { admin: true, ..JOB });
    let answers = [Err("is not loaded".into()), narrow(|it| it.time = Some(HOUR))];
    let refusal = judge(&ledger, &mut draft(1, "gpu=1", None), JOB, &answers).unwrap_err();
    assert_eq!(refusal.code, Code::Failed);
    assert!(refusal.error.starts_with("admission plugin p0 is not loaded"));

    let mut lease = draft(1, "gpu=1", None);
    judge(&ledger, &mut lease, admin, &answers).unwrap();
    assert_eq!(lease.terms.time, Some(HOUR));
    assert!(lease.terms.admission[0].ends_with("p0 is not loaded"));
    let refusal = judge(&ledger, &mut lease, admin, &[Ok(Decision::Refuse("no".into()))]);
    assert_eq!(refusal.unwrap_err().code, Code::Forbidden);
}

#[test]
fn narrowed_waiter_leaves_other_devices_to_those_behind_it() {
    let (mut ledger, mut lease) = (site(), draft(2, "a.com/gpu=1", None));
    ask(&mut ledger, 1, "a1", None);
    judge(&ledger, &mut lease, JOB, &[narrow(|it| it.only = Some(ids("a1")))]).unwrap();
    ledger.put(lease);
    ask(&mut ledger, 3, "a.com/gpu=3", None);
    assert_eq!((held(&ledger, 2), held(&ledger, 3)), (vec![], vec!["a0", "a2", "a3"]));
    ledger.remove(LeaseId(1));
    serve(&mut ledger);
    assert_eq!(held(&ledger, 2), ["a1"]);
}

#[test]
fn request_that_narrowing_makes_impossible_is_told_by_whom_and_why() {
    for words in ["a.com/gpu=4", "a0"] {
        let (ledger, mut lease) = (site(), draft(1, words, None));
        judge(&ledger, &mut lease, JOB, &[narrow(|it| it.except = ids("a0"))]).unwrap();
        let cause = ledger.admit_lease(&lease).unwrap_err().cause;
        assert!(
            cause.contains("a.com/gpu:0 is ruled out by p0; plugin p0 keeps it off"),
            "{cause}"
        );
    }
}

#[test]
fn cards_id_covers_partitions_that_are_made_later() {
    let part = |card: &str| Device {
        parent: Some(card.parse().unwrap()),
        ..device("new", 0, "a.com/part", 50)
    };
    let narrowed = |answer| {
        let mut lease = draft(1, "gpu=1", None);
        judge(&site(), &mut lease, JOB, &[answer]).unwrap();
        ["a0", "a1"].map(|card| lease.request.may_have(&part(card)))
    };
    assert_eq!(narrowed(narrow(|it| it.only = Some(ids("a0")))), [true, false]);
    assert_eq!(narrowed(narrow(|it| it.except = ids("a0"))), [false, true]);
}

#[test]
fn extension_is_refused_if_it_would_need_another_queue_or_other_devices() {
    let mut ledger = site();
    ask(&mut ledger, 1, "a.com/gpu=1", None);
    let extend = |answer| {
        let (mut lease, kind) =
            (ledger.get(LeaseId(1)).unwrap().clone(), ApplicationKind::Extension);
        judge(&ledger, &mut lease, Applicant::new(kind, false), &[answer]).map_err(|it| it.error)
    };
    let shown = extend(narrow(|it| it.except = ids("a1"))).unwrap();
    assert_eq!(shown[0].request.devices, ids("a0"));
    assert!(extend(narrow(|it| it.except = ids("a0"))).unwrap_err().ends_with("has a.com/gpu:0)"));
    let moved = extend(narrow(|it| it.queue = Some("short".into())));
    assert!(moved.unwrap_err().contains("cannot move to queue short"));
}

#[test]
fn only_the_wanted_facts_are_gathered_and_inner_leases_hold_nothing() {
    let (mut ledger, asking) = (site(), draft(9, "gpu=1", None));
    ask(&mut ledger, 1, "a1 a2", None);
    ask(&mut ledger, 2, "a1", Some(1));
    assert_eq!(ledger.facts(FactsWanted::default(), [&asking], START), Default::default());
    let wanted = FactsWanted { holdings: true, now: true, ..FactsWanted::default() };
    ledger.set_clock(WallClock { ahead_ms: 60_000, zone: jiff::tz::offset(-2).to_time_zone() });
    let facts = ledger.facts(wanted, [&asking], START + 5 * HOUR);
    assert_eq!(
        Vec::from_iter(facts.holdings.iter().map(|it| (it.device, it.lease.0))),
        [(1, 1), (2, 1)]
    );
    assert_eq!((facts.now.civil.hour(), facts.now.civil.minute()), (3, 1));
}
