//! Finds the best set for one demand: by trying all while that is cheap, and greedily beyond.

use std::cmp::Reverse;

use crate::fabric::{Fabric, Speed};
use crate::ring::Rings;

/// Roughly how many pairs a request may look at. It covers every set of 16 devices.
pub const EFFORT: usize = 1_250_000;
const MAX_SWAPS: usize = 16;

/// A demand, as the choice that it leaves.
pub struct Options {
    /// Every candidate.
    pub free: Vec<usize>,
    /// In the set whatever else is.
    pub fixed: Vec<usize>,
    /// `need` more come from here.
    pub pool: Vec<usize>,
    pub need: usize,
    /// How many of `fixed` the request named.
    pub named: usize,
    /// The pool's health is in doubt.
    pub last_resort: bool,
}

impl Options {
    pub fn count(&self) -> usize {
        self.fixed.len() + self.need
    }
}

pub struct Pick {
    /// Ascending.
    pub devices: Vec<usize>,
    pub how: How,
}

pub enum How {
    /// By the slowest hop of its ring. It is `proven` if every set was tried.
    Ring { slowest: Speed, proven: bool },
    /// For being near devices that were chosen before.
    Beside,
}

/// What ranks sets whose rings are equal, most important first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    /// Of the links within the set.
    weight: u64,
    /// Towards the devices of the request's other demands.
    pull: u64,
    /// Of the links between its members and the free devices.
    loss: Reverse<u64>,
}

impl Merit {
    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        Self {
            weight: self.weight + other.weight,
            pull: self.pull + other.pull,
            loss: Reverse(self.loss.0 + other.loss.0),
        }
    }
}

struct Search<'a> {
    fabric: &'a Fabric,
    options: &'a Options,
    rings: Rings<'a>,
    /// What each device brings to any set, by its position in the topology.
    own: Vec<Merit>,
    best: Option<(Speed, Merit)>,
    best_set: Vec<usize>,
}

/// `others` are the devices that the request's other demands have, or may get.
pub fn best(fabric: &Fabric, options: &Options, others: &[usize], effort: usize) -> Pick {
    let mut own = vec![Merit::default(); fabric.len()];
    for &device in &options.pool {
        let weights = fabric.weights(device);
        own[device].pull = others.iter().map(|&other| weights[other]).max().unwrap_or(0).into();
        // Squared, so that breaking one fast link costs more than breaking two slow ones.
        let squares = options.free.iter().map(|&other| u64::from(weights[other]).pow(2) >> 12);
        own[device].loss = Reverse(squares.sum());
    }
    let rings = Rings::new(fabric, effort / 8);
    let mut search = Search { fabric, options, rings, own, best: None, best_set: Vec::new() };

    let affordable = effort / (options.count().pow(2) + 24);
    let proven = sets_at_most(options.pool.len(), options.need, affordable.max(1));
    if proven {
        search.try_all(&mut options.fixed.clone(), 0, Merit::default());
    } else {
        search.grow_from_seeds(effort / 6);
        search.improve(effort / 6);
    }
    let proven = proven && !search.rings.gave_up;
    let slowest = search.best.map_or(0, |(slowest, _)| slowest);
    search.best_set.sort_unstable();
    Pick { devices: search.best_set, how: How::Ring { slowest, proven } }
}

/// Gives each of `chosen` in turn the nearest device that is left.
pub fn beside(fabric: &Fabric, options: &Options, chosen: &[usize]) -> Pick {
    let to_all = |device: usize| -> u64 {
        chosen.iter().map(|&other| u64::from(fabric.weights(device)[other])).sum()
    };
    let mut pool: Vec<_> = options.pool.iter().map(|&device| (device, to_all(device))).collect();
    let mut devices = options.fixed.clone();
    while devices.len() < options.count() {
        let weights = fabric.weights(chosen[devices.len() * chosen.len() / options.count()]);
        let nearest = (0..pool.len()).min_by_key(|&i| Reverse((weights[pool[i].0], pool[i].1)));
        devices.push(pool.remove(nearest.unwrap_or_default()).0);
    }
    devices.sort_unstable();
    Pick { devices, how: How::Beside }
}

/// Whether there are at most `limit` ways to take `k` of `n`.
fn sets_at_most(n: usize, k: usize, limit: usize) -> bool {
    let mut sets = 1_u64;
    (0..k.min(n - k)).all(|i| {
        sets = sets * (n - i) as u64 / (i + 1) as u64;
        sets <= limit as u64
    })
}

