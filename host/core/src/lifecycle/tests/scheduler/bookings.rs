use super::*;

fn started(node: &Node, id: LeaseId) -> Option<Duration> {
    node.lease(id).grant.as_ref().map(|it| it.time.duration_since(START).unwrap())
}

fn schedule(node: &mut Node, start: u64, end: Option<u64>) {
    let (start, end) = (START + minutes(start), end.map(|it| START + minutes(it)));
    let window = MaintenanceWindow { user: "root".into(), note: None, start, end };
    node.state.ledger.set_maintenance_window(Some(window));
    node.handle(Input::Reconsider).unwrap();
}

#[test]
fn job_that_would_run_into_a_booking_waits_and_holds_up_no_shorter_one() {
    let mut node = Node::new(2, []);
    let booking = node.book("2 bob time=60", 120).unwrap();
    let [endless, long, short] = ["1", "1 time=120", "1 time=119"].map(|words| node.ask(words));
    assert_eq!(
        node.why(endless),
        "it would run into the booking of lease 1 (bob) at Thu 1970-01-01 02:00 UTC, but a job with a time limit under 1h 59m could start now; held by lease 4 (ann)"
    );
    assert_eq!(node.estimate(long), Ok(180.0));
    node.pass(minutes(200));
    let starts = [short, booking, endless, long].map(|id| started(&node, id));
    assert_eq!(starts, [0, 120, 180, 180].map(|it| Some(minutes(it))));
}

#[test]
fn preemptible_job_runs_on_a_booked_device_and_is_gone_in_time() {
    let mut node = Node::new(2, []);
    let booking = node.book("1 bob time=60", 120).unwrap();
    let jobs = ["1 preemptible signal=USR1@3m"; 3].map(|words| node.ask(words));
    node.pass(minutes(120));
    assert_eq!((node.preempted(), started(&node, booking)), (vec![jobs[1]], Some(minutes(120))));
    assert!(!node.runs(jobs[2]), "it could not have had its minimum run time");
}

#[test]
fn refusal_says_when_the_devices_are_next_free() {
    let mut node = Node::new(2, []);
    node.ask("1 time=90");
    node.book("1 bob time=60", 100).unwrap();
    assert_eq!(
        node.book("2 time=30", 80).unwrap_err(),
        "cannot book 2 GPUs from Thu 1970-01-01 01:20 UTC for 30m: too few devices are free then; the next free time is Thu 1970-01-01 02:40 UTC"
    );
    assert!(node.book("2 time=30", 160).is_ok() && node.book("2 time=10", 90).is_ok());
    assert!(node.book("1 time=10", 0).unwrap_err().contains("that time has passed"));
    assert!(node.book("1 time=10", 15 * 24 * 60).unwrap_err().contains("at most 14d ahead"));
}

#[test]
fn bookings_and_jobs_together_stay_within_a_users_limit() {
    let mut node = Node::new(4, [Queue { per_user: gpus(2), ..queue("default", 0) }]);
    node.book("1 time=60", 60).unwrap();
    node.book("1 time=60", 120).unwrap();
    assert!(node.book("2 time=60", 90).unwrap_err().contains("allows each user 2 GPUs"));
    let jobs = ["1", "1", "1 time=30"].map(|words| node.ask(words));
    assert_eq!(jobs.map(|id| node.runs(id)), [true, false, true]);
    assert!(node.why(jobs[1]).contains("allows each user 2 GPUs"));
}

#[test]
fn booking_whose_device_fails_moves_to_an_equal_one_even_if_it_was_named() {
    let mut node = Node::new(6, []);
    let booking = node.book("gpu0 gpu1 time=60", 60).unwrap();
    for at in [1, 2, 3] {
        node.set(at, Availability::Unhealthy(String::new()));
    }
    assert_eq!(node.devices(booking), [0, 4]);
    node.set(4, Availability::Unhealthy(String::new()));
    node.pass(minutes(70));
    assert_eq!(started(&node, booking), None, "GPU 5 is another model");
    node.set(2, Availability::Ready);
    assert_eq!(
        (node.devices(booking), node.lease(booking).until()),
        (vec![0, 2], Some(START + minutes(120)))
    );
}

