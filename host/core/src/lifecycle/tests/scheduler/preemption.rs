use super::*;

const GRACE: Duration = Duration::from_secs(30);

fn node(count: u32) -> Node {
    Node::new(count, [queue("urgent", 5)])
}

/// Starts jobs a minute apart, so that the first has done the most work.
fn start<const N: usize>(node: &mut Node, jobs: [&str; N]) -> [LeaseId; N] {
    jobs.map(|words| {
        let id = node.ask(words);
        node.pass(minutes(1));
        id
    })
}

#[test]
fn urgent_waiter_preempts_the_youngest_willing_job_and_starts_after_its_grace_time() {
    let mut node = node(4);
    let [_, _, young, _] =
        start(&mut node, ["1 preemptible", "1 preemptible", "1 preemptible", "1"]);
    let urgent = node.ask("1 bob q=urgent");
    assert_eq!(node.preempted(), [young]);
    assert_eq!(node.why(urgent), "it has preempted lease 3 (ann), and starts when that has ended");
    assert_eq!(
        node.lease(young).ending().to_string(),
        "was preempted: lease 5 (bob) needs its devices"
    );
    assert_eq!(node.estimate(urgent), Ok(4.5));
    node.pass(GRACE - Duration::from_secs(1));
    assert!(!node.runs(urgent));
    node.pass(Duration::from_secs(1));
    assert_eq!(node.devices(urgent), [2]);
}

#[test]
fn grace_time_is_the_jobs_own_up_to_the_operators_limit() {
    for (signal, grace) in [("USR1@2m", 2), ("USR1@1h", 5)] {
        let mut node = node(2);
        start(&mut node, [&format!("2 preemptible signal={signal}")]);
        let urgent = node.ask("1 q=urgent");
        node.pass(minutes(10));
        assert_eq!(node.lease(urgent).grant.as_ref().unwrap().time, START + minutes(1 + grace));
    }
}

#[test]
fn nothing_is_preempted_for_a_waiter_that_could_not_start_even_so() {
    let mut node =
        Node::new(4, [Queue { per_user: gpus(2), ..queue("urgent", 5) }, queue("top", 9)]);
    start(&mut node, ["2 preemptible", "2 bob q=urgent"]);
    node.ask("1 bob q=urgent");
    let impatient =
        Lease { wait_deadline: Some(Uptime(node.clock + GRACE)), ..node.draft("1 cy q=urgent") };
    node.submit(impatient).unwrap();
    node.pass(minutes(1));
    node.world.statuses.insert(node.state.next_id(), ProcessStatus::Stopped);
    node.ask("1 dee q=urgent");
    node.ask("3 q=top");
    node.pass(minutes(60));
    assert_eq!(node.preempted(), []);
}

#[test]
fn equal_or_lower_priority_preempts_nothing() {
    let mut node = node(2);
    start(&mut node, ["1 q=urgent preemptible", "1 preemptible", "1 bob", "1 bob priority=9"]);
    assert_eq!(node.preempted(), []);
}

#[test]
fn users_priority_preempts_only_their_own_job_and_only_in_their_turn() {
    let mut node = node(2);
    let [own, _] = start(&mut node, ["1 preemptible", "1 bob preemptible"]);
    let bobs = node.ask("1 bob");
    node.ask("1 priority=1");
    assert_eq!(node.preempted(), []);
    node.finish(bobs);
    assert_eq!(node.preempted(), [own]);
}

#[test]
fn one_large_young_job_goes_before_several_small_old_ones() {
    let mut node = node(4);
    start(&mut node, ["1 preemptible", "1 preemptible"]);
    node.pass(minutes(60));
    let [large] = start(&mut node, ["2 preemptible"]);
    node.ask("1 q=urgent");
    assert_eq!(node.preempted(), [large]);
}

#[test]
fn victims_leave_a_linked_pair_although_two_others_are_younger() {
    let mut node = node(4);
    let jobs = start(
        &mut node,
        ["gpu0 preemptible", "gpu2 preemptible", "gpu1 preemptible", "gpu3 preemptible"],
    );
    let urgent = node.ask("2 q=urgent");
    node.pass(GRACE);
    assert_eq!((node.preempted(), node.devices(urgent)), (vec![jobs[1], jobs[3]], vec![2, 3]));
}

#[test]
fn share_preempts_only_as_much_of_a_device_as_it_needs() {
    let mut node = node(2);
    let jobs = start(
        &mut node,
        ["1", "1 share=500 preemptible", "1 share=250 preemptible", "1 share=250 preemptible"],
    );
    node.ask("1 share=300 q=urgent");
    assert_eq!(node.preempted(), jobs[2..]);
}

