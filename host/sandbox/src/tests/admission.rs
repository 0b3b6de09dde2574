//! Admission plugins that misbehave, and what policies see of their context.

use std::time::Duration;

use hostler_core::{Application, Decision, Facts, FactsWanted, Request, Requester};

use super::*;
use crate::{Fault, LimitExceeded, Violation};

const WAYWARD: &[u8] = include_bytes!("../../../../tests/plugins/dist/wayward.wasm");
const COOLEST: &[u8] = include_bytes!("../../../../examples/plugins/dist/coolest.wasm");

fn wayward() -> Plugin {
    load(dropped_in(WAYWARD).unwrap(), "")
}

fn node(count: u32) -> Arc<Inventory> {
    let gpu = |index| Device::new(format!("g{index}").parse().unwrap(), index, "a.com/gpu", "gpu");
    let findings = Findings { devices: (0..count).map(gpu).collect(), ..Findings::default() };
    Arc::new(Inventory::join([("test", &findings)]))
}

fn application(words: &str) -> Application {
    let mut requester = Requester::named("alice");
    requester.options.insert("admit".into(), words.into());
    Application::new(requester, Request::default(), Default::default())
}

fn admit(words: &str) -> Result<Decision, Fault> {
    let facts = Facts::sample(&node(4), 1);
    wayward().admitter().unwrap().admit(&application(words), facts).map_err(|it| it.fault)
}

#[test]
fn admission_plugin_is_stopped_at_each_limit() {
    assert!(matches!(admit("spin"), Err(Fault::Limit(LimitExceeded::Cpu(_)))));
    assert!(matches!(admit("sleep"), Err(Fault::Limit(LimitExceeded::Slept))));
    assert!(matches!(admit("pester"), Err(Fault::Limit(_))));
    assert!(matches!(admit("panic"), Err(Fault::Crashed(why)) if why.contains("asked to panic")));
    assert!(matches!(admit("fail"), Err(Fault::Reported(_))));
    assert!(admit("huge").is_err());
    assert!(matches!(admit("read"), Err(Fault::Reported(why)) if why.contains("outside")));
}

#[test]
fn malformed_decision_is_a_violation() {
    for words in ["ms:0", "refuse: ", "only:a,b", "except:"] {
        assert!(matches!(admit(words), Err(Fault::Violation(Violation::Decision(_)))), "{words}");
    }
    // Building the list may itself take too long on a busy machine's clock.
    let plugin = load(dropped_in(WAYWARD).unwrap(), "limits.cpu-ms = 5000");
    let many = plugin.admitter().unwrap().admit(&application("many"), Facts::default());
    assert!(matches!(many.unwrap_err().fault, Fault::Violation(Violation::TooMany { .. })));
}

#[test]
fn reason_becomes_one_short_line_and_a_time_limit_one_that_can_be_stored() {
    let Ok(Decision::Refuse(reason)) = admit("shout") else { panic!("it did not refuse") };
    assert!(reason.len() < 4096 && !reason.contains(['\x1b', '\n']));
    let Ok(Decision::Narrow(narrowing)) = admit(&format!("ms:{}", u64::MAX)) else { panic!() };
    assert_eq!(narrowing.time, Some(Duration::from_hours(10 * 365 * 24)));
}

#[test]
fn plugin_follows_the_devices_when_they_change() {
    let mut admitter = wayward().admitter().unwrap();
    for count in [2, 5, 0] {
        let told = admitter.admit(&application("tell"), Facts::sample(&node(count), 1));
        let Ok(Decision::Refuse(told)) = told else { panic!("{told:?}") };
        assert!(told.contains(&format!("/{count} hour=12")), "{told}");
    }
}

#[test]
fn policy_wants_only_the_facts_that_its_code_asks_for() {
    assert!(!bundled("topology").policy().unwrap().wanted().any());
    assert!(!bundled("fair-share").orderer().unwrap().wanted().any());
    let coolest = load(dropped_in(COOLEST).unwrap(), "").policy().unwrap();
    assert_eq!(coolest.wanted(), FactsWanted { readings: true, ..FactsWanted::default() });
}

#[test]
fn facts_of_an_earlier_request_are_not_seen_with_a_new_topology() {
    let mut policy = wayward().policy().unwrap();
    let demand = Demand { count: 1, candidates: vec![0], ..Demand::default() };
    let offer = Offer { demands: vec![demand], ..Offer::default() };
    for inventory in [node(2), node(3)] {
        policy.show(Facts::sample(&inventory, 1));
        let reason = policy.place(&inventory, &offer).unwrap().reason;
        assert!(
            reason.starts_with("user=alice groups=lab") && reason.ends_with("early=0"),
            "{reason}"
        );
    }
}