#[test]
fn job_without_a_time_limit_is_named_and_never_ended_for_a_booking() {
    let mut node = Node::new(2, []);
    let jobs = ["1", "1"].map(|words| node.ask(words));
    let [moved, lapsed] = [10, 30].map(|start| node.book("1 bob time=10", start).unwrap());
    let named = node.state.ledger.in_the_way_of_booking(node.lease(moved));
    assert_eq!(Vec::from_iter(named.iter().map(|it| it.id)), [jobs[0]]);
    node.pass(minutes(15));
    node.finish(jobs[1]);
    assert_eq!((node.devices(moved), started(&node, moved)), (vec![1], Some(minutes(15))));
    node.set(1, Availability::Unhealthy(String::new()));
    node.pass(minutes(60));
    assert!(node.runs(jobs[0]) && node.lease(lapsed).outcome == Some(Outcome::Lapsed));
}

#[test]
fn booking_passes_a_waiter_only_with_notice_and_never_an_overdue_one() {
    let mut node = Node::new(2, []);
    node.ask("2 time=5");
    node.ask("2 bob");
    assert!(
        node.book("1 time=10", 10)
            .unwrap_err()
            .ends_with("next free time is Thu 1970-01-01 01:01 UTC")
    );
    node.pass(minutes(10));
    node.ask("2 cy preemptible");
    assert!(node.book("1 time=10", 10).is_ok());
    node.ask("2 bob");
    assert!(node.book("1 time=10", 60).is_ok());
    node.pass(minutes(600));
    assert!(node.book("1 time=10", 60).unwrap_err().contains("requests wait for these devices"));
}

#[test]
fn waiter_that_has_preempted_does_not_start_late_into_a_booking() {
    let mut node = Node::new(2, [queue("urgent", 5)]);
    node.ask("2 preemptible");
    let booking = node.book("2 bob time=10", 60).unwrap();
    node.pass(minutes(1));
    let urgent = node.ask("2 q=urgent time=50");
    assert!(node.lease(urgent).nomination.is_some());
    node.clock += minutes(20);
    node.restart();
    node.pass(minutes(60));
    assert_eq!(
        [booking, urgent].map(|id| started(&node, id)),
        [60, 70].map(|it| Some(minutes(it)))
    );
}

#[test]
fn lease_is_not_extended_into_a_booking() {
    let mut node = Node::new(2, []);
    let id = node.ask("2 time=30");
    node.book("1 bob time=10", 60).unwrap();
    let mut extend = |time| {
        node.handle(Input::Extend { id, time: minutes(time), user: "root".into(), admin: true })
    };
    assert!(extend(60).is_ok());
    assert!(
        Refusal::from(extend(61).unwrap_err()).error.contains("run into the booking of lease 2")
    );
}

#[test]
fn booking_follows_the_wall_clock_when_that_is_set() {
    let mut node = Node::new(2, []);
    let booking = node.book("1 time=10", 60).unwrap();
    node.state.ledger.set_clock(WallClock { ahead_ms: 20 * 60_000, ..WallClock::default() });
    node.pass(minutes(45));
    assert_eq!(started(&node, booking), Some(minutes(40)));
}

#[test]
fn job_on_a_booking_keeps_it_from_lapsing() {
    let mut node = Node::new(2, []);
    let booking = node.book("1 time=600", 10).unwrap();
    node.pass(minutes(10));
    assert_eq!(node.state.ledger.lapse_of(node.lease(booking)), Some(START + minutes(70)));
    node.submit(Lease { within: Some(booking), ..node.draft("1") }).unwrap();
    assert_eq!(node.state.ledger.lapse_of(node.lease(booking)), None);
}

