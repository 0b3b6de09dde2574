//! Finds the cards for one demand, and the devices on them.

use hostler_fabric::{Fabric, Pool};

/// A demand, as a choice among cards.
pub struct Search<'a> {
    pool: &'a Pool,
    /// Cards with a device that is in the set whatever else is.
    pub fixed: Vec<usize>,
    /// What those bring.
    pub start: Tally,
    /// The other cards with a device to offer, ascending.
    pub open: Vec<(usize, Tally)>,
    /// The fewest of `open` that hold enough. Partitions stay together by taking no more.
    pub more: usize,
}

/// What cards bring to any set.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// How many devices they can give.
    pub devices: u32,
    /// The nearness of the one that is nearest to a device of the request's other demands.
    pub reach: u32,
    /// That nearness, summed over them all.
    pub pull: u32,
    /// The thousandths that are free on them.
    pub room: u32,
    /// How well they are linked to the free cards.
    pub loss: u64,
}

impl Tally {
    #[inline(always)]
    pub fn plus(self, other: Self) -> Self {
        Self {
            devices: self.devices + other.devices,
            reach: self.reach.max(other.reach),
            pull: self.pull + other.pull,
            room: self.room + other.room,
            loss: self.loss + other.loss,
        }
    }
}

impl<'a> Search<'a> {
    /// `others` are the devices that the request's other demands have, or may get.
    pub fn new(fabric: &Fabric, pool: &'a Pool, others: &[usize]) -> Self {
        let mut tallies = vec![Tally::default(); fabric.card_count()];
        for offered in &pool.open {
            tallies[offered.card].devices += 1;
            tallies[offered.card].room += offered.free;
        }
        let mut fixed = Vec::with_capacity(pool.count());
        fixed.extend(pool.fixed.iter().map(|each| each.card));
        fixed.sort_unstable();
        fixed.dedup();
        let reach = |card: usize| {
            let nearness = |&other: &usize| fabric.route(card, fabric.cards()[other]).nearness();
            others.iter().map(nearness).max().unwrap_or(0)
        };
        let mut start = Tally::default();
        for &card in &fixed {
            start = start.plus(Tally { reach: reach(card), ..std::mem::take(&mut tallies[card]) });
        }

        let mut open = Vec::with_capacity(pool.open.len());
        open.extend(tallies.into_iter().enumerate().filter(|(_, tally)| tally.devices > 0));
        for at in 0..open.len() {
            let (routes, reach) = (fabric.routes(open[at].0), reach(open[at].0));
            // Squared, so that breaking one fast link costs more than breaking two slow ones.
            let loss = open.iter().map(|&(other, _)| {
                let weight =
                    u64::from(routes[other].speed) << 4 | u64::from(routes[other].nearness());
                weight * weight
            });
            open[at].1 = Tally { reach, pull: reach, loss: loss.sum(), ..open[at].1 };
        }

        let mut sizes = Vec::from_iter(open.iter().map(|(_, tally)| tally.devices));
        sizes.sort_unstable();
        let (mut more, mut held) = (0, start.devices);
        while let Some(largest) = sizes.pop().filter(|_| held < pool.need as u32) {
            (more, held) = (more + 1, held + largest);
        }
        Self { pool, fixed, start, open, more }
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
