mod exact;

use hostler_fabric::testing::*;
use hostler_sdk::placement::{Demand, Placement, Request};
use hostler_sdk::{Attribute, Device, Link, Topology};

use crate::Policy;

/// Eight GPUs in the hybrid cube mesh of a DGX-1.
fn cube_mesh() -> Policy {
    let double = [(0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)];
    let single = [(0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7)];
    let links = [double.map(|(a, b)| nvlink(a, b, 2)), single.map(|(a, b)| nvlink(a, b, 1))];
    let mut devices = gpus(8);
    devices.iter_mut().for_each(|gpu| gpu.numa_node = Some(gpu.index / 4));
    Policy::new(Topology { devices, links: links.concat() })
}

#[test]
fn a_pair_gets_the_fastest_link_and_is_told_so() {
    let choice = place(&mut cube_mesh(), [demand(2, 0..8)]);
    assert_eq!(choice.devices, [0, 3]);
    assert_eq!(choice.reason, "gpu 0 and gpu 3 are joined by 2 NVLinks, the fastest pair free");
}

#[test]
fn a_ring_without_a_slow_hop_beats_more_bandwidth_with_one() {
    let square = [(0, 1), (1, 2), (2, 3), (3, 0)].map(|(a, b)| nvlink(a, b, 1));
    let triangle = [(4, 5), (5, 6), (6, 4), (6, 7)].map(|(a, b)| nvlink(a, b, 4));
    let mut policy = Policy::new(Topology { devices: gpus(8), links: [square, triangle].concat() });
    let choice = place(&mut policy, [demand(4, 0..8)]);
    assert_eq!(
        choice.reason,
        "gpu 0, gpu 1, gpu 2 and gpu 3 form the fastest ring free, with no hop slower than 1 NVLink"
    );
}

#[test]
fn a_single_gpu_is_taken_from_outside_the_best_free_pair() {
    assert_eq!(place(&mut cube_mesh(), [demand(1, [0, 3, 5])]).devices, [5]);
}

#[test]
fn a_slow_pcie_path_loses_to_a_farther_one_and_leaves_the_rings() {
    let mut devices = pcie_tree(4);
    devices[0].attributes.push(Attribute::new("slow-to", "1=25,x,9=1,2=-1"));
    let mut policy: Policy = unlinked(devices);
    assert_eq!(place(&mut policy, [demand(2, 0..3)]).devices, [0, 2]);
    assert_eq!(place(&mut policy, [demand(3, 0..4)]).devices, [0, 2, 3]);
}

#[test]
fn a_card_that_is_slow_to_the_host_is_taken_last_among_equally_linked_ones() {
    for count in [8, 24] {
        let mut devices = gpus(count);
        devices[0].attributes.push(Attribute::new("slow-to-host", 50));
        let mut policy: Policy = unlinked(devices);
        assert_eq!(place(&mut policy, [demand(1, 0..count)]).devices, [1]);
        assert_eq!(place(&mut policy, [demand(2, 0..count)]).devices, [1, 2]);
    }
}

#[test]
fn a_named_gpu_gets_its_best_partner() {
    let named = Demand { required: vec![6], ..demand(2, [0, 2, 3, 6, 7]) };
    assert_eq!(place(&mut cube_mesh(), [named]).devices, [6, 7]);
}

#[test]
fn a_doubtful_gpu_is_taken_only_when_the_others_are_too_few() {
    let doubting_3 = |count| {
        let mut demand = demand(count, [0, 3, 5]);
        demand.candidates[1].last_resort = true;
        place(&mut cube_mesh(), [demand])
    };
    assert_eq!(doubting_3(2).devices, [0, 5]);
    assert_eq!(doubting_3(3).devices, [0, 3, 5]);
    assert!(doubting_3(3).reason.ends_with("(too few are known to be healthy)"));
}

