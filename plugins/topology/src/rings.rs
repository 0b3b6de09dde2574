//! How fast all-reduce runs on every set of up to 16 cards.
//!
//! A collective library lays as many rings as it can over the vendor's links, and stripes the data
//! across them. If the links close no ring, it lays one that crosses PCIe where it must, and that
//! ring runs at the pace of its slowest hop.

use hostler_fabric::{Fabric, Route, Speed};

/// Each speed over PCIe that is told apart costs a pass over all sets. Sound paths have six.
const MAX_LEVELS: usize = 8;

/// A set of cards, as one bit for each position in a list of them.
pub type Set = usize;

#[derive(Clone, Copy, Default)]
pub struct Rings {
    /// Of all that run at once.
    pub speed: Speed,
    /// The fewest hops over PCIe that a ring can make do with.
    pub gaps: u8,
}

pub fn members(mut set: Set) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then_some(set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}

/// By set.
pub fn of_every_set(fabric: &Fabric, cards: &[usize]) -> Vec<Rings> {
    let neighbours = |joined: &dyn Fn(Route) -> bool| -> Vec<Set> {
        let of = |a: usize| {
            let others = (0..cards.len()).filter(|&b| b != a);
            others.filter(|&b| joined(fabric.route(cards[a], cards[b]))).map(|b| 1 << b).sum()
        };
        (0..cards.len()).map(of).collect()
    };
    let graph = neighbours(&Route::is_linked);
    let gaps = fewest_gaps(&graph);
    let speeds = match graph.iter().any(|&linked| linked != 0) {
        true => over_links(fabric, cards),
        false => vec![0; gaps.len()],
    };
    let linked = |(&gaps, speed)| Rings { speed: if gaps == 0 { speed } else { 0 }, gaps };
    let mut rings = Vec::from_iter(gaps.iter().zip(speeds).map(linked));

    // Ever slower paths are let in, and a set gets the speed of the first that closes its ring.
    for speed in levels(fabric, cards) {
        let wider = neighbours(&|route| route.is_linked() || route.speed >= speed);
        for (rings, gaps) in rings.iter_mut().zip(fewest_gaps(&wider)) {
            if rings.gaps > 0 && rings.speed == 0 && gaps == 0 {
                rings.speed = speed;
            }
        }
    }
    rings
}

/// The speeds of the routes over PCIe, the fastest first. If there are too many, those that are
/// nearest to the next slower one count as that.
fn levels(fabric: &Fabric, cards: &[usize]) -> Vec<Speed> {
    let routes = cards.iter().flat_map(|&a| cards.iter().map(move |&b| fabric.route(a, b)));
    let over_pcie = routes.filter(|route| !route.is_linked() && route.speed > 0);
    let mut levels = Vec::from_iter(over_pcie.map(|route| route.speed));
    levels.sort_unstable_by(|a, b| b.cmp(a));
    levels.dedup();
    while levels.len() > MAX_LEVELS {
        let nearest = (0..levels.len() - 1).min_by_key(|&at| levels[at] - levels[at + 1]);
        levels.remove(nearest.unwrap_or_default());
    }
    levels
}

/// For each set, the fewest hops of a ring through it that are not between neighbours.
fn fewest_gaps(neighbours: &[Set]) -> Vec<u8> {
    let sets = 1 << neighbours.len();
    let mut gaps = vec![0; sets];
    if neighbours.iter().all(|of| of.count_ones() as usize == neighbours.len() - 1) {
        return gaps;
    }
    if neighbours.iter().all(|&of| of == 0) {
        return (0..sets)
            .map(|set| if set & set.wrapping_sub(1) == 0 { 0 } else { set.count_ones() as u8 })
            .collect();
    }
    // Of the paths from a set's first card through all the rest: the fewest gaps, and the cards at
    // which such a path can end. One with more gaps is of no use, since a gap leads anywhere.
    let mut paths = vec![(0_u16, 0_u16); sets];
    for set in 1..sets {
        let rest = set & (set - 1);
        if rest == 0 {
            paths[set] = (0, set as u16);
            continue;
        }
        let (mut fewest, mut ends) = (u16::MAX, 0);
        for last in members(rest) {
            let (before, from) = paths[set ^ 1 << last];
            let count = before + u16::from(from & neighbours[last] as u16 == 0);
            ends = if count < fewest { 0 } else { ends } | u16::from(count <= fewest) << last;
            fewest = fewest.min(count);
        }
        paths[set] = (fewest, ends);
        let closes = ends & neighbours[set.trailing_zeros() as usize] as u16 != 0;
        gaps[set] = fewest as u8 + u8::from(!closes);
    }
    gaps
}

/// For each set, what its worst-linked card can pass on over the vendor's links.
///
/// Every ring enters a card from one neighbour and leaves for another. So the rings together get
/// no more than its links into the set carry, nor than twice what they carry without the widest.
fn over_links(fabric: &Fabric, cards: &[usize]) -> Vec<Speed> {
    let mut speeds = vec![Speed::MAX; 1 << cards.len()];
    let (low, high) = cards.split_at(cards.len() / 2);
    for (position, &card) in cards.iter().enumerate() {
        let (lows, highs) = (links_into(fabric, card, low), links_into(fabric, card, high));
        let ports = ports(fabric, card);
        for (upper, (speeds, high)) in speeds.chunks_mut(lows.len()).zip(highs).enumerate() {
            let upper = upper << low.len();
            if position >= low.len() && upper >> position & 1 == 0 {
                continue;
            }
            for (lower, (speed, low)) in speeds.iter_mut().zip(&lows).enumerate() {
                let (total, widest) = (low.0 + high.0, low.1.max(high.1));
                let passed = total.min(2 * (total - widest)).min(ports) as Speed;
                let is_member = (upper | lower) >> position & 1 == 1;
                *speed = (*speed).min(if is_member { passed } else { Speed::MAX });
            }
        }
    }
    // Two cards are each other's only neighbour.
    for (a, &card) in cards.iter().enumerate() {
        speeds[1 << a] = 0;
        (0..a).for_each(|b| speeds[1 << a | 1 << b] = fabric.route(card, cards[b]).speed);
    }
    speeds
}

/// For each set of `others`, the sum and the widest of the links from a card to it.
fn links_into(fabric: &Fabric, card: usize, others: &[usize]) -> Vec<(u32, u32)> {
    let mut sets = vec![(0, 0)];
    for &other in others {
        let route = fabric.route(card, other);
        let speed = if route.is_linked() { route.speed.into() } else { 0 };
        for set in 0..sets.len() {
            sets.push((sets[set].0 + speed, speed.max(sets[set].1)));
        }
    }
    sets
}

/// What all links of a card carry. Those to a switch are the same wires whoever the peer is.
fn ports(fabric: &Fabric, card: usize) -> u32 {
    let (mut direct, mut switched) = (0, 0);
    for &route in fabric.routes(card) {
        match fabric.link(route) {
            Some(link) if link.kind.ends_with("switch") => switched = route.speed.max(switched),
            Some(_) => direct += u32::from(route.speed),
            None => {}
        }
    }
    (direct + u32::from(switched)).min(Speed::MAX.into())
}
