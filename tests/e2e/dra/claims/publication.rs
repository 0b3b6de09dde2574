//! What the slices say while claims hold devices.

use serde_json::{Value, json};

use super::{Kubernetes, lease_of, with};
use crate::dra::{attribute, offered, taints, until_in_sync};
use crate::partitioning::until_card;
use crate::rig::*;

/// The scheduler's choice of a published device.
fn choice(device: &Value) -> Value {
    with(
        super::named_result("gpu", device["name"].as_str().unwrap()),
        "pool",
        device["pool"].clone(),
    )
}

fn one_card_on_demand(rig: &mut Rig) -> (Kubernetes, Vec<Value>) {
    rig.simulate("hgx-h100").configure("kubernetes.devices = [0]\npartitioning.on-demand = [0]");
    let cluster = Kubernetes::start(rig);
    until_in_sync(rig);
    let all = cluster.api.devices();
    (cluster, all)
}

#[test]
fn splitting_and_joining_a_card_for_claims_taints_nothing() {
    on(ANY, |rig| {
        let (cluster, all) = one_card_on_demand(rig);
        let writes = cluster.api.writes();
        let [first, second] = [("first", &all[0]), ("second", &all[1])]
            .map(|(pod, device)| cluster.run(pod, &[choice(device)]).0);
        cluster.delete("first", &first);
        cluster.delete("second", &second);
        let (whole, _) = cluster.run("whole", &[choice(&all[all.len() - 1])]);
        cluster.delete("whole", &whole);
        until_card(rig, "0", |it| !it.split);
        rig.until_idle();
        // The card has no links while it is split, and that is all that the slices show of it.
        until("the card is offered as before", || cluster.api.devices() == all);
        assert!(!json!(cluster.api.history()).to_string().contains("taints"));
        assert!(cluster.api.writes() <= 3 * writes, "{}", cluster.api.writes());
    });
}

#[test]
fn unfit_part_takes_out_what_overlaps_it_and_a_fault_of_its_card_takes_all() {
    on(ANY, |rig| {
        let (cluster, all) = one_card_on_demand(rig);
        let part = all.iter().find(|it| attribute(it, "profile") == "3g.40gb").unwrap();
        let (claim, _) = cluster.run("train", &[choice(part)]);
        let id = lease_of(rig, &claim).devices[0].to_string();
        let is_clear = |device: &&Value| {
            let mut counters =
                device["consumesCounters"][0]["counters"].as_object().unwrap().keys();
            counters.all(|name| part["consumesCounters"][0]["counters"].get(name).is_none())
        };
        let clear = Vec::from_iter(all.iter().filter(is_clear).cloned());
        rig.hostler(&format!("drain {id}")).succeeded();
        assert_eq!(offered(&cluster.api, clear.len()), clear);
        rig.hostler(&format!("undrain {id}")).succeeded();
        offered(&cluster.api, all.len());

        rig.hostler("sim fault 0 ecc").succeeded();
        until("all are tainted", || taints(&cluster.api) == vec!["hostler/unhealthy"; all.len()]);
    });
}

#[test]
fn device_that_may_no_longer_be_shared_is_not_offered_whole_until_its_last_share_ends() {
    on(ANY, |rig| {
        let cluster = Kubernetes::start(rig.configure("sharing.allow = true"));
        let share = with(choice(&offered(&cluster.api, 8)[0]), "shareID", json!("one"));
        let (claim, _) = cluster.run("pod", &[share]);
        rig.reconfigure("sharing.allow = true", "").save_config();
        until("it is tainted", || taints(&cluster.api) == ["hostler/occupied"]);
        cluster.delete("pod", &claim);
        offered(&cluster.api, 8);
    });
}
