//! Finds the links that are slower than they claim, from readings and from measurements.
//!
//! A card is compared only with the cards of its resource, because placement chooses among those.
//! `docs/operators/slow-links.md` has the rules.

mod gauges;
mod measured;
#[cfg(test)]
mod tests;
mod ways;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use gauges::DEPTH;
pub use gauges::LinkGauges;
use measured::Sample;
use ways::{Way, Ways};

use crate::{DeviceId, Inventory, Link, Measurement, Offer, SlowLink, Speeds};

/// The pairs of a resource with more cards are not compared, which would take too long.
const MAX_CARDS: usize = 128;
/// PCIe's generations are not exactly twice as fast as each other.
const FULL: u8 = 95;

/// What the best card of a resource has.
struct Best {
    /// Through one PCIe link, through two, and so on.
    through: [Option<u32>; DEPTH],
    fabric: Option<u32>,
}

impl Best {
    fn of<'a>(gauges: impl Iterator<Item = &'a LinkGauges> + Clone) -> Self {
        let through = |more: usize| gauges.clone().filter_map(|it| it.through(1 + more)).max();
        Self {
            through: std::array::from_fn(through),
            fabric: gauges.filter_map(LinkGauges::fabric).max(),
        }
    }

    fn pcie_percent(&self, card: &LinkGauges, links: usize) -> Option<u8> {
        let best = self.through[links.min(DEPTH).checked_sub(1)?];
        Some(percent(card.through(links)?, best?)).filter(|&it| it < FULL)
    }

    fn fabric_percent(&self, card: &LinkGauges) -> Option<u8> {
        Some(percent(card.fabric()?, self.fabric.filter(|&it| it > 0)?)).filter(|&it| it < FULL)
    }
}

struct Assessment<'a> {
    inventory: &'a Inventory,
    gauges: &'a HashMap<DeviceId, LinkGauges>,
    speeds: Speeds,
}

impl Speeds {
    pub fn assess(
        inventory: &Inventory,
        gauges: &HashMap<DeviceId, LinkGauges>,
        measurements: &[Measurement],
    ) -> Self {
        let mut resources = BTreeMap::<&str, Vec<usize>>::new();
        for (at, device) in inventory.devices().iter().enumerate() {
            if inventory.card_of(at) == at {
                resources.entry(&device.resource).or_default().push(at);
            }
        }
        // A ring runs at the pace of a link's slower direction.
        let mut figures = BTreeMap::<(usize, usize), u32>::new();
        for &Measurement { a, b, bandwidth } in measurements {
            let figure = figures.entry(inventory.cards_of(a, b)).or_insert(bandwidth);
            *figure = bandwidth.min(*figure);
        }
        let mut it = Assessment { inventory, gauges, speeds: Self::default() };
        figures.retain(|&(a, b), _| it.are_two_cards(a, b));
        let mut ways = None;
        for cards in resources.values() {
            let best = Best::of(cards.iter().filter_map(|&card| it.gauges_of(card)));
            let any_slow = it.compare_cards(cards, &best);
            if cards.len() <= MAX_CARDS && (any_slow || !figures.is_empty()) {
                let ways = ways.get_or_insert_with(|| Ways::new(inventory));
                it.compare_pairs(cards, &best, ways, &mut figures);
            }
        }
        for (pair, _) in figures {
            it.ignore(pair, format!("they are not of one resource of up to {MAX_CARDS} cards"));
        }
        it.speeds.slow.sort_by_key(|slow| slow.percent);
        it.speeds
    }
}

