use super::*;
use crate::{Device, Findings, Reading, Value};

/// Four GPUs, two on each of two PCIe switches, and the count of NVLinks of some pairs.
fn node(nvlinks: &[(usize, usize, u32)]) -> Inventory {
    let gpu = |at: u32| {
        let mut gpu = Device::new(format!("gpu-{at}").parse().unwrap(), at, "acme.com/gpu", "gpu");
        let path = format!("bridge/root-{0}/up-{0}/down-{at}/gpu-{at}", at / 2);
        gpu.attributes.insert("pci-path".into(), Value::Text(path));
        gpu
    };
    let link = |&(a, b, count): &(usize, usize, u32)| Link {
        a,
        b,
        kind: "nvlink".into(),
        count,
        bandwidth: Some(count * 25_000),
    };
    let (devices, links) = ((0..4).map(gpu).collect(), nvlinks.iter().map(link).collect());
    Inventory::join([("acme", &Findings { devices, links, ..Findings::default() })])
}

/// The values are in GB/s.
fn readings(values: &[(&str, f64)]) -> Vec<Reading> {
    let reading = |&(name, value): &(&str, f64)| Reading {
        name: name.into(),
        value: value * 1e9,
        process: None,
    };
    values.iter().map(reading).collect()
}

/// Each GPU has the figures of its own PCIe link, its switch's and its fabric's.
fn assess(node: &Inventory, gpus: [[f64; 3]; 4], measured: &[(usize, usize, u32)]) -> Speeds {
    let gauges = node.devices().iter().zip(gpus).map(|(gpu, figures)| {
        let names = ["pcie-bandwidth", "pcie-bandwidth-above-1", "fabric-bandwidth"];
        let mut gauges = LinkGauges::default();
        gauges.update(&readings(&Vec::from_iter(names.into_iter().zip(figures))), || None);
        (gpu.id.clone(), gauges)
    });
    let measured = measured.iter().map(|&(a, b, bandwidth)| Measurement { a, b, bandwidth });
    Speeds::assess(node, &gauges.collect(), &Vec::from_iter(measured))
}

const SOUND: [f64; 3] = [32.0, 32.0, 400.0];

fn pairs(speeds: &Speeds) -> Vec<(usize, usize, u8)> {
    speeds.pairs.iter().map(|(&(a, b), &percent)| (a, b, percent)).collect()
}

#[test]
fn link_below_its_peak_counts_only_after_three_busy_checks_and_until_it_is_seen_faster() {
    let mut gauges = LinkGauges::default();
    let mut after = |now: f64, is_busy: Option<bool>| {
        gauges.update(&readings(&[("pcie-bandwidth", now), ("pcie-peak-bandwidth", 32.0)]), || {
            is_busy
        });
        gauges.through(1).unwrap() / 1000
    };
    let (idle, busy, unscheduled) = (Some(false), Some(true), None);
    for check in [idle, busy, busy, unscheduled, idle, busy, busy] {
        assert_eq!(after(4.0, check), 32);
    }
    assert_eq!(after(8.0, busy), 8);
    assert_eq!(after(4.0, idle), 8);
    assert_eq!(after(16.0, idle), 16);
    assert_eq!(after(32.0, idle), 32);
    assert_eq!(after(4.0, idle), 32);
    assert!(!gauges.update(&[], || busy), "a sleeping card keeps its figure");
}

#[test]
fn cards_that_are_all_equally_narrow_are_not_slow() {
    assert_eq!(assess(&node(&[]), [[8.0, 4.0, 0.0]; 4], &[]), Speeds::default());
}

#[test]
fn narrow_slot_slows_the_cards_pairs_over_pcie_but_not_those_over_nvlink() {
    let speeds = assess(&node(&[(0, 1, 2)]), [[8.0, 32.0, 400.0], SOUND, SOUND, SOUND], &[]);
    assert_eq!(pairs(&speeds), [(0, 2, 25), (0, 3, 25)]);
    assert_eq!(speeds.to_host, [(0, 25)].into());
    let reason = "the PCIe link of gpu 0 carries 8.0 GB/s, 25% of the best card's";
    assert_eq!(speeds.slow, [SlowLink { devices: vec![0], percent: 25, reason: reason.into() }]);
}