impl Search<'_> {
    /// What a device adds to a set.
    #[inline(always)]
    fn gain(&self, set: &[usize], device: usize) -> Merit {
        let weights = self.fabric.weights(device);
        let mut gain = self.own[device];
        for &member in set {
            gain.weight += u64::from(weights[member]);
        }
        gain
    }

    /// Keeps a set if it beats the best so far. Of equals the first stays: the lowest numbers.
    fn consider(&mut self, set: &[usize], merit: Merit) -> bool {
        let floor = self.best.map_or(0, |(slowest, best)| slowest + Speed::from(merit <= best));
        let Some(slowest) = self.rings.slowest_hop(set, floor) else { return false };
        self.best = Some((slowest, merit));
        set.clone_into(&mut self.best_set);
        true
    }

    fn try_all(&mut self, set: &mut Vec<usize>, from: usize, merit: Merit) {
        let (pool, missing) = (&self.options.pool, self.options.count() - set.len());
        if missing == 0 {
            self.consider(set, merit);
            return;
        }
        for (position, &device) in pool[..=pool.len() - missing].iter().enumerate().skip(from) {
            let merit = merit.plus(self.gain(set, device));
            set.push(device);
            self.try_all(set, position + 1, merit);
            set.pop();
        }
    }

    /// Grows a set from as many devices as can be afforded, always by the one that adds most.
    fn grow_from_seeds(&mut self, effort: usize) {
        let Options { fixed, pool, need, .. } = self.options;
        let start: Vec<_> = pool.iter().map(|&device| (device, self.gain(fixed, device))).collect();
        let cost = 2 * need * pool.len() + self.options.count().pow(2);
        let seeds = self.seeds();
        let sparing = seeds.iter().take((effort / cost).max(1)).map(|&seed| (seed, false));
        // Sparing well-linked devices uses up scraps, which can spread a set over more cards than
        // it needs. So one more set is grown that takes the best linked among equals.
        for (mut next, lavish) in sparing.chain(seeds.first().map(|&seed| (seed, true))) {
            let beats = |a: Merit, b: Merit| match lavish {
                true => (a.weight, a.pull, a.loss.0) > (b.weight, b.pull, b.loss.0),
                false => a > b,
            };
            let (mut set, mut left, mut merit) = (fixed.clone(), start.clone(), Merit::default());
            for _ in 0..*need {
                let (device, gain) = left.remove(next);
                set.push(device);
                merit = merit.plus(gain);
                let weights = self.fabric.weights(device);
                let mut most = Merit::default();
                next = 0;
                for (position, (other, gain)) in left.iter_mut().enumerate() {
                    gain.weight += u64::from(weights[*other]);
                    if gain.weight >= most.weight && beats(*gain, most) {
                        (next, most) = (position, *gain);
                    }
                }
            }
            self.consider(&set, merit);
        }
    }

    /// Positions in the pool, the best linked first. Devices that are linked alike tend to grow
    /// alike, so one of each kind comes before a second of any.
    fn seeds(&self) -> Vec<usize> {
        let own = self.options.pool.iter().map(|&device| self.own[device]);
        let mut seeds: Vec<_> = own.enumerate().map(|(at, own)| (0, own.loss, at)).collect();
        seeds.sort_unstable();
        for i in 1..seeds.len() {
            if seeds[i].1 == seeds[i - 1].1 {
                seeds[i].0 = seeds[i - 1].0 + 1;
            }
        }
        seeds.sort_unstable();
        seeds.into_iter().map(|(_, _, at)| at).collect()
    }

    /// Swaps one member at a time for the outsider that best takes its place.
    fn improve(&mut self, mut effort: usize) {
        let Options { fixed, pool, .. } = self.options;
        let count = self.options.count();
        let (mut swaps, mut unchanged) = (0, 0);
        for position in (fixed.len()..count).rev().cycle() {
            let Some(left) = effort.checked_sub(count * (pool.len() + 2 * count)) else { return };
            if swaps == MAX_SWAPS || unchanged == count - fixed.len() {
                return;
            }
            effort = left;
            let mut set = self.best_set.clone();
            let outsiders = pool.iter().filter(|device| !self.best_set.contains(device));
            set.remove(position);
            let stand_in = outsiders.min_by_key(|&&device| Reverse(self.gain(&set, device)));
            let Some(&stand_in) = stand_in else { return };
            set.insert(position, stand_in);
            let gains = (fixed.len()..count).map(|i| self.gain(&set[..i], set[i]));
            let merit = gains.fold(Merit::default(), Merit::plus);
            if self.consider(&set, merit) {
                (swaps, unchanged) = (swaps + 1, 0);
            } else {
                unchanged += 1;
            }
        }
    }
}