impl<'a> Assessment<'a> {
    fn gauges_of(&self, card: usize) -> Option<&'a LinkGauges> {
        self.gauges.get(&self.inventory.devices()[card].id)
    }

    fn are_two_cards(&self, a: usize, b: usize) -> bool {
        let parents = [a, b].map(|at| self.inventory.devices()[at].parent.as_ref());
        a != b && (parents[0].is_none() || parents[0] != parents[1])
    }

    fn names(&self, (a, b): (usize, usize)) -> String {
        [a, b].map(|at| self.inventory.devices()[at].label()).join(" and ")
    }

    fn ignore(&mut self, pair: (usize, usize), why: String) {
        let names = self.names(pair);
        self.speeds.ignored.push(format!("the bandwidth between {names} is ignored: {why}"));
    }

    /// Says whether any card has a slow link.
    fn compare_cards(&mut self, cards: &[usize], best: &Best) -> bool {
        let before = self.speeds.slow.len();
        for &card in cards {
            let Some(gauges) = self.gauges_of(card) else { continue };
            let label = || self.inventory.devices()[card].label();
            let mut add = |percent, links: String, carried: Option<u32>| {
                let carried = rate(carried.unwrap_or_default());
                let reason = format!("{links} {carried}, {percent}% of the best card's");
                self.speeds.slow.push(SlowLink { devices: vec![card], percent, reason });
            };
            let to_host = best.pcie_percent(gauges, DEPTH);
            if let Some(percent) = to_host.or(best.pcie_percent(gauges, 1)) {
                let is_own = to_host.is_none() || gauges.through(1) == gauges.through(DEPTH);
                let (link, links) = match is_own {
                    true => (format!("the PCIe link of {} carries", label()), 1),
                    false => (format!("a PCIe link above {} carries", label()), DEPTH),
                };
                add(percent, link, gauges.through(links));
            }
            if let Some(percent) = best.fabric_percent(gauges) {
                add(percent, format!("the fabric links of {} carry", label()), gauges.fabric());
            }
            if let Some(percent) = gauges.links_up {
                let reason = format!("{} has only {percent}% of its fabric links up", label());
                self.speeds.slow.push(SlowLink { devices: vec![card], percent, reason });
            }
            self.speeds.to_host.extend(to_host.map(|percent| (card, percent)));
        }
        self.speeds.slow.len() > before
    }

    /// Takes the figures of these cards out of `figures`.
    fn compare_pairs(
        &mut self,
        cards: &[usize],
        best: &Best,
        ways: &Ways,
        figures: &mut BTreeMap<(usize, usize), u32>,
    ) {
        let mut samples = Vec::new();
        for (at, &a) in cards.iter().enumerate() {
            for &b in &cards[at + 1..] {
                if !self.are_two_cards(a, b) {
                    continue;
                }
                let (pair, way) = ((a, b), ways.between(a, b));
                let ends = [a, b].into_iter().zip(ways.climbs(a, b));
                let ends = ends.filter_map(|(card, links)| Some((self.gauges_of(card)?, links)));
                let (percent, limit) = match way {
                    Way::Fabric(link) => {
                        (ends.filter_map(|(it, _)| best.fabric_percent(it)).min(), link.bandwidth)
                    }
                    Way::Pcie(_) => (
                        ends.clone().filter_map(|(it, links)| best.pcie_percent(it, links)).min(),
                        ends.filter_map(|(it, links)| it.through(links)).min(),
                    ),
                };
                self.speeds.pairs.extend(percent.map(|percent| (pair, percent)));
                match (figures.remove(&pair), limit.filter(|&it| it > 0)) {
                    // It would make every sound pair of its new kind look slow.
                    (Some(bandwidth), Some(limit)) if !measured::is_possible(bandwidth, limit) => {
                        let (bandwidth, limit) = (rate(bandwidth), rate(limit));
                        let why = format!(
                            "{bandwidth} is more than the {limit} that their link carries now in \
                             one direction; repair the link, or measure again"
                        );
                        self.ignore(pair, why);
                    }
                    (Some(bandwidth), _) => samples.push(Sample { pair, way, bandwidth }),
                    (None, _) => {}
                }
            }
        }
        self.apply(&samples);
    }

    fn apply(&mut self, samples: &[Sample]) {
        let percentages = measured::percentages(samples);
        for &Sample { pair: pair @ (a, b), bandwidth, .. } in samples {
            self.speeds.measured.push(Measurement { a, b, bandwidth });
            // The lower of the two counts. Their product would count one narrow link twice.
            let (percent, by_readings) = (percentages[&pair], self.speeds.pairs.get(&pair));
            if percent < by_readings.copied().unwrap_or(100) {
                let (names, rate) = (self.names(pair), rate(bandwidth));
                let reason =
                    format!("{names} were measured at {rate}, about {percent}% of a sound pair");
                self.speeds.pairs.insert(pair, percent);
                self.speeds.slow.push(SlowLink { devices: vec![a, b], percent, reason });
            }
        }
    }
}

impl Inventory {
    /// The position of a partition's card if that is listed, and otherwise the device's own.
    fn card_of(&self, at: usize) -> usize {
        self.devices()[at].parent.as_ref().and_then(|id| self.position(id)).unwrap_or(at)
    }

    fn cards_of(&self, a: usize, b: usize) -> (usize, usize) {
        let (a, b) = (self.card_of(a), self.card_of(b));
        (a.min(b), a.max(b))
    }

    /// The percentage at which a device reaches the host's memory, if that is slow.
    pub fn slow_to_host(&self, at: usize) -> Option<u8> {
        self.speeds().to_host.get(&self.card_of(at)).copied()
    }

    /// The later cards that a card reaches slowly, each with its percentage.
    pub fn slow_peers(&self, card: usize) -> impl Iterator<Item = (usize, u8)> {
        let pairs = self.speeds().pairs.range((card, 0)..=(card, usize::MAX));
        pairs.map(|(&(_, peer), &percent)| (peer, percent))
    }

    /// What a link counts for in placement: what it claims, unless its pair is slow.
    pub fn present_bandwidth(&self, link: &Link) -> Option<u32> {
        let Some(&percent) = self.speeds().pairs.get(&self.cards_of(link.a, link.b)) else {
            return link.bandwidth;
        };
        let claimed = if link.is_fabric() { link.claimed() } else { link.bandwidth? };
        Some(((u64::from(claimed) * u64::from(percent) / 100) as u32).max(1))
    }

    /// Words to follow a choice's reason: the slowest link that the job gets, or else the slowest
    /// that it could have got.
    pub fn remark_on_slow_links(&self, offer: &Offer, chosen: &[usize]) -> Option<String> {
        if self.speeds().slow.is_empty() {
            return None;
        }
        let slowest_among = |devices: &mut dyn Iterator<Item = &usize>| {
            let cards = BTreeSet::from_iter(devices.map(|&at| self.card_of(at)));
            self.speeds().slow.iter().find(|slow| {
                slow.devices.len() <= chosen.len()
                    && slow.devices.iter().all(|card| cards.contains(card))
            })
        };
        if let Some(slow) = slowest_among(&mut chosen.iter()) {
            return Some(format!(" (slow: {})", slow.reason));
        }
        let candidates = offer.demands.iter().flat_map(|it| &it.candidates);
        let slow = slowest_among(&mut candidates.chain(&offer.last_resort))?;
        Some(format!(" (avoided: {})", slow.reason))
    }
}

/// From 1 to 100.
fn percent(part: u32, whole: u32) -> u8 {
    (f64::from(part) * 100.0 / f64::from(whole.max(1))).round().clamp(1.0, 100.0) as u8
}

fn rate(megabytes: u32) -> String {
    format!("{:.1} GB/s", f64::from(megabytes) / 1000.0)
}
