//! Compares the operator's measurements with each other, and with what the links claim.
//!
//! No copy reaches a link's nominal rate, so a measurement cannot stand beside a nominal figure.
//! It becomes a percentage of what such a pair is expected to reach.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::ways::Way;

/// A figure that reaches this percentage of a higher one differs from it only by noise.
const ALIKE: u64 = 85;
/// Copies reach at least this percentage of what a sound link of a vendor claims. The bar is low,
/// because some links never carry their generation's full rate.
const LEAST_EFFICIENCY: u64 = 50;
/// In megabytes a second: what any sound path over PCIe 3 reaches.
const LEAST_OVER_PCIE: u32 = 4_000;
/// Nominal rates are rounded, so a measurement may reach this percentage of one.
const MOST_EFFICIENCY: u64 = 110;

pub(super) struct Sample<'a> {
    pub pair: (usize, usize),
    pub way: Way<'a>,
    /// In megabytes a second.
    pub bandwidth: u32,
}

pub(super) fn is_possible(bandwidth: u32, limit: u32) -> bool {
    u64::from(bandwidth) * 100 <= u64::from(limit) * MOST_EFFICIENCY
}

/// The percentage of each pair of one resource. Pairs that differ only by noise get the same.
pub(super) fn percentages(samples: &[Sample]) -> BTreeMap<(usize, usize), u8> {
    // There are few kinds of way, and there may be thousands of pairs.
    let mut bests: Vec<(Way, u32)> = Vec::new();
    for sample in samples {
        match bests.iter_mut().find(|(way, _)| is_alike(*way, sample.way)) {
            Some((_, best)) => *best = sample.bandwidth.max(*best),
            None => bests.push((sample.way, sample.bandwidth)),
        }
    }
    let percent = |sample: &Sample| {
        let models = bests.iter().filter(|(way, _)| should_match(sample.way, *way));
        let expected = models.map(|(_, best)| *best).fold(least(sample.way), u32::max);
        (sample.pair, super::percent(sample.bandwidth, expected))
    };
    let mut percentages = Vec::from_iter(samples.iter().map(percent));
    percentages.sort_by_key(|&(_, percent)| Reverse(percent));
    let mut level = 100;
    for (_, percent) in &mut percentages {
        if u64::from(*percent) * 100 < u64::from(level) * ALIKE {
            level = *percent;
        }
        *percent = level;
    }
    percentages.into_iter().collect()
}

fn is_alike(a: Way, b: Way) -> bool {
    match (a, b) {
        (Way::Fabric(a), Way::Fabric(b)) => a.kind == b.kind && a.claimed() == b.claimed(),
        _ => a == b,
    }
}

/// Whether `way` should be as fast as `other`. A nearer path over PCIe should match a farther one.
fn should_match(way: Way, other: Way) -> bool {
    match (way, other) {
        (Way::Pcie(near), Way::Pcie(far)) => near <= far,
        _ => is_alike(way, other),
    }
}

fn least(way: Way) -> u32 {
    match way {
        Way::Fabric(link) => (u64::from(link.claimed()) * LEAST_EFFICIENCY / 100) as u32,
        Way::Pcie(_) => LEAST_OVER_PCIE,
    }
}
