use proptest::prelude::*;

use super::*;

/// Ends each job as soon as it runs, and gives the order in which these waiters started.
fn order(node: &mut Node, first: LeaseId) -> Vec<LeaseId> {
    node.finish(first);
    Vec::from_iter(std::iter::from_fn(|| {
        let id = node.state.ledger.holding().next()?.id;
        node.finish(id);
        Some(id)
    }))
}

#[test]
fn queue_with_a_higher_priority_goes_first_but_after_a_guarantee() {
    let promised = Queue { guaranteed: gpus(2), ..queue("promised", -1) };
    let mut node = Node::new(2, [queue("urgent", 5), promised]);
    let [first, usual, urgent, promised] =
        ["2", "2", "2 q=urgent", "2 q=promised"].map(|words| node.ask(words));
    assert!(node.why(usual).contains("2 requests are ahead"), "{}", node.why(usual));
    assert_eq!(order(&mut node, first), [promised, urgent, usual]);
}

#[test]
fn job_with_a_priority_trades_places_with_its_users_own() {
    let mut node = Node::new(2, []);
    let [first, low, bobs, high] = ["2", "2", "2 bob", "2 priority=9"].map(|words| node.ask(words));
    assert_eq!(node.estimate(high), Err(NoEstimate::NoTimeLimit("lease 1 (ann)".into())));
    assert_eq!(order(&mut node, first), [high, bobs, low]);
}

#[test]
fn job_that_an_admin_moves_to_the_front_passes_every_queue() {
    let mut node = Node::new(2, [queue("urgent", 5)]);
    let [first, urgent, last] = ["2", "2 q=urgent", "2 bob"].map(|words| node.ask(words));
    let mut moved = node.lease(last).clone();
    moved.terms.front = true;
    node.handle(Input::Update(moved, None)).unwrap();
    assert!(node.why(urgent).ends_with("an admin has moved it to the front"));
    assert_eq!(order(&mut node, first), [last, urgent]);
}

#[test]
fn later_attempt_of_a_job_has_the_jobs_place() {
    let mut node = Node::new(2, []);
    let [job, first, bobs] = ["2", "2", "2 bob"].map(|words| node.ask(words));
    node.finish(job);
    let mut again = node.draft("2");
    again.terms.job = Some(job);
    let again = node.submit(again).unwrap();
    assert_eq!(order(&mut node, first), [again, bobs]);
}

proptest! {
    #![proptest_config(promises::config(200))]

    #[test]
    fn priorities_order_a_users_jobs_and_never_the_users(
        jobs in prop::collection::vec((0..3usize, -2..3i32), 1..40),
        restart in any::<bool>(),
    ) {
        let (mut node, users) = (Node::new(2, []), ["ann", "bob", "cy"]);
        let first = node.ask("2");
        let ids = Vec::from_iter(jobs.iter().map(|&(user, it)| node.ask(&format!("2 {} priority={it}", users[user]))));
        if restart {
            node.restart();
        }
        let shown = node.state.ledger.positions(START, &mut |queue, it| Pairs.rank(queue, it));
        for &id in &ids {
            assert_eq!(node.state.position_of(node.lease(id), node.now(), &Pairs), shown[&id]);
        }
        let order = order(&mut node, first);
        let started = Vec::from_iter(order.iter().map(|id| jobs[ids.binary_search(id).unwrap()]));
        assert!(started.iter().map(|it| it.0).eq(jobs.iter().map(|it| it.0)));
        for user in 0..3 {
            assert!(started.iter().filter(|it| it.0 == user).is_sorted_by_key(|it| -it.1));
        }
        assert!(order.iter().map(|id| shown[id].position).eq(1..=ids.len()));
    }
}
