//! Finds good cards where there are too many to try every set. It goes by the speeds of pairs, and
//! looks for no rings.

use std::cmp::Reverse;

use hostler_fabric::Fabric;

use crate::search::{Search, Tally};

/// Roughly how many pairs a request may look at.
pub const EFFORT: usize = 150_000;

/// A card that may join a set, or a whole set.
#[derive(Clone, Copy, Default)]
struct Gain {
    /// The speeds and the nearness of the pairs that it adds.
    pairs: u64,
    nearness: u32,
    tally: Tally,
}

impl Gain {
    #[inline(always)]
    fn merit(&self) -> impl Ord + use<> {
        let Tally { slowness, max_nearness, total_nearness, room, links_lost, .. } = self.tally;
        (
            self.pairs,
            Reverse(slowness),
            max_nearness,
            self.nearness,
            total_nearness,
            Reverse(room),
            Reverse(links_lost),
        )
    }
}

/// Grows a set from as many first cards as can be afforded, always by the one that adds most.
pub fn grow(fabric: &Fabric, search: &Search, effort: usize) -> Vec<usize> {
    let mut open = Vec::from_iter(
        search.open.iter().map(|&(card, tally)| (card, Gain { tally, ..Gain::default() })),
    );
    open.sort_by_key(|(_, gain)| Reverse(gain.tally.devices));
    search.fixed.iter().for_each(|&card| join(fabric, card, &mut open));
    if search.cards_to_add == 0 {
        return search.fixed.clone();
    }
    let missing = search.need() - search.fixed_tally.devices;
    let seeds = seeds(&open[..viable(&open, search.cards_to_add, missing)]);
    let affordable = (effort / (search.cards_to_add * open.len())).max(1);
    let firsts = seeds.into_iter().take(affordable).map(Some);

    let grown = [None].into_iter().chain(firsts).map(|mut first| {
        let (mut cards, mut left) = (search.fixed.clone(), open.clone());
        let mut sum = Gain { tally: search.fixed_tally, ..Gain::default() };
        for cards_to_add in (1..=search.cards_to_add).rev() {
            let next = first.take().unwrap_or_else(|| {
                best(
                    &left[..viable(
                        &left,
                        cards_to_add,
                        search.need().saturating_sub(sum.tally.devices),
                    )],
                )
            });
            let (card, gain) = left.remove(next);
            let (pairs, nearness) = (sum.pairs + gain.pairs, sum.nearness + gain.nearness);
            sum = Gain { pairs, nearness, tally: sum.tally.plus(gain.tally) };
            cards.push(card);
            join(fabric, card, &mut left);
        }
        (sum, cards)
    });
    grown.min_by_key(|(sum, _)| Reverse(sum.merit())).map(|(_, cards)| cards).unwrap_or_default()
}

fn join(fabric: &Fabric, card: usize, left: &mut [(usize, Gain)]) {
    let routes = fabric.routes(card);
    for (other, gain) in left {
        gain.pairs += u64::from(routes[*other].speed);
        gain.nearness += routes[*other].nearness();
    }
}

fn best(cards: &[(usize, Gain)]) -> usize {
    let mut best = 0;
    for (at, (_, gain)) in cards.iter().enumerate() {
        if gain.pairs >= cards[best].1.pairs && gain.merit() > cards[best].1.merit() {
            best = at;
        }
    }
    best
}

/// How many of the cards, which come largest first, can be among `cards_to_add` cards that hold
/// `missing` devices.
fn viable(cards: &[(usize, Gain)], cards_to_add: usize, missing: u32) -> usize {
    let others: u32 = cards[..cards_to_add - 1].iter().map(|(_, gain)| gain.tally.devices).sum();
    cards.partition_point(|(_, gain)| others + gain.tally.devices >= missing)
}

/// Positions, the best linked first. Cards that are linked alike tend to grow alike, so one of each
/// kind comes before a second of any.
fn seeds(cards: &[(usize, Gain)]) -> Vec<usize> {
    let kind = |(at, (_, gain)): (usize, &(_, Gain))| (0, Reverse(gain.tally.links_lost), at);
    let mut seeds = Vec::from_iter(cards.iter().enumerate().map(kind));
    seeds.sort_unstable();
    for i in 1..seeds.len() {
        if seeds[i].1 == seeds[i - 1].1 {
            seeds[i].0 = seeds[i - 1].0 + 1;
        }
    }
    seeds.sort_unstable();
    seeds.into_iter().map(|(_, _, at)| at).collect()
}