#[test]
fn narrow_uplink_does_not_slow_the_pair_below_it() {
    let below = [32.0, 16.0, 400.0];
    let speeds = assess(&node(&[]), [below, below, SOUND, SOUND], &[]);
    assert_eq!(pairs(&speeds), [(0, 2, 50), (0, 3, 50), (1, 2, 50), (1, 3, 50)]);
    assert!(speeds.slow[0].reason.starts_with("a PCIe link above gpu 0 carries 16.0 GB/s"));
}

#[test]
fn card_with_less_fabric_has_slower_links_for_every_policy() {
    let mut node = node(&[(0, 1, 2), (2, 3, 2)]);
    node.set_speeds(assess(&node, [SOUND, [32.0, 32.0, 200.0], SOUND, SOUND], &[]));
    let present = Vec::from_iter(node.links().iter().map(|link| node.present_bandwidth(link)));
    assert_eq!(present, [Some(25_000), Some(50_000)]);
}

#[test]
fn noise_and_ordinary_overhead_break_no_tie_with_pairs_that_were_not_measured() {
    let node = node(&[(0, 1, 2), (2, 3, 2), (0, 2, 2), (1, 3, 1)]);
    let measured = [(0, 1, 41_000), (2, 3, 37_500), (1, 3, 19_000), (0, 3, 9_000), (1, 2, 8_200)];
    let speeds = assess(&node, [SOUND; 4], &measured);
    assert_eq!((pairs(&speeds), speeds.measured.len()), (vec![], 5));
}

#[test]
fn slow_pairs_go_by_their_slower_direction_and_tie_with_each_other() {
    let node = node(&[(0, 1, 2), (2, 3, 2), (0, 2, 2)]);
    let measured = [(0, 1, 48_000), (1, 0, 24_000), (2, 3, 22_500), (0, 2, 48_000), (0, 0, 1)];
    assert_eq!(pairs(&assess(&node, [SOUND; 4], &measured)), [(0, 1, 50), (2, 3, 50)]);
}

#[test]
fn lone_measurement_is_compared_with_what_the_link_claims() {
    assert_eq!(pairs(&assess(&node(&[(0, 1, 2)]), [SOUND; 4], &[(0, 1, 11_000)])), [(0, 1, 44)]);
}

#[test]
fn sound_pair_of_rtx_3090s_is_not_slow() {
    // Each of its four NVLinks carries 14 GB/s, and is taken to carry 25.
    assert_eq!(pairs(&assess(&node(&[(0, 1, 4)]), [SOUND; 4], &[(0, 1, 50_000)])), []);
}

#[test]
fn near_path_should_be_as_fast_as_a_far_one_but_not_the_reverse() {
    let slow = |near, far| pairs(&assess(&node(&[]), [SOUND; 4], &[(0, 1, near), (0, 2, far)]));
    assert_eq!(slow(24_000, 12_000), []);
    assert_eq!(slow(12_000, 24_000), [(0, 1, 50)]);
}

#[test]
fn measurement_from_before_a_link_failed_makes_no_other_pair_look_slow() {
    let measured = [(0, 1, 48_000), (2, 3, 24_000)];
    for left in [&[(0, 1, 1), (2, 3, 1)][..], &[]] {
        let speeds = assess(&node(left), [SOUND; 4], &measured);
        assert_eq!(pairs(&speeds), []);
        assert!(speeds.ignored[0].contains("gpu 0 and gpu 1 is ignored: 48.0 GB/s is more than"));
    }
}

#[test]
fn narrow_link_that_was_also_measured_counts_once() {
    let gpus = [[16.0, 32.0, 400.0], SOUND, SOUND, SOUND];
    let speeds = assess(&node(&[]), gpus, &[(0, 1, 13_000), (2, 3, 26_000)]);
    assert_eq!((speeds.pairs[&(0, 1)], speeds.slow.len()), (50, 1));
}
