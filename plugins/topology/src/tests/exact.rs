//! The policy against its objective, written out the slow way.

use std::cmp::Reverse;
use std::collections::HashMap;

use hostler_fabric::testing::*;
use hostler_sdk::placement::{Demand, Placement};
use hostler_sdk::{Link, Topology};

use crate::Policy;

/// A [`pcie_tree`] with NVLinks here and there.
struct Node {
    nvlinks: Vec<Vec<u32>>,
    rings: HashMap<Vec<u32>, (u32, Reverse<u32>)>,
}

impl Node {
    /// `percent` of the pairs are linked.
    fn random(gpus: u32, percent: u32, dice: &mut Dice) -> (Self, Policy) {
        let mut nvlinks = vec![vec![0; gpus as usize]; gpus as usize];
        let mut links = Vec::<Link>::new();
        for (a, b) in super::all_pairs(0..gpus) {
            if dice.below(100) < percent {
                let count = 1 + dice.below(3);
                (nvlinks[a as usize][b as usize], nvlinks[b as usize][a as usize]) = (count, count);
                links.push(nvlink(a, b, count));
            }
        }
        let policy = Policy::new(Topology { devices: pcie_tree(gpus), links });
        (Self { nvlinks, rings: HashMap::new() }, policy)
    }

    fn link(&self, a: u32, b: u32) -> u32 {
        250 * self.nvlinks[a as usize][b as usize]
    }

    /// The speed and the nearness of the path over PCIe.
    fn pcie(a: u32, b: u32) -> (u32, u32) {
        match () {
            () if a / 2 == b / 2 => (120, 9),
            () if a / 4 == b / 4 => (90, 5),
            () => (60, 0),
        }
    }

    fn speed(&self, a: u32, b: u32) -> u32 {
        self.link(a, b).max(Self::pcie(a, b).0)
    }

    /// The best slowest hop, and the fewest hops over PCIe, of the ways to end a ring.
    fn close(
        &self,
        [first, at]: [u32; 2],
        left: u32,
        known: &mut HashMap<(u32, u32), (u32, u32)>,
    ) -> (u32, u32) {
        let hop = |to| (self.speed(at, to), u32::from(self.link(at, to) == 0));
        if left == 0 {
            return hop(first);
        }
        if let Some(&best) = known.get(&(at, left)) {
            return best;
        }
        let mut best = (0, u32::MAX);
        for next in (0..16).filter(|next| left >> next & 1 == 1) {
            let (hop, rest) = (hop(next), self.close([first, next], left ^ 1 << next, known));
            best = (best.0.max(hop.0.min(rest.0)), best.1.min(hop.1 + rest.1));
        }
        known.insert((at, left), best);
        best
    }

    fn rings(&mut self, set: &[u32]) -> (u32, Reverse<u32>) {
        if set.len() == 1 {
            return (0, Reverse(0));
        }
        if let Some(&rings) = self.rings.get(set) {
            return rings;
        }
        let left = set[1..].iter().map(|gpu| 1 << gpu).sum();
        let (mut speed, gaps) = self.close([set[0]; 2], left, &mut HashMap::new());
        if gaps == 0 && set.len() > 2 {
            let passes = |&a: &u32| {
                let links = || set.iter().map(|&b| self.link(a, b));
                let total: u32 = links().sum();
                total.min(2 * (total - links().max().unwrap()))
            };
            speed = set.iter().map(passes).min().unwrap();
        }
        *self.rings.entry(set.to_vec()).or_insert((speed, Reverse(gaps)))
    }

    fn merit(&mut self, set: &[u32], free: &[u32]) -> impl Ord + std::fmt::Debug + use<> {
        let pairs =
            || set.iter().flat_map(|&a| set.iter().map(move |&b| (a, b))).filter(|(a, b)| a < b);
        let speeds: u32 = pairs().map(|(a, b)| self.speed(a, b)).sum();
        let nearness: u32 = pairs().map(|(a, b)| Self::pcie(a, b).1).sum();
        let left = Vec::from_iter(free.iter().copied().filter(|gpu| !set.contains(gpu)));
        let mut best = |size| subsets(&left, size).map(|set| self.rings(&set).0).max().unwrap_or(0);
        let worth = best(2) + best(4);
        let time = |a, b| (1 << 24) / self.link(a, b).max(60);
        let in_order: u32 = set.windows(2).map(|to| time(to[0], to[1]) + time(set[0], to[1])).sum();
        (self.rings(set), speeds, nearness, worth, Reverse(in_order))
    }

    fn check(&mut self, policy: &mut Policy, free: &[u32], count: u32, required: &[u32]) {
        let sets = subsets(free, count).filter(|set| required.iter().all(|gpu| set.contains(gpu)));
        let sets = Vec::from_iter(sets);
        // The rest of a merit takes long, and cannot make up for slower rings.
        let fastest = sets.iter().map(|set| self.rings(set)).max().unwrap();
        let sets = Vec::from_iter(sets.into_iter().filter(|set| self.rings(set) == fastest));
        let best = sets.iter().map(|set| self.merit(set, free)).max().unwrap();
        let demand = Demand { required: required.to_vec(), ..demand(count, free.to_vec()) };
        let chosen = place(policy, [demand]).devices;
        assert_eq!(self.merit(&chosen, free), best, "{count} of {free:?} on {:?}", self.nvlinks);
    }
}

#[test]
fn every_size_of_request_on_random_nodes_of_eight_matches_brute_force() {
    let mut dice = Dice(1);
    for percent in (0..=100).step_by(2) {
        let (mut node, mut policy) = Node::random(8, percent, &mut dice);
        let some = Vec::from_iter((0..8).filter(|_| dice.below(4) > 0));
        for free in [Vec::from_iter(0..8), some] {
            for count in 1..=free.len() as u32 {
                node.check(&mut policy, &free, count, &[]);
                node.check(&mut policy, &free, count, &[free[dice.below(count) as usize]]);
            }
        }
    }
}

#[test]
fn requests_on_random_nodes_of_sixteen_match_brute_force() {
    let mut dice = Dice(2);
    for percent in [10, 25, 60] {
        let (mut node, mut policy) = Node::random(16, percent, &mut dice);
        for count in [2, 3, 4, 5] {
            node.check(&mut policy, &Vec::from_iter(0..16), count, &[]);
        }
        let mut free = Vec::from_iter(0..16);
        while free.len() > 11 {
            free.remove(dice.below(free.len() as u32) as usize);
        }
        (6..=10).for_each(|count| node.check(&mut policy, &free, count, &[]));
    }
}