#[test]
fn a_gpu_and_a_nic_come_from_one_pcie_switch() {
    let mut devices = gpus(2);
    devices.extend([0, 1].map(|i| Device::new(format!("nic-{i}"), i, "example.com/nic", "nic")));
    let paths = ["a/a1/a2/a3/gpu0", "b/b1/b2/b3/gpu1", "c/c1/nic0", "b/b1/b2/b4/nic1"];
    for (device, path) in devices.iter_mut().zip(paths) {
        device.attributes.push(Attribute::new("pci-path", path));
    }
    let mut policy = Policy::new(Topology { devices, links: vec![] });
    let choice = place(&mut policy, [demand(1, [2, 3]), demand(1, [0, 1])]);
    assert_eq!(choice.devices, [1, 3]);
    assert!(choice.reason.ends_with("; nic 1 is the nearest to the job's other devices"));
}

#[test]
fn numa_settles_what_a_switch_fabric_leaves_equal() {
    let mut devices = gpus(8);
    devices.iter_mut().for_each(|gpu| gpu.numa_node = Some(gpu.index / 4));
    let links = (0..8).flat_map(|a| (0..a).map(move |b| nvlink(a, b, 18))).collect();
    let mut policy = Policy::new(Topology { devices, links });
    assert_eq!(place(&mut policy, [demand(2, [3, 4, 5])]).devices, [4, 5]);
}

#[test]
fn partitions_stay_on_one_card_and_fill_the_fullest_that_fits() {
    let mut devices = gpus(640);
    devices.iter_mut().for_each(|gpu| gpu.parent = Some(format!("card-{}", gpu.index / 8)));
    let mut policy = Policy::new(Topology { devices, links: vec![] });
    let free = (0..640).filter(|gpu| !(0..6).contains(gpu) && !(320..324).contains(gpu));
    let choice = place(&mut policy, [demand(4, free)]);
    assert_eq!(choice.devices, [324, 325, 326, 327]);
    assert!(choice.reason.ends_with("are partitions of one card"));
}

#[test]
fn partitions_come_from_no_more_cards_than_it_takes() {
    let mut devices = gpus(64);
    devices.iter_mut().for_each(|gpu| gpu.parent = Some(format!("card-{}", gpu.index / 8)));
    let mut policy = Policy::new(Topology { devices, links: vec![] });
    assert_eq!(place(&mut policy, [demand(16, 5..64)]).devices, Vec::from_iter(8..24));
    assert_eq!(place(&mut policy, [demand(11, 5..64)]).devices, Vec::from_iter(5..16));
}

#[test]
fn partitions_use_the_links_of_their_cards() {
    let mut devices = gpus(6);
    (3..6).for_each(|i| devices[i].parent = Some(format!("gpu-{}", i - 3)));
    let mut policy = Policy::new(Topology { devices, links: vec![nvlink(1, 2, 1)] });
    assert_eq!(place(&mut policy, [demand(2, 3..6)]).devices, [4, 5]);
}

#[test]
fn a_demand_that_cannot_be_met_is_an_error() {
    for demand in [demand(3, 0..2), demand(1, [8])] {
        assert!(cube_mesh().place(&Request { demands: vec![demand], options: vec![] }).is_err());
    }
}

#[test]
fn a_large_node_gives_every_size_of_request_its_one_fast_island() {
    let island = || (0..200).filter(|gpu| gpu % 5 == 2);
    let links =
        island().flat_map(|a| island().filter(move |&b| b < a).map(move |b| nvlink(a, b, 2)));
    let mut policy = Policy::new(Topology { devices: gpus(200), links: links.collect() });
    for count in [2, 3, 8, 17, 40, 41, 120, 199, 200] {
        let mut devices = place(&mut policy, [demand(count, 0..200)]).devices;
        devices.dedup();
        assert_eq!(devices.len(), count as usize);
        assert_eq!(devices.iter().filter(|&gpu| gpu % 5 == 2).count(), count.min(40) as usize);
    }
}

