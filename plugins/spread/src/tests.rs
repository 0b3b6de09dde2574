use hostler_fabric::testing::*;
use hostler_sdk::placement::{Demand, Placement};
use hostler_sdk::{Link, Topology};

use crate::Policy;

fn eight() -> Policy {
    unlinked(pcie_tree(8))
}

#[test]
fn gpus_go_to_different_numa_nodes_and_then_to_different_switches() {
    let two = place(&mut eight(), [demand(2, 0..8)]);
    assert_eq!(
        two.reason,
        "gpu 0 and gpu 4 are as far apart as can be had: only the link between CPUs joins them"
    );
    let four = place(&mut eight(), [demand(4, 0..8)]);
    assert_eq!(four.devices, [0, 2, 4, 6]);
    assert!(four.reason.ends_with("no two share a PCIe switch"), "{}", four.reason);
}

#[test]
fn numa_nodes_count_where_the_driver_calls_every_path_the_farthest() {
    let far = |a, b| Link { a, b, kind: "system".into(), count: 1, bandwidth: None };
    let links = (0..8).flat_map(|a| (0..a).map(move |b| far(a, b))).collect();
    let mut policy = Policy::new(Topology { devices: pcie_tree(8), links });
    assert_eq!(place(&mut policy, [demand(2, 0..8)]).devices, [0, 4]);
}

#[test]
fn a_single_gpu_keeps_away_from_busy_ones() {
    assert_eq!(place(&mut eight(), [demand(1, 1..8)]).devices, [4]);
    assert_eq!(place(&mut eight(), [demand(1, [1, 2, 3, 5, 6, 7])]).devices, [2]);
}

#[test]
fn a_named_gpu_gets_a_distant_partner() {
    let named = Demand { required: vec![5], ..demand(2, 0..8) };
    assert_eq!(place(&mut eight(), [named]).devices, [0, 5]);
}

#[test]
fn health_counts_for_more_than_distance() {
    let mut demand = demand(2, [0, 1, 4]);
    demand.candidates[2].last_resort = true;
    assert_eq!(place(&mut eight(), [demand]).devices, [0, 1]);
}

#[test]
fn a_share_goes_to_the_emptiest_gpu() {
    let choice = place(&mut unlinked::<Policy>(gpus(3)), [quarters(1, &[250, 750, 500])]);
    assert_eq!(choice.reason, "gpu 1 has the most room");
}

#[test]
fn partitions_go_to_different_cards_and_the_emptiest_first() {
    let mut policy: Policy = unlinked(partitions(3));
    assert_eq!(place(&mut policy, [demand(2, 1..24)]).devices, [8, 16]);
    let five = place(&mut policy, [demand(5, 1..24)]);
    assert_eq!(five.devices, [1, 8, 9, 16, 17]);
    assert!(five.reason.ends_with("are spread over 3 cards"), "{}", five.reason);
}

#[test]
fn each_gpu_still_gets_the_nic_beside_it() {
    let nics = (0..4).map(|switch| nic(switch, switch));
    let mut policy: Policy = unlinked(pcie_tree(8).into_iter().chain(nics).collect());
    assert_eq!(place(&mut policy, [demand(2, 0..8), demand(2, 8..12)]).devices, [0, 4, 8, 10]);
}

#[test]
fn choices_on_sixteen_gpus_match_brute_force() {
    let sharing = |set: &[u32]| {
        let pairs = || set.iter().flat_map(|&a| set.iter().map(move |&b| (a, b)));
        [2, 4].map(|group| pairs().filter(|(a, b)| a / group == b / group).count())
    };
    let (mut policy, mut dice) = (unlinked::<Policy>(pcie_tree(16)), Dice(1));
    for _ in 0..20 {
        let free = Vec::from_iter((0..16).filter(|_| dice.below(3) > 0));
        for count in 1..=free.len() as u32 {
            let least = subsets(&free, count).map(|set| sharing(&set)).min();
            let choice = place(&mut policy, [demand(count, free.clone())]);
            assert_eq!(Some(sharing(&choice.devices)), least, "{count} of {free:?}");
        }
    }
}