#[test]
fn young_job_is_preempted_the_moment_that_its_minimum_run_time_is_over() {
    let mut node = node(2);
    let job = node.ask("2 preemptible");
    node.pass(Duration::from_secs(3));
    let urgent = node.ask("1 q=urgent");
    assert!(node.why(urgent).ends_with("it will preempt jobs once they have run for 1m"));
    assert_eq!(node.estimate(urgent), Ok(1.5));
    node.pass(Duration::from_secs(56));
    assert_eq!(node.preempted(), []);
    node.pass(Duration::from_secs(1));
    assert_eq!(node.preempted(), [job]);
}

#[test]
fn guarantee_comes_back_and_no_queue_is_taken_below_its_own() {
    let owner = |name| Queue { guaranteed: gpus(2), ..queue(name, 0) };
    let mut node = Node::new(4, [owner("one"), owner("two"), queue("urgent", 5)]);
    let jobs = start(&mut node, ["1 q=one preemptible"; 4]);
    let waiters = ["1 q=two"; 3].map(|words| node.ask(words));
    node.ask("1 q=urgent");
    node.pass(minutes(10));
    assert_eq!(node.preempted(), jobs[2..]);
    assert_eq!(waiters.map(|id| node.runs(id)), [true, true, false]);
}

#[test]
fn freed_devices_go_to_the_preempting_waiter_whenever_the_daemon_dies() {
    for writes in 1..8 {
        let mut node = Node::new(2, [queue("urgent", 5), queue("top", 9)]);
        let victims = start(&mut node, ["1 preemptible", "1 preemptible"]);
        node.world.writes_left = Some(writes + 1);
        let urgent = node.ask("2 q=urgent");
        let later = node.ask("1 bob q=top");
        assert!(node.why(later).contains(&format!("kept for lease {urgent}")));
        node.pass(GRACE);
        assert_eq!(node.preempted(), victims, "{writes}");
        assert!(node.runs(urgent) && !node.runs(later), "{writes}");
    }
}

#[test]
fn waiter_whose_nominated_device_fails_looks_for_another() {
    let mut node = node(2);
    let victims = start(&mut node, ["1 preemptible", "1 preemptible"]);
    let urgent = node.ask("1 q=urgent");
    node.set(1, Availability::Unhealthy("it fell off the bus".into()));
    node.pass(GRACE);
    assert_eq!((node.preempted(), node.devices(urgent)), (victims.into(), vec![0]));
}

#[test]
fn job_that_has_just_finished_does_not_count_as_preempted() {
    let mut node = node(2);
    let [_, done] = start(&mut node, ["1 preemptible", "1 preemptible"]);
    node.world.statuses.insert(done, ProcessStatus::Ended);
    let urgent = node.ask("1 q=urgent");
    assert!(node.runs(urgent) && node.preempted().is_empty());
}

#[test]
fn preemptible_job_borrows_what_is_kept_for_a_waiter_and_gives_it_back() {
    let mut node = node(2);
    let [first, large, usual, borrower] = start(&mut node, ["1", "2 bob", "1", "1 cy preemptible"]);
    assert_eq!([usual, borrower].map(|id| node.runs(id)), [false, true]);
    node.finish(first);
    let second_borrower = node.ask("1 cy preemptible");
    node.pass(GRACE);
    assert_eq!(node.preempted(), [borrower]);
    assert!(node.runs(large) && !node.runs(second_borrower));
}

#[test]
fn overdue_waiter_keeps_what_is_free_or_lent_but_not_the_jobs_that_it_cannot_preempt() {
    let mut node = node(4);
    let [old, _, _, _] = start(&mut node, ["1 preemptible", "1", "4 bob", "1 cy preemptible"]);
    node.pass(minutes(600));
    let urgent = ["1 q=urgent"; 2].map(|words| node.ask(words));
    node.pass(minutes(1));
    assert_eq!((node.preempted(), urgent.map(|id| node.runs(id))), (vec![old], [true, false]));
}

#[test]
fn preemptible_jobs_exceed_their_users_limit_only_on_devices_that_nobody_else_can_use() {
    let default =
        Queue { per_user: gpus(1), preemptible_exceeds_per_user: true, ..queue("default", 0) };
    let mut node = Node::new(4, [default]);
    assert!(matches!(node.submit(node.draft("2")), Err(Rejection::Impossible(_))));
    let jobs =
        start(&mut node, ["2 preemptible", "1 preemptible", "1 preemptible", "1 preemptible"]);
    let [bobs, own] = start(&mut node, ["1 bob", "1"]);
    assert_eq!(node.preempted(), jobs[1..3]);
    assert!(node.runs(bobs) && node.runs(own));
    let cys = node.ask("2 cy preemptible");
    node.pass(minutes(10));
    assert!(!node.runs(cys) && node.runs(jobs[0]));
}

