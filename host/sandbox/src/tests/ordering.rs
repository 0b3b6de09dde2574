//! Ordering.

use std::time::Duration;

use hostler_core::{Account, BadRanking, Quantities, Ranking, Situation, Waiter};

use super::*;
use crate::LimitExceeded::{Cpu, Slept};
use crate::{Fault, LoadError, Violation};

fn gpus(count: f64) -> Quantities {
    [("gpu".into(), count)].into()
}

/// The accounts ask in turn for one GPU, and each holds one fewer than the last.
fn situation(accounts: usize, waiters: usize) -> Situation {
    let account = |at| Account {
        user: format!("user-{at}"),
        queue: "lab".into(),
        holds: gpus((accounts - 1 - at) as f64),
        used: Quantities::new(),
    };
    let waiter =
        |at| Waiter { account: at % accounts, wants: gpus(1.0).into(), ..Default::default() };
    Situation {
        facts: None,
        waiters: (0..waiters).map(waiter).collect(),
        accounts: (0..accounts).map(account).collect(),
        capacity: gpus(8.0),
        half_life: Duration::from_secs(60),
    }
}

fn order(settings: &str) -> Result<Ranking, CallError> {
    unruly(settings).orderer().unwrap().order(&situation(2, 4))
}

fn positions(ranking: &Ranking) -> Vec<usize> {
    ranking.turns().iter().map(|turn| turn.0).collect()
}

#[test]
fn only_a_ranking_of_the_waiters_shown_is_accepted() {
    assert_eq!(positions(&order("").unwrap()), [0, 1, 2, 3]);
    assert_eq!(positions(&order("order = 'newest'").unwrap()), [3, 2, 1, 0]);
    for (word, expected) in [
        ("unshown", BadRanking::NotShown(4).into()),
        ("twice", BadRanking::Twice(0).into()),
        ("endless", Violation::TooMany { what: "turns", count: 10_000, limit: 16 }),
    ] {
        let fault = order(&format!("order = '{word}'")).unwrap_err().fault;
        assert!(matches!(&fault, Fault::Violation(violation) if *violation == expected), "{fault}");
    }
}

#[test]
fn a_turns_reason_is_escaped_and_shortened() {
    let (_, reason) = order("order = 'garble'").unwrap().into_turns().remove(0);
    assert!(reason.starts_with(r"\u{1b}[2J") && reason.ends_with('…') && reason.len() == 515);
}

#[test]
fn an_ordering_policy_cannot_look_at_hardware_sleep_or_spin() {
    let error = order("order = 'escape'").unwrap_err().to_string();
    assert!(error.ends_with("cannot read /sys/class: it is outside the plugin's grant"), "{error}");
    assert!(matches!(order("order = 'sleep'").unwrap_err().fault, Fault::Limit(Slept)));
    let spun = order("order = 'spin'\n[limits]\ncpu-ms = 5").unwrap_err().fault;
    assert!(matches!(spun, Fault::Limit(Cpu(time)) if time.as_millis() == 5));
}

#[test]
fn amounts_are_shown_by_pool_also_for_a_resource_that_the_node_has_lost() {
    let mut shown = situation(2, 1);
    shown.accounts[0].used = [("fpga".into(), 90.0)].into();
    let (waited, time) = (Duration::from_millis(1500), Some(Duration::from_secs(7)));
    shown.waiters[0] = Waiter { account: 0, wants: gpus(0.25).into(), waited, fits: true, time };
    let ranking = unruly("order = 'echo'").orderer().unwrap().order(&shown).unwrap();
    assert_eq!(
        ranking.turns()[0].1,
        "gpu=8 fpga=0, half-life 60000: user-0 in lab holds [1.0, 0.0], used [0.0, 90.0], wants \
         [0.25, 0.0] for Some(7000), waited 1500, fits true"
    );
}

#[test]
fn restarting_forgives_no_crash_and_quarantine_spares_placement() {
    let plugin = unruly("order = 'panic'");
    let mut orderer = plugin.orderer().unwrap();
    let errors = [(); 4].map(|()| orderer.order(&situation(1, 1)).unwrap_err());
    assert!(matches!(errors[2].fault, Fault::Crashed(_)));
    assert!(matches!(
        errors[3],
        CallError { function: "order", fault: Fault::Quarantined { .. }, .. }
    ));
    assert!(plugin.policy().unwrap().place(&inventory(1), &offer(1, [0])).is_ok());
}

#[test]
fn a_policy_is_started_once_and_never_asked_about_an_empty_queue() {
    let plugin = unruly("");
    let mut orderer = plugin.orderer().unwrap();
    orderer.warm().unwrap();
    for waiters in [0, 1, 2] {
        assert_eq!(orderer.order(&situation(1, waiters)).unwrap().turns().len(), waiters);
    }
    let calls = plugin.status().calls;
    assert_eq!((calls["start"].count, calls["order"].count), (1, 2));
}

#[test]
fn an_export_of_another_shape_is_refused_at_load() {
    let machine = Machine::new();
    let sandbox = Sandbox::new(&machine.path("cache"), Compiler::InProcess).unwrap();
    let source = dropped_in(&replaced(bytes_of("fifo"), "half-life-ms", "half-life-us")).unwrap();
    let error = sandbox.load(source, &PluginConfig::default()).unwrap_err();
    assert!(matches!(error, LoadError::Link(_)));
    assert!(error.to_string().contains("its function `order` has another type"), "{error}");
}

#[test]
fn fifo_goes_by_age_and_fair_share_by_what_each_holds() {
    let rank = |name| bundled(name).orderer().unwrap().order(&situation(3, 6)).unwrap();
    let (fifo, fair) = (rank("fifo"), rank("fair-share"));
    assert_eq!(positions(&fifo), [0, 1, 2, 3, 4, 5]);
    assert_eq!(fifo.turns()[0].1, "it has waited longest");
    assert_eq!(positions(&fair), [2, 1, 5, 0, 4, 3]);
    assert_eq!(fair.turns()[0].1, "user-2 has had nothing lately, the least of those waiting");
}

#[test]
fn the_bundled_policies_stay_within_their_budget_in_a_full_queue() {
    let mut full = situation(Situation::MOST_WAITERS, Situation::MOST_WAITERS);
    full.capacity.extend((0..32).map(|at| (format!("example.com/kind-{at}"), 4.0)));
    for (name, first) in [("fifo", 0), ("fair-share", Situation::MOST_WAITERS - 1)] {
        assert_eq!(bundled(name).orderer().unwrap().order(&full).unwrap().turns()[0].0, first);
    }
}
