//! Numbers for the node's cards and their parts, so that the rules can treat both alike.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;

/// A card's minor number, or `part` of that.
pub type Unit = u32;
pub type Gpus = BTreeSet<Unit>;

/// The cards that get lost, and come back when the operator clears their faults.
pub const LOSABLE: Range<Unit> = 0..4;
/// The cards that get faults which only a reset ends.
pub const RESET_ONLY: Range<Unit> = 4..8;
pub const LAID_OUT: Unit = 6;
pub const ON_DEMAND: Unit = 7;
pub const SPLITTABLE: [Unit; 2] = [LAID_OUT, ON_DEMAND];
/// Where the halves and quarters that the campaign asks for can lie.
pub const PLACES: Range<u32> = 1..6;

/// A place is the driver's number: 0 is the whole card, 1 and 2 are its halves, and so on.
pub fn part(card: Unit, place: u32) -> Unit {
    if place == 0 { card } else { 100 * place + card }
}

pub fn card_of(unit: Unit) -> Unit {
    unit % 100
}

/// Whether one of them contains the other.
pub fn overlap(a: Unit, b: Unit) -> bool {
    let (outer, mut inner) = (a.min(b) / 100, a.max(b) / 100);
    while inner > outer {
        inner = (inner - 1) / 2;
    }
    card_of(a) == card_of(b) && inner == outer
}

pub fn cards_of(units: &Gpus) -> Gpus {
    units.iter().copied().map(card_of).collect()
}

/// The fake library's ids are like `GPU-7` and `MIG-GPU-7-2`.
pub fn gpus_of<'a>(ids: impl Iterator<Item = &'a str>) -> Result<Gpus> {
    let unit = |id: &str| {
        let id = id.trim_start_matches("MIG-").trim_start_matches("GPU-");
        let (card, place) = id.split_once('-').unwrap_or((id, "0"));
        Ok(part(card.parse()?, place.parse()?))
    };
    ids.map(unit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn part_overlaps_its_card_and_the_parts_around_and_within_it() {
        let all = gpus_of("GPU-6,GPU-7,MIG-GPU-6-1,MIG-GPU-7-1,MIG-GPU-7-2".split(',')).unwrap();
        let all = all.iter().copied().chain([3, 4, 5].map(|place| part(7, place)));
        let around = |unit| Vec::from_iter(all.clone().filter(|&other| overlap(unit, other)));
        assert_eq!(around(part(7, 1)), [7, 107, 307, 407]);
        assert_eq!(around(part(7, 5)), [7, 207, 507]);
        assert_eq!(around(6), [6, 106]);
    }
}
