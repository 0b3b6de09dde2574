//! Turns one demand into a choice among cards, and the chosen cards back into devices.

use hostler_fabric::{Fabric, Pool};

use crate::weights::LinkWeights;

/// A demand, as a choice among cards.
pub struct Search<'a> {
    pool: &'a Pool,
    /// The cards that must be chosen, because they have a required device.
    pub fixed: Vec<usize>,
    pub fixed_tally: Tally,
    /// The other cards with a device to offer, ascending.
    pub open: Vec<(usize, Tally)>,
    /// The fewest cards of `open` that have enough devices, so that partitions stay together.
    pub cards_to_add: usize,
}

/// The parts of a set's score that can be added up card by card.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// How many devices they can give.
    pub devices: u32,
    /// What their ways to the host lack.
    pub slowness: u32,
    /// The nearness of the one that is nearest to a device of the request's other demands.
    pub max_nearness: u32,
    /// That nearness, summed over them all.
    pub total_nearness: u32,
    /// The thousandths that are free on them.
    pub room: u32,
    /// The weight of their links to the free cards, which later jobs can no longer use.
    pub links_lost: u64,
}

impl Tally {
    #[inline(always)]
    pub fn plus(self, other: Self) -> Self {
        Self {
            devices: self.devices + other.devices,
            slowness: self.slowness + other.slowness,
            max_nearness: self.max_nearness.max(other.max_nearness),
            total_nearness: self.total_nearness + other.total_nearness,
            room: self.room + other.room,
            links_lost: self.links_lost + other.links_lost,
        }
    }
}

impl<'a> Search<'a> {
    /// `others` are the devices that the request's other demands have, or may get.
    pub fn new(
        fabric: &Fabric,
        weights: &mut LinkWeights,
        pool: &'a Pool,
        others: &[usize],
    ) -> Self {
        let mut tallies = vec![Tally::default(); fabric.card_count()];
        for offered in &pool.open {
            tallies[offered.card].devices += 1;
            tallies[offered.card].room += offered.free;
        }
        let mut fixed = Vec::with_capacity(pool.count());
        fixed.extend(pool.fixed.iter().map(|each| each.card));
        fixed.sort_unstable();
        fixed.dedup();
        let max_nearness = |card: usize| {
            let nearness = |&other: &usize| fabric.route(card, fabric.cards()[other]).nearness();
            others.iter().map(nearness).max().unwrap_or(0)
        };
        let mut fixed_tally = Tally::default();
        for &card in &fixed {
            fixed_tally = fixed_tally.plus(Tally {
                max_nearness: max_nearness(card),
                ..std::mem::take(&mut tallies[card])
            });
        }

        let links_lost = weights.update(fabric, |card| tallies[card].devices > 0);
        let mut open = Vec::with_capacity(pool.open.len());
        open.extend(tallies.into_iter().enumerate().filter(|(_, tally)| tally.devices > 0));
        for (card, tally) in &mut open {
            let max_nearness = max_nearness(*card);
            *tally = Tally {
                slowness: fabric.slowness(*card),
                max_nearness,
                total_nearness: max_nearness,
                links_lost: links_lost[*card],
                ..*tally
            };
        }

        let mut sizes = Vec::from_iter(open.iter().map(|(_, tally)| tally.devices));
        sizes.sort_unstable();
        let (mut cards_to_add, mut held) = (0, fixed_tally.devices);
        while held < pool.need as u32
            && let Some(largest) = sizes.pop()
        {
            (cards_to_add, held) = (cards_to_add + 1, held + largest);
        }
        Self { pool, fixed, fixed_tally, open, cards_to_add }
    }

    pub fn cards(&self) -> impl Iterator<Item = usize> {
        self.fixed.iter().copied().chain(self.open.iter().map(|&(card, _)| card))
    }

    /// How many devices the cards must give.
    pub fn need(&self) -> u32 {
        self.pool.need as u32
    }

    /// Uses up the fullest cards first, so that what is left over is in one piece.
    pub fn fill(&self, cards: &[usize]) -> Vec<usize> {
        let Pool { open, need, .. } = self.pool;
        let mut rooms = vec![None; cards.iter().max().map_or(0, |last| last + 1)];
        cards.iter().for_each(|&card| rooms[card] = Some(0));
        let mut devices = Vec::with_capacity(open.len());
        for offered in open {
            if let Some(Some(room)) = rooms.get_mut(offered.card) {
                *room += offered.free;
                devices.push(offered);
            }
        }
        if devices.len() > *need {
            devices.sort_by_key(|each| (rooms[each.card], each.card, each.free));
        }
        devices.iter().take(*need).map(|each| each.device).collect()
    }
}
