//! What no request changes about each set of a resource's cards, worked out once for a topology.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use hostler_fabric::{Fabric, Pcie, Speed};

use crate::rings::{self, Rings, Set, members};

/// A table has a row for every set.
const MAX_CARDS: usize = 16;

pub struct Table {
    /// Each card's position in a [`Set`].
    positions: Vec<Option<u8>>,
    rows: Vec<Row>,
}

#[derive(Clone, Copy, Default)]
pub struct Row {
    pub rings: Rings,
    /// The speeds of all pairs, summed: what all-to-all exchanges and trees can draw on.
    pub pairs: u32,
    /// How long traffic takes that follows the job's own numbering, whatever the wiring: from each
    /// card to the next, as in a pipeline, and between the first and all, as with a parameter server.
    pub in_order: u32,
    /// Of all pairs over PCIe, summed.
    pub nearness: u16,
    /// The speeds of the best pair and the best four within it.
    best: [Speed; 2],
}

impl Row {
    /// What the set is worth to later requests, if it stays free.
    #[inline(always)]
    pub fn worth(&self) -> u32 {
        u32::from(self.best[0]) + u32::from(self.best[1])
    }
}

impl Table {
    /// Resources on the same cards share one. NICs get none, since they run no rings.
    pub fn for_each_resource(fabric: &Fabric) -> Vec<Self> {
        let mut resources = BTreeMap::<&str, BTreeMap<usize, u32>>::new();
        for (at, device) in fabric.devices().iter().enumerate() {
            if !fabric.is_nic(at) {
                resources
                    .entry(&device.resource)
                    .or_default()
                    .insert(fabric.cards()[at], device.index);
            }
        }
        // The card that a job numbers first gets the highest bit. A search that goes from the first
        // card to the last then reads the rows in order.
        let by_index = |cards: BTreeMap<usize, u32>| {
            let indexed = BTreeSet::from_iter(cards.into_iter().map(|(card, index)| (index, card)));
            Vec::from_iter(indexed.into_iter().rev().map(|(_, card)| card))
        };
        let mut lists = Vec::from_iter(resources.into_values().map(by_index));
        lists.sort_by_key(|cards| Reverse(cards.len()));
        let mut tables = Vec::<Self>::new();
        for cards in lists.iter().filter(|cards| cards.len() <= MAX_CARDS) {
            if !tables.iter().any(|table| cards.iter().all(|&card| table.has(card))) {
                tables.push(Self::new(fabric, cards));
            }
        }
        tables
    }

    fn new(fabric: &Fabric, cards: &[usize]) -> Self {
        let mut positions = vec![None; fabric.card_count()];
        (0..).zip(cards).for_each(|(position, &card)| positions[card] = Some(position));
        let mut times = [[0; MAX_CARDS]; MAX_CARDS];
        for (times, &from) in times.iter_mut().zip(cards) {
            for (time, &to) in times.iter_mut().zip(cards) {
                // PCIe paths are told apart by `nearness`, which does not depend on the order.
                let route = fabric.route(from, to);
                let speed = if route.is_linked() { route.speed } else { Pcie::System.speed() };
                *time = (1 << 24) / u32::from(speed);
            }
        }

        let rings = rings::of_every_set(fabric, cards);
        let mut rows = vec![Row::default(); rings.len()];
        for set in (1..rows.len()).filter(|set| !set.is_power_of_two()) {
            // A pair in the set lacks its first card, or lacks its last, or is those two.
            let (first, last) = (set.ilog2() as usize, set.trailing_zeros() as usize);
            let (head, tail) = (set ^ 1 << last, set ^ 1 << first);
            let before_last = head.trailing_zeros() as usize;
            let ends = fabric.route(cards[first], cards[last]);
            let (head, tail, middle) = (rows[head], rows[tail], rows[head & tail]);
            let mut best = [0, 1].map(|size| head.best[size].max(tail.best[size]));
            match set.count_ones() {
                2 => best[0] = rings[set].speed,
                size => {
                    best[0] = best[0].max(rows[1 << first | 1 << last].best[0]);
                    best[1] = match size {
                        3 => 0,
                        4 => rings[set].speed,
                        // Any four lack one of any five, so three more need to be left out.
                        _ => members(set ^ 1 << last)
                            .take(3)
                            .fold(best[1], |best, card| best.max(rows[set ^ 1 << card].best[1])),
                    };
                }
            }
            rows[set] = Row {
                rings: rings[set],
                pairs: head.pairs + tail.pairs - middle.pairs + u32::from(ends.speed),
                in_order: head.in_order + times[before_last][last] + times[first][last],
                nearness: head.nearness + tail.nearness - middle.nearness + ends.nearness() as u16,
                best,
            };
        }
        Self { positions, rows }
    }

    pub fn has(&self, card: usize) -> bool {
        self.positions[card].is_some()
    }

    pub fn set(&self, cards: impl IntoIterator<Item = usize>) -> Set {
        let positions = cards.into_iter().filter_map(|card| self.positions[card]);
        positions.fold(0, |set, position| set | 1 << position)
    }

    #[inline(always)]
    pub fn row(&self, set: Set) -> &Row {
        &self.rows[set]
    }
}
