//! Ranks every set of cards that meets a demand. There are 12,870 ways to choose 8 of 16 cards, so
//! each may cost only a few instructions.

use crate::rings::Set;
use crate::search::{Search, Tally};
use crate::table::Table;

/// The best cards. Among equals the first stay: the lowest numbers.
pub fn best(table: &Table, search: &Search) -> Vec<usize> {
    let open = search.open.iter().map(|&(card, tally)| (table.set([card]), tally));
    let (free, fixed) = (table.set(search.cards()), table.set(search.fixed.iter().copied()));
    let mut walk = Walk { table, free, need: search.need(), best: (0, 0, 0, 0), set: fixed };
    if search.cards_to_add > 0 {
        walk.add(&Vec::from_iter(open), search.cards_to_add, fixed, &search.fixed_tally);
    }
    let mut cards = Vec::with_capacity(search.fixed.len() + search.cards_to_add);
    cards.extend(search.cards().filter(|&card| table.set([card]) & walk.set != 0));
    cards
}

struct Walk<'a> {
    table: &'a Table,
    free: Set,
    need: u32,
    /// The best merit so far. It packs the rules of `docs/users/placement.md` into integers, with
    /// the first rule in the highest bits. A value for which less is better is inverted with `!`.
    best: (u64, u64, u32, u64),
    set: Set,
}

impl Walk<'_> {
    /// Tries every way to add `cards_to_add` of `open` to a set.
    fn add(&mut self, mut open: &[(Set, Tally)], cards_to_add: usize, set: Set, tally: &Tally) {
        while let [(card, own), rest @ ..] = open
            && open.len() >= cards_to_add
        {
            let (set, tally) = (set | card, tally.plus(*own));
            match cards_to_add {
                1 => self.consider(set, tally),
                // Most sets end here, so this saves most calls.
                2 => {
                    rest.iter().for_each(|(card, own)| self.consider(set | card, tally.plus(*own)))
                }
                _ => self.add(rest, cards_to_add - 1, set, &tally),
            }
            open = rest;
        }
    }

    /// Works out no more of a set's merit than it takes to see that it is worse.
    #[inline(always)]
    fn consider(&mut self, set: Set, tally: Tally) {
        let row = self.table.row(set);
        // With 16 cards, `gaps` fits in 5 bits, `pairs` in 23 and `nearness` in 11.
        let speed = u64::from(row.rings.speed) << 48
            | u64::from(!row.rings.gaps & 31) << 43
            | u64::from(row.pairs) << 20
            | u64::from(31_u32.saturating_sub(tally.slowness)) << 15
            | u64::from(tally.max_nearness) << 11
            | u64::from(row.nearness);
        if speed < self.best.0 || tally.devices < self.need {
            return;
        }
        let left = self.table.row(self.free & !set).worth();
        let fit =
            u64::from(tally.total_nearness) << 52 | u64::from(!tally.room) << 20 | u64::from(left);
        let merit = (speed, fit, !row.in_order, !tally.links_lost);
        if merit != self.best && merit > self.best {
            (self.best, self.set) = (merit, set);
        }
    }
}
