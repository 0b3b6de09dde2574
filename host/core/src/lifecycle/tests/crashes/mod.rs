//! The deterministic simulation: random work on a failing store, with a daemon that dies between
//! any two of its effects. [`World`] checks at each effect that no device has two owners.

mod actions;
mod run;

use std::cell::RefCell;

use proptest::collection::vec;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};
use run::{Counts, Run};

/// Set this variable to simulate more crashes.
const CRASHES: &str = "HOSTLER_SIMULATED_CRASHES";

#[test]
fn no_crash_gives_a_device_two_owners_loses_a_promise_or_strands_a_waiter() {
    let wanted: u64 = std::env::var(CRASHES).map_or(2000, |it| it.parse().expect(CRASHES));
    let counts = RefCell::new(Counts::default());
    for seed in (0..).take_while(|_| counts.borrow().crashes < wanted) {
        let config = Config {
            cases: 50,
            rng_seed: RngSeed::Fixed(seed),
            max_shrink_iters: 10_000,
            failure_persistence: None,
            ..Config::default()
        };
        let before = counts.borrow().crashes;
        let result = TestRunner::new(config).run(&vec(actions::action(), 1..160), |actions| {
            let mut run = Run::new(counts.borrow().clone());
            actions.into_iter().for_each(|action| run.act(action));
            counts.replace(run.serve_everybody());
            Ok(())
        });
        match result {
            Ok(()) => {}
            Err(TestError::Abort(why)) => panic!("{why}"),
            Err(TestError::Fail(why, actions)) => {
                let actions = String::from_iter(actions.iter().map(|it| format!("\n{it:?}")));
                panic!("with seed {seed}, after {before} crashes: {why}{actions}");
            }
        }
    }
    let counts = counts.into_inner();
    println!("{counts:#?}");
    let Counts { failed_writes, preemptions, crashes_at_start, crashes_on_full_disk, .. } = counts;
    let tried = [failed_writes, preemptions, crashes_at_start, crashes_on_full_disk];
    assert!(!tried.contains(&0), "something was left untried");
}