#[test]
fn scheduled_maintenance_ends_only_preemptible_jobs_and_delays_those_that_would_run_into_it() {
    let mut node = Node::new(4, []);
    let endless = node.ask("1");
    schedule(&mut node, 60, Some(90));
    let named = node.state.ledger.in_the_way_of_maintenance(START);
    assert_eq!(Vec::from_iter(named.iter().map(|it| it.id)), [endless]);
    let [long, short, willing] =
        ["1 time=70", "1 time=50", "1 preemptible"].map(|words| node.ask(words));
    assert!(
        node.why(long)
            .starts_with("it would run into scheduled maintenance at Thu 1970-01-01 01:00")
    );
    assert_eq!(node.estimate(long), Ok(90.0));
    assert!(node.book("1 time=10", 70).unwrap_err().ends_with("01:30 UTC"));
    node.pass(minutes(60));
    assert_eq!(node.state.ledger.holding().count(), 1);
    assert_eq!((node.preempted(), started(&node, short)), (vec![willing], Some(Duration::ZERO)));
    schedule(&mut node, 60, None);
    assert_eq!(node.estimate(long), Err(NoEstimate::ScheduledMaintenance));
    assert!(node.runs(endless));
}

#[test]
fn booking_moves_to_an_idle_device_rather_than_preempt() {
    let mut node = Node::new(2, []);
    let booking = node.book("1 bob time=10", 60).unwrap();
    let [first, second] = ["1 preemptible"; 2].map(|words| node.ask(words));
    assert_eq!([booking, first, second].map(|id| node.devices(id)[0]), [0, 1, 0]);
    node.finish(first);
    node.pass(minutes(60));
    assert_eq!((node.devices(booking), started(&node, booking)), (vec![1], Some(minutes(60))));
    assert!(node.runs(second));
}

#[test]
fn booked_share_preempts_only_the_job_that_must_go_and_in_time() {
    let mut node = Node::new(2, []);
    let large = node.ask("gpu0 share=500 preemptible signal=USR1@4m");
    node.pass(minutes(1));
    node.ask("gpu0 share=200 preemptible");
    let booking = node.book("gpu0 share=700 bob time=10", 60).unwrap();
    node.pass(minutes(65));
    assert_eq!((node.preempted(), started(&node, booking)), (vec![large], Some(minutes(61))));
}

#[test]
fn booking_at_short_notice_preempts_only_its_users_jobs_and_those_of_lower_queues() {
    for (words, start, is_booked) in [
        ("1 bob time=1", 1, false),
        ("1 bob time=1", 60, true),
        ("1 time=1", 1, true),
        ("1 bob q=urgent time=1", 1, true),
    ] {
        let mut node = Node::new(2, [queue("urgent", 5)]);
        node.ask("2 preemptible");
        let refusal = node.book(words, start).err();
        assert_eq!(refusal.is_none(), is_booked, "{words}");
        assert!(refusal.is_none_or(|it| it.contains("may preempt them only with 1h of notice")));
    }
}

#[test]
fn booking_after_maintenance_without_an_end_still_moves_off_a_failed_device() {
    let mut node = Node::new(2, []);
    let booking = node.book("1 time=10", 120).unwrap();
    schedule(&mut node, 60, None);
    node.set(0, Availability::Unhealthy(String::new()));
    assert_eq!(node.devices(booking), [1]);
}

#[test]
fn booking_does_not_move_to_a_device_for_which_a_waiter_has_preempted() {
    let mut node = Node::new(3, [queue("urgent", 5)]);
    let booking = node.book("1 bob time=10", 10).unwrap();
    node.ask("gpu0 preemptible");
    node.ask("gpu1 preemptible");
    node.pass(minutes(9) + Duration::from_secs(10));
    node.ask("gpu1 gpu2 q=urgent preemptible");
    node.pass(minutes(2));
    assert_eq!((node.devices(booking), started(&node, booking)), (vec![0], Some(minutes(10))));
}

#[test]
fn waiter_that_has_preempted_is_named_as_being_in_the_way() {
    let mut node = Node::new(2, [queue("urgent", 5)]);
    node.ask("2 preemptible");
    node.pass(minutes(1));
    let urgent = node.ask("2 q=urgent");
    let booking = node.book("1 time=10", 10).unwrap();
    schedule(&mut node, 60, Some(90));
    let ledger = &node.state.ledger;
    for named in
        [ledger.in_the_way_of_booking(node.lease(booking)), ledger.in_the_way_of_maintenance(START)]
    {
        assert_eq!(Vec::from_iter(named.iter().map(|it| it.id)), [urgent]);
    }
}
