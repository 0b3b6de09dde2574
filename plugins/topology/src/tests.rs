use hostler_sdk::placement::{Candidate, Choice, Demand, Placement, Request};
use hostler_sdk::{Attribute, Device, Link, Topology};

use crate::Policy;

fn gpus(count: u32) -> Vec<Device> {
    (0..count).map(|i| Device::new(format!("gpu-{i}"), i, "example.com/gpu", "gpu")).collect()
}

fn nvlink(a: u32, b: u32, count: u32) -> Link {
    Link { a, b, kind: "nvlink".into(), count, bandwidth: Some(count * 25_000) }
}

/// Eight GPUs in the hybrid cube mesh of a DGX-1.
fn cube_mesh() -> Policy {
    let double = [(0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)];
    let single = [(0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7)];
    let links = [double.map(|(a, b)| nvlink(a, b, 2)), single.map(|(a, b)| nvlink(a, b, 1))];
    let mut devices = gpus(8);
    devices.iter_mut().for_each(|gpu| gpu.numa_node = Some(gpu.index / 4));
    Policy::new(Topology { devices, links: links.concat() })
}

fn demand(count: u32, free: impl IntoIterator<Item = u32>) -> Demand {
    let candidate = |device| Candidate { device, free: 1000, last_resort: false };
    Demand {
        count,
        share: 1000,
        candidates: free.into_iter().map(candidate).collect(),
        required: vec![],
    }
}

fn place(policy: &mut Policy, demands: impl Into<Vec<Demand>>) -> Choice {
    policy.place(&Request { demands: demands.into(), options: vec![] }).unwrap()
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

/// The slowest hop of the best of all orders that start with `ring`.
fn best_ring(speeds: &[Vec<u32>], ring: &[u32], left: &[u32]) -> u32 {
    if left.is_empty() {
        let hops = ring.iter().zip(ring.iter().cycle().skip(1));
        return hops.map(|(&a, &b)| speeds[a as usize][b as usize]).min().unwrap();
    }
    let through = |&next: &u32| {
        let rest: Vec<u32> = left.iter().copied().filter(|&other| other != next).collect();
        best_ring(speeds, &[ring, &[next]].concat(), &rest)
    };
    left.iter().map(through).max().unwrap()
}

#[test]
fn choices_on_random_meshes_match_brute_force() {
    let mut seed = 1_u64;
    let mut below = |bound: u32| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) as u32 % bound
    };
    for _ in 0..40 {
        // A pair without a link talks between CPUs, at 6 GB/s.
        let (mut speeds, mut links) = (vec![vec![6; 8]; 8], Vec::new());
        for (a, b) in (0..8).flat_map(|a| (0..a).map(move |b| (a, b))) {
            if let count @ 1.. = below(5).saturating_sub(1) {
                links.push(nvlink(a, b, count));
                speeds[a as usize][b as usize] = 25 * count;
                speeds[b as usize][a as usize] = 25 * count;
            }
        }
        let score = |set: &[u32]| {
            let pairs =
                set.iter().flat_map(|&a| set.iter().map(move |&b| (a as usize, b as usize)));
            let sum: u32 = pairs.filter(|(a, b)| a < b).map(|(a, b)| speeds[a][b]).sum();
            (best_ring(&speeds, &set[..1], &set[1..]), sum)
        };
        let mut policy = Policy::new(Topology { devices: gpus(8), links });
        for count in 2..=7 {
            let masks = (0..256_u32).filter(|mask| mask.count_ones() == count);
            let sets = masks.map(|mask| (0..8).filter(|i| mask >> i & 1 == 1).collect::<Vec<_>>());
            let best = sets.map(|set| score(&set)).max().unwrap();
            assert_eq!(score(&place(&mut policy, [demand(count, 0..8)]).devices), best);
        }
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
