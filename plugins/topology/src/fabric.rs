//! How fast each pair of devices can exchange data, worked out once for a topology.

use std::collections::BTreeMap;

use hostler_sdk::{Attributes, Device, Link, Topology};

/// In units of 100 MB/s, one way.
pub type Speed = u16;

/// Partitions of one card share its memory, which no link between cards can match.
const SAME_CARD: Speed = 30_000;
/// For a vendor's link that does not state its bandwidth.
const ONE_LINK: u32 = 200;

/// Paths over PCIe, farthest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pcie {
    System,
    NumaNode,
    HostBridge,
    Switches,
    Switch,
    SameBoard,
}

/// The fastest way between two devices.
pub enum Route<'a> {
    SameCard,
    Fabric(&'a Link),
    Pcie(Pcie),
    /// Nothing says where they are.
    Unknown,
}

#[derive(Clone, Copy, Default)]
struct Pair {
    speed: Speed,
    pcie: Option<Pcie>,
    /// The position of the vendor's link that gives it its speed.
    link: Option<u32>,
}

pub struct Fabric {
    topology: Topology,
    pairs: Vec<Pair>,
    weights: Vec<u32>,
}

/// A weight is a speed and, in these low bits, the nearness over PCIe that settles ties.
const NEARNESS_BITS: u32 = 10;

pub fn speed_of(weight: u32) -> Speed {
    (weight >> NEARNESS_BITS) as Speed
}

impl Pcie {
    fn named(kind: &str) -> Option<Self> {
        Some(match kind {
            "same-board" => Self::SameBoard,
            "pcie-switch" => Self::Switch,
            "pcie-switches" => Self::Switches,
            "host-bridge" => Self::HostBridge,
            "numa-node" => Self::NumaNode,
            "system" => Self::System,
            _ => return None,
        })
    }

    /// Sixteen lanes of PCIe 3, less for each thing in the way. Only the order matters much.
    fn speed(self) -> Speed {
        match self {
            Self::SameBoard => 130,
            Self::Switch => 120,
            Self::Switches => 110,
            Self::HostBridge => 90,
            Self::NumaNode => 80,
            Self::System => 60,
        }
    }

    /// A path is a host bridge, a root port, two ports for each switch, and the device.
    fn between(a: &[usize], b: &[usize]) -> Option<Self> {
        let shared = a.iter().zip(b).take_while(|(a, b)| a == b).count();
        match shared {
            0 => None,
            1 => Some(Self::HostBridge),
            _ if a.len().max(b.len()) - shared <= 2 => Some(Self::Switch),
            _ => Some(Self::Switches),
        }
    }
}

impl Fabric {
    pub fn new(topology: Topology) -> Self {
        let devices = &topology.devices;
        let n = devices.len();
        let linked = linked_pairs(&topology);

        // Names become numbers, since every pair is compared. A device's is its position.
        let mut numbers = BTreeMap::new();
        let mut unused = n..;
        for (position, device) in devices.iter().enumerate().rev() {
            numbers.insert(device.id.as_str(), position);
        }
        let mut number = |name| *numbers.entry(name).or_insert(unused.next().unwrap_or_default());
        let (mut cards, mut paths) = (Vec::new(), Vec::<Vec<usize>>::new());
        for (position, device) in devices.iter().enumerate() {
            cards.push(device.parent.as_deref().map_or(position, &mut number));
            let path = device.attributes.text("pci-path").into_iter().flat_map(|p| p.split('/'));
            paths.push(path.map(&mut number).collect());
        }

        let (mut pairs, mut weights) = (vec![Pair::default(); n * n], vec![0; n * n]);
        for a in 0..n {
            for b in 0..a {
                let mut pair = linked[a * n + b];
                // The links of a card count for its partitions.
                if pair.speed == 0 && cards[a] < n && cards[b] < n {
                    pair = linked[cards[a] * n + cards[b]];
                }
                let same_numa = devices[a].numa_node.zip(devices[b].numa_node).map(|(a, b)| a == b);
                let by_numa =
                    same_numa.map(|same| if same { Pcie::NumaNode } else { Pcie::System });
                pair.pcie = pair.pcie.or_else(|| Pcie::between(&paths[a], &paths[b])).or(by_numa);
                let pcie = pair.pcie.unwrap_or(Pcie::System);
                if cards[a] == cards[b] {
                    pair.speed = SAME_CARD;
                } else if pair.speed == 0 {
                    pair.speed = pcie.speed();
                }
                // Drivers' words for PCIe paths do not always agree with NUMA, so both count.
                let nearness = 2 * pcie as u32 + u32::from(same_numa == Some(true));
                let weight = u32::from(pair.speed) << NEARNESS_BITS | nearness;
                (pairs[a * n + b], weights[a * n + b]) = (pair, weight);
                (pairs[b * n + a], weights[b * n + a]) = (pair, weight);
            }
        }
        Self { topology, pairs, weights }
    }

    pub fn len(&self) -> usize {
        self.topology.devices.len()
    }

    pub fn device(&self, position: usize) -> &Device {
        &self.topology.devices[position]
    }

    /// The weight from one device to each. To itself it is 0.
    #[inline(always)]
    pub fn weights(&self, from: usize) -> &[u32] {
        &self.weights[from * self.len()..][..self.len()]
    }

    pub fn route(&self, a: usize, b: usize) -> Route<'_> {
        match self.pairs[a * self.len() + b] {
            Pair { speed: SAME_CARD, .. } => Route::SameCard,
            Pair { link: Some(link), .. } => Route::Fabric(&self.topology.links[link as usize]),
            Pair { pcie: Some(pcie), .. } => Route::Pcie(pcie),
            Pair { .. } => Route::Unknown,
        }
    }
}

/// What the links alone say. A pair without one has no speed.
fn linked_pairs(topology: &Topology) -> Vec<Pair> {
    let n = topology.devices.len();
    let mut pairs = vec![Pair::default(); n * n];
    for (position, link) in (0..).zip(&topology.links) {
        let (a, b) = (link.a as usize, link.b as usize);
        let pcie = Pcie::named(&link.kind);
        // PCIe goes by its path even where a bandwidth is given, to compare with pairs without.
        let speed = pcie.map(Pcie::speed).unwrap_or_else(|| {
            let speed = link.bandwidth.map_or(link.count.saturating_mul(ONE_LINK), |mb| mb / 100);
            speed.clamp(1, u32::from(SAME_CARD) - 1) as Speed
        });
        let mut pair = pairs[a * n + b];
        pair.pcie = pair.pcie.max(pcie);
        if speed > pair.speed {
            (pair.speed, pair.link) = (speed, pcie.is_none().then_some(position));
        }
        (pairs[a * n + b], pairs[b * n + a]) = (pair, pair);
    }
    pairs
}