#[test]
fn every_set_is_tried_on_sixteen_devices() {
    let links = (0..16).flat_map(|a| (0..a).map(move |b| nvlink(a, b, 6))).collect();
    let mut policy = Policy::new(Topology { devices: gpus(16), links });
    for count in 3..16 {
        let reason = place(&mut policy, [demand(count, 0..16)]).reason;
        assert!(reason.contains("the fastest ring free"), "{reason}");
    }
}

fn linked(count: u32, links: impl IntoIterator<Item = Link>) -> Policy {
    Policy::new(Topology { devices: gpus(count), links: links.into_iter().collect() })
}

fn all_pairs(gpus: std::ops::Range<u32>) -> impl Iterator<Item = (u32, u32)> {
    gpus.clone().flat_map(move |a| (gpus.start..a).map(move |b| (a, b)))
}

#[test]
fn many_thin_rings_beat_one_that_is_thicker() {
    let thick = (0..6).map(|a| nvlink(a, (a + 1) % 6, 2));
    let mut policy = linked(12, thick.chain(all_pairs(6..12).map(|(a, b)| nvlink(a, b, 1))));
    assert_eq!(place(&mut policy, [demand(6, 0..12)]).devices, Vec::from_iter(6..12));
}

#[test]
fn links_to_a_switch_count_once_however_many_peers_they_reach() {
    let switched =
        all_pairs(0..4).map(|(a, b)| Link { kind: "nvswitch".into(), ..nvlink(a, b, 4) });
    let mut policy = linked(8, switched.chain(all_pairs(4..8).map(|(a, b)| nvlink(a, b, 2))));
    assert_eq!(place(&mut policy, [demand(4, 0..8)]).devices, [4, 5, 6, 7]);
}

#[test]
fn a_ring_that_must_cross_pcie_does_so_as_seldom_as_it_can() {
    let star = [1, 2, 3].map(|b| nvlink(0, b, 2));
    let chain = [4, 5, 6].map(|a| nvlink(a, a + 1, 1));
    let mut policy = Policy::new(Topology { devices: gpus(8), links: [star, chain].concat() });
    assert_eq!(place(&mut policy, [demand(4, 0..8)]).devices, [4, 5, 6, 7]);
    assert_eq!(
        place(&mut cube_mesh(), [demand(3, [0, 3, 4, 6])]).reason,
        "gpu 0, gpu 3 and gpu 4 form the fastest ring free, with 1 hop over PCIe and none slower \
         than the link between CPUs"
    );
}

#[test]
fn a_job_leaves_the_best_four_whole_if_that_costs_it_nothing() {
    assert_eq!(place(&mut cube_mesh(), [demand(3, [0, 2, 3, 4, 5, 6, 7])]).devices, [0, 2, 3]);
    assert_eq!(place(&mut cube_mesh(), [demand(2, [0, 1, 2, 3, 5, 6])]).devices, [5, 6]);
    let mut tree: Policy = unlinked(pcie_tree(8));
    assert_eq!(place(&mut tree, [demand(3, [0, 1, 2, 3, 5, 6, 7])]).devices, [5, 6, 7]);
}

#[test]
fn four_pairs_in_a_row_all_get_double_links() {
    let (mut policy, mut free) = (cube_mesh(), Vec::from_iter(0..8));
    for _ in 0..4 {
        let choice = place(&mut policy, [demand(2, free.clone())]);
        assert!(choice.reason.contains("2 NVLinks"), "{}", choice.reason);
        free.retain(|gpu| !choice.devices.contains(gpu));
    }
}

#[test]
fn of_two_chains_the_one_in_the_order_of_its_ranks_goes() {
    let mut policy = linked(6, [(0, 2), (1, 2), (3, 4), (4, 5)].map(|(a, b)| nvlink(a, b, 1)));
    assert_eq!(place(&mut policy, [demand(3, 0..6)]).devices, [3, 4, 5]);
}