#[test]
fn queue_makes_its_jobs_preemptible_but_not_its_reservations_or_what_ran_before() {
    let mut node = node(3);
    start(&mut node, ["1"]);
    let queues = [Queue { preemptible: true, ..queue("default", 0) }, queue("urgent", 5)];
    node.state.ledger.set_queues(Queues::new(queues, minutes(60), minutes(600)));
    let [job] = start(&mut node, ["1"]);
    let kind = LeaseKind::Reservation(Reservation::default());
    node.submit(Lease { kind, ..node.draft("1") }).unwrap();
    start(&mut node, ["1 q=urgent"; 3]);
    assert_eq!(node.preempted(), [job]);
}

#[test]
fn managers_lease_is_never_preemptible() {
    let manager = Manager { name: "yarn", title: "YARN" };
    let queues = Queues::default().with_manager(manager, "", "");
    let node = Node::with(2, queues.clone());
    assert!(queues.is_preemptible(&node.draft("1 preemptible")));
    assert!(!queues.is_preemptible(&node.draft("1 preemptible q=yarn")));
    let pod = Lease { kind: LeaseKind::External(Claim::default()), ..node.draft("1 preemptible") };
    assert!(!queues.is_preemptible(&pod));
}

#[test]
fn preemptible_waiter_takes_no_job_that_would_come_back_within_its_guarantee() {
    for (waiter, victims) in [("6 bob q=urgent preemptible", 0), ("6 bob q=urgent", 2)] {
        let lab = Queue { guaranteed: gpus(4), preemptible: true, ..queue("lab", 0) };
        let mut node = Node::new(8, [lab, queue("urgent", 5)]);
        start(&mut node, ["2 q=lab", "2 q=lab", "4 q=lab", waiter]);
        assert_eq!(node.preempted().len(), victims);
    }
}

#[test]
fn minimum_run_time_doubles_only_between_jobs_that_have_both_been_preempted() {
    for (job, waiter, after) in [(9, 0, 1), (0, 9, 1), (1, 9, 2), (3, 2, 4)] {
        let mut node = node(2);
        let ids = [("2 preemptible", job), ("2 q=urgent", waiter)].map(|(words, preemptions)| {
            let mut lease = node.draft(words);
            lease.terms.preemptions = preemptions;
            node.submit(lease).unwrap()
        });
        node.pass(minutes(10));
        assert_eq!(node.lease(ids[1]).grant.as_ref().unwrap().time, START + minutes(after) + GRACE);
    }
}

#[test]
fn later_waiter_takes_nothing_while_a_submitted_job_returns_to_its_place() {
    for returns in [true, false] {
        let mut node = node(4);
        let [job, later] = start(&mut node, ["4 preemptible submitted", "1 bob"]);
        let urgent = node.ask("1 cy q=urgent");
        node.pass(GRACE);
        assert!(node.runs(urgent) && !node.runs(later));
        if returns {
            node.requeue("4 preemptible", job);
        }
        node.pass(Duration::from_secs(1));
        assert_eq!(node.runs(later), !returns);
    }
}

#[test]
fn job_that_its_own_user_preempts_goes_behind_the_other_waiters() {
    let mut node = node(2);
    let first = node.ask("2 preemptible submitted");
    let [second, bobs] = ["2 priority=1", "2 bob"].map(|words| node.ask(words));
    node.pass(minutes(1) + GRACE);
    node.requeue("2 preemptible", first);
    node.ask("2 priority=2");
    node.finish(second);
    assert!(node.runs(bobs));
}

#[test]
fn waiter_allows_for_the_grace_time_of_a_job_that_another_has_preempted() {
    let mut node = node(4);
    let [slow, quick] = start(&mut node, ["2 preemptible signal=USR1@5m", "2 preemptible"]);
    node.ask("gpu0 q=urgent");
    let wait_deadline = Some(Uptime(node.clock + minutes(2)));
    node.submit(Lease { wait_deadline, ..node.draft("3 bob q=urgent") }).unwrap();
    node.pass(minutes(2));
    assert_eq!(node.preempted(), [slow]);

    let patient = node.ask("3 bob q=urgent");
    assert_eq!(node.preempted(), [slow, quick]);
    node.pass(minutes(2));
    assert!(node.lease(patient).nomination.is_some());
    assert!(node.why(patient).starts_with("held by lease 1 "), "{}", node.why(patient));
}
