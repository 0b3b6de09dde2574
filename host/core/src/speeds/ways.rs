//! The way that data takes between two cards.

use std::collections::BTreeMap;

use crate::selector::OVER_PCIE;
use crate::{Device, Inventory, Link, Value};

/// In megabytes a second, for a vendor's link that states no bandwidth. The policies assume it too.
const ONE_LINK: u32 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Way<'a> {
    Fabric(&'a Link),
    /// The position of the path in [`OVER_PCIE`], which has the nearest first.
    Pcie(usize),
}

/// The links between cards, by the positions of both, the lower first.
pub(super) struct Ways<'a> {
    devices: &'a [Device],
    links: BTreeMap<(usize, usize), Vec<&'a Link>>,
}

impl<'a> Ways<'a> {
    pub fn new(inventory: &'a Inventory) -> Self {
        let mut links = BTreeMap::<_, Vec<_>>::new();
        for link in inventory.links() {
            links.entry(inventory.cards_of(link.a, link.b)).or_default().push(link);
        }
        Self { devices: inventory.devices(), links }
    }

    pub fn between(&self, a: usize, b: usize) -> Way<'a> {
        let links = || self.links.get(&(a, b)).into_iter().flatten().copied();
        if let Some(link) = links().filter(|it| it.is_fabric()).max_by_key(|it| it.claimed()) {
            return Way::Fabric(link);
        }
        let rank = |kind: &str| OVER_PCIE.iter().position(|it| *it == kind);
        let stated = links().filter_map(|link| rank(&link.kind)).min();
        Way::Pcie(stated.or_else(|| rank(self.by_place(a, b))).unwrap_or_default())
    }

    /// How many PCIe links each card's data climbs before it turns towards the other card.
    pub fn climbs(&self, a: usize, b: usize) -> [usize; 2] {
        let shared = self.shared_steps(a, b);
        // Each link has a step for both of its ends.
        [a, b].map(|at| match self.steps(at).count() {
            0 => usize::MAX,
            steps => (steps - shared).div_ceil(2),
        })
    }

    fn by_place(&self, a: usize, b: usize) -> &'static str {
        let numa_nodes = self.devices[a].numa_node.zip(self.devices[b].numa_node);
        match self.shared_steps(a, b) {
            0 if numa_nodes.is_some_and(|(a, b)| a == b) => "numa-node",
            0 => "system",
            1 => "host-bridge",
            _ if self.climbs(a, b).iter().all(|&links| links <= 1) => "pcie-switch",
            _ => "pcie-switches",
        }
    }

    fn shared_steps(&self, a: usize, b: usize) -> usize {
        self.steps(a).zip(self.steps(b)).take_while(|(a, b)| a == b).count()
    }

    fn steps(&self, at: usize) -> impl Iterator<Item = &'a str> {
        match self.devices[at].attributes.get("pci-path") {
            Some(Value::Text(path)) => path.split_terminator('/'),
            _ => "".split_terminator('/'),
        }
    }
}

impl Link {
    /// What a vendor's link should carry, in megabytes a second.
    pub(super) fn claimed(&self) -> u32 {
        let stated = self.bandwidth.filter(|&megabytes| megabytes > 0);
        stated.unwrap_or(self.count.saturating_mul(ONE_LINK))
    }
}
