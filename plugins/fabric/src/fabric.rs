//! How each pair of cards is connected, worked out once for a topology.
//!
//! A card is a whole device, or all partitions of one.

use std::collections::{BTreeMap, BTreeSet};

use hostler_sdk::{Attributes, Device, Link, Topology};

/// In units of 100 MB/s, one way.
pub type Speed = u16;

/// For a vendor's link that does not state its bandwidth: the first NVLink's.
const ONE_LINK: u32 = 200;
/// More devices than this are counted, not named.
const MAX_NAMED: usize = 8;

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

/// The ways between two cards.
#[derive(Clone, Copy, Default)]
pub struct Route {
    /// Of the fastest way. From a card to itself it is 0.
    pub speed: Speed,
    /// `None` if nothing says where they are.
    pub pcie: Option<Pcie>,
    pub same_numa: bool,
    /// The position of the vendor's link that is faster than PCIe.
    link: Option<u32>,
}

pub struct Fabric {
    topology: Topology,
    labels: Vec<String>,
    cards: Vec<usize>,
    card_count: usize,
    routes: Vec<Route>,
    slowness: Vec<u32>,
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
    pub fn speed(self) -> Speed {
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

impl Route {
    /// Whether a vendor's own link joins them.
    #[inline(always)]
    pub fn is_linked(self) -> bool {
        self.link.is_some()
    }

    /// The path over PCIe, or the farthest if it is not known.
    #[inline(always)]
    pub fn path(self) -> Pcie {
        self.pcie.unwrap_or(Pcie::System)
    }

    /// From 0 to 11. Drivers' words for PCIe paths do not always agree with NUMA, so both count.
    #[inline(always)]
    pub fn nearness(self) -> u32 {
        2 * self.path() as u32 + u32::from(self.same_numa)
    }
}

impl Fabric {
    pub fn new(topology: Topology) -> Self {
        let devices = &topology.devices;
        let mut numbers = Numbers::default();
        let cards = devices.iter().map(|each| numbers.of(each.parent.as_ref().unwrap_or(&each.id)));
        let cards = Vec::from_iter(cards);
        let n = numbers.0.len();

        let (mut paths, mut numa_nodes) = (vec![Vec::new(); n], vec![None; n]);
        for (device, &card) in devices.iter().zip(&cards) {
            numa_nodes[card] = numa_nodes[card].or(device.numa_node);
            if let Some(path) = device.attributes.text("pci-path") {
                paths[card] = path.split('/').map(|step| numbers.of(step)).collect();
            }
        }

        let (slowness, percents) = slow_links(devices, &cards, n);
        let mut routes = stated_routes(&topology.links, &cards, n);
        for a in 0..n {
            for b in 0..a {
                let mut route = routes[a * n + b];
                let same_numa = numa_nodes[a].zip(numa_nodes[b]).map(|(a, b)| a == b);
                let by_numa =
                    same_numa.map(|same| if same { Pcie::NumaNode } else { Pcie::System });
                route.pcie = route.pcie.or_else(|| Pcie::between(&paths[a], &paths[b])).or(by_numa);
                route.same_numa = same_numa == Some(true);
                let percent = percents.get(&(a, b)).copied().unwrap_or(100);
                let over_pcie = (route.path().speed() * percent / 100).max(1);
                if route.speed <= over_pcie {
                    (route.speed, route.link) = (over_pcie, None);
                }
                (routes[a * n + b], routes[b * n + a]) = (route, route);
            }
        }
        Self { labels: labels(devices), topology, cards, card_count: n, routes, slowness }
    }

    pub fn devices(&self) -> &[Device] {
        &self.topology.devices
    }

    /// The card of each device. Cards are numbered from 0.
    #[inline(always)]
    pub fn cards(&self) -> &[usize] {
        &self.cards
    }

    pub fn card_count(&self) -> usize {
        self.card_count
    }

    /// From one card to each.
    #[inline(always)]
    pub fn routes(&self, from: usize) -> &[Route] {
        &self.routes[from * self.card_count..][..self.card_count]
    }

    #[inline(always)]
    pub fn route(&self, from: usize, to: usize) -> Route {
        self.routes[from * self.card_count + to]
    }

    /// How much of the best card's bandwidth to the host a card lacks, in quarters, rounded up.
    #[inline(always)]
    pub fn slowness(&self, card: usize) -> u32 {
        self.slowness[card]
    }

    pub fn link(&self, route: Route) -> Option<&Link> {
        self.topology.links.get(route.link? as usize)
    }

    pub fn is_nic(&self, device: usize) -> bool {
        self.devices()[device].class == "nic"
    }

    /// Adds the devices to a sentence.
    pub(crate) fn name(&self, devices: &[usize], sentence: &mut String) {
        if devices.len() > MAX_NAMED {
            *sentence += &format!("these {} {}s", devices.len(), self.devices()[devices[0]].class);
            return;
        }
        for (position, &device) in devices.iter().enumerate() {
            if position > 0 {
                *sentence += if position + 1 == devices.len() { " and " } else { ", " };
            }
            *sentence += &self.labels[device];
        }
    }
}

/// Names become numbers, since every pair is compared.
#[derive(Default)]
struct Numbers<'a>(BTreeMap<&'a str, usize>);

impl<'a> Numbers<'a> {
    fn of(&mut self, name: &'a str) -> usize {
        let next = self.0.len();
        *self.0.entry(name).or_insert(next)
    }
}

/// As the host writes them: by resource throughout a class in which two devices have one index.
fn labels(devices: &[Device]) -> Vec<String> {
    let (mut seen, mut ambiguous) = (BTreeSet::new(), Vec::new());
    for device in devices {
        if !seen.insert((&device.class, device.index)) && !ambiguous.contains(&&device.class) {
            ambiguous.push(&device.class);
        }
    }
    let label = |device: &Device| match ambiguous.contains(&&device.class) {
        true => format!("{}:{}", device.resource, device.index),
        false => device.label(),
    };
    devices.iter().map(label).collect()
}

/// What the host says is slow: each card's slowness, and the percentages of pairs below the
/// diagonal. The host has lowered the bandwidths of vendors' links already.
fn slow_links(
    devices: &[Device],
    cards: &[usize],
    n: usize,
) -> (Vec<u32>, BTreeMap<(usize, usize), Speed>) {
    let (mut slowness, mut percents) = (vec![0; n], BTreeMap::new());
    for (device, &card) in devices.iter().zip(cards) {
        if let Some(percent @ 0..100) = device.attributes.integer("slow-to-host") {
            slowness[card] = (100 - percent as u32).div_ceil(25);
        }
        let pair = |entry: &str| {
            let (peer, percent) = entry.split_once('=')?;
            let peer = *cards.get(peer.parse::<usize>().ok()?)?;
            Some(((card.max(peer), card.min(peer)), percent.parse::<Speed>().ok()?.min(100)))
        };
        percents.extend(
            device.attributes.text("slow-to").iter().flat_map(|it| it.split(',')).filter_map(pair),
        );
    }
    (slowness, percents)
}

/// What the links alone say, below the diagonal. A link of a partition counts for its card.
fn stated_routes(links: &[Link], cards: &[usize], n: usize) -> Vec<Route> {
    let mut routes = vec![Route::default(); n * n];
    for (position, link) in (0..).zip(links) {
        let (a, b) = (cards[link.a as usize], cards[link.b as usize]);
        if a == b {
            continue;
        }
        let route = &mut routes[a.max(b) * n + a.min(b)];
        // PCIe goes by its path even where a bandwidth is given, to compare with pairs without.
        if let pcie @ Some(_) = Pcie::named(&link.kind) {
            route.pcie = route.pcie.max(pcie);
            continue;
        }
        let stated = link.bandwidth.filter(|&megabytes| megabytes > 0);
        let speed = stated.map_or(link.count.saturating_mul(ONE_LINK), |megabytes| megabytes / 100);
        let speed = speed.try_into().unwrap_or(Speed::MAX);
        if speed > route.speed {
            (route.speed, route.link) = (speed, Some(position));
        }
    }
    routes
}