#[test]
fn gpus_behind_a_switch_fabric_go_to_the_nic_before_they_go_to_each_other() {
    let devices = pcie_tree(8).into_iter().chain([nic(0, 3)]).collect();
    let links = all_pairs(0..8).map(|(a, b)| nvlink(a, b, 12)).collect();
    let mut policy = Policy::new(Topology { devices, links });
    assert_eq!(place(&mut policy, [demand(2, [0, 1, 4, 6]), demand(1, [8])]).devices, [4, 6, 8]);
}

#[test]
fn a_nic_may_be_beside_any_of_the_gpus_and_a_second_serves_another() {
    let nics = [nic(0, 0), nic(1, 3), nic(2, 3), nic(3, 2)];
    let mut policy: Policy = unlinked(pcie_tree(8).into_iter().chain(nics).collect());
    assert_eq!(place(&mut policy, [demand(2, [2, 6]), demand(1, 8..10)]).devices, [2, 6, 9]);
    assert_eq!(place(&mut policy, [demand(2, [4, 6]), demand(2, 8..12)]).devices, [4, 6, 9, 11]);
}

#[test]
fn a_share_goes_to_the_fullest_gpu_that_has_room() {
    let choice = place(&mut cube_mesh(), [quarters(1, &[1000, 750, 300, 500])]);
    assert_eq!(
        choice.reason,
        "gpu 2 is the fullest that has room, which leaves whole devices free"
    );
}

#[test]
fn shares_of_several_gpus_start_on_as_few_whole_ones_as_they_can() {
    let free = [500, 500, 1000, 1000];
    assert_eq!(place(&mut cube_mesh(), [quarters(2, &free)]).devices, [0, 1]);
    assert_eq!(place(&mut cube_mesh(), [quarters(2, &[500, 1000, 1000, 1000])]).devices, [0, 3]);
}

#[test]
fn a_share_takes_a_whole_healthy_gpu_before_a_doubtful_shared_one() {
    let mut demand = quarters(1, &[500, 1000]);
    demand.candidates[0].last_resort = true;
    assert_eq!(place(&mut cube_mesh(), [demand]).devices, [1]);
}

#[test]
fn a_named_partition_is_joined_by_those_of_its_card() {
    let named = Demand { required: vec![13], ..demand(3, 6..16) };
    assert_eq!(place(&mut unlinked::<Policy>(partitions(2)), [named]).devices, [8, 9, 13]);
}

#[test]
fn a_reason_names_the_vendor_where_two_have_a_gpu_0() {
    let mut devices = gpus(2);
    devices.push(Device::new("other", 0, "other.example/gpu", "gpu"));
    let reason = place(&mut unlinked::<Policy>(devices), [demand(1, [1]), demand(1, [2])]).reason;
    assert_eq!(
        reason,
        "example.com/gpu:1 is the only one free; other.example/gpu:0 is the only one free"
    );
}

#[test]
fn any_demand_on_scattered_partitions_gets_the_fewest_cards() {
    let mut dice = Dice(7);
    for cards in [3, 8, 16, 17, 40] {
        let mut policy: Policy = unlinked(partitions(cards));
        let free = Vec::from_iter((0..8 * cards).filter(|_| dice.below(3) > 0));
        let by_card = |devices: &[u32]| -> Vec<usize> {
            devices.chunk_by(|a, b| a / 8 == b / 8).map(<[_]>::len).collect()
        };
        let mut sizes = by_card(&free);
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        for count in 1..=free.len() {
            let mut devices = place(&mut policy, [demand(count as u32, free.clone())]).devices;
            devices.dedup();
            let fewest = (1..).find(|&cards| sizes[..cards].iter().sum::<usize>() >= count);
            assert_eq!((devices.len(), Some(by_card(&devices).len())), (count, fewest));
        }
    }
}
