//! Places a job on devices that share the least, for the most bandwidth from the host.
//!
//! What copies from host memory compete for is a tree: a card's slot, the uplink of its PCIe
//! switch, the host bridge, the NUMA node's memory. On a tree, taking the least crowded device
//! again and again gives the least crowded set.

#[cfg(test)]
mod tests;

use hostler_fabric::{Fabric, Offered, Pcie, Pick, Pool, Route, WHOLE};
use hostler_sdk::placement::{Choice, Placement, Request};
use hostler_sdk::{Result, Topology};

hostler_sdk::manifest!(
    r#"
name = "spread"
version = "0.1.0"
description = "Places jobs on devices that share the least"
options = []
"#
);
hostler_sdk::export_placement!(Policy);

pub struct Policy {
    fabric: Fabric,
}

/// Whom a device on some card would compete with, the worst first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Crowd {
    /// The job's own devices on the card.
    siblings: u32,
    /// The thousandths of the card's devices that others have.
    taken: u32,
    /// What its own way to the host lacks.
    slowness: u32,
    /// The job's other cards, weighted by [`contention`].
    own: u64,
    /// Cards that others use, likewise.
    others: u64,
}

impl Placement for Policy {
    fn new(topology: Topology) -> Self {
        Self { fabric: Fabric::new(topology) }
    }

    fn place(&mut self, request: &Request) -> Result<Choice> {
        hostler_fabric::place(&self.fabric, request, |pool, _| self.choose(pool))
    }
}

impl Policy {
    fn choose(&self, pool: &Pool) -> Pick {
        let mut crowds = self.crowds(pool);
        let mut cards = Vec::with_capacity(pool.count());
        let mut take = |crowds: &mut [Crowd], taken: &Offered| {
            crowds[taken.card].siblings += 1;
            for (crowd, &route) in crowds.iter_mut().zip(self.fabric.routes(taken.card)) {
                crowd.own += contention(route);
            }
            cards.push(taken.card);
        };
        pool.fixed.iter().for_each(|fixed| take(&mut crowds, fixed));

        let (mut open, mut devices) = (pool.open.clone(), Vec::with_capacity(pool.count()));
        for _ in 0..pool.need {
            let rank = |&at: &usize| (crowds[open[at].card], WHOLE.saturating_sub(open[at].free));
            let next = open.remove((0..open.len()).min_by_key(rank).unwrap_or_default());
            take(&mut crowds, &next);
            devices.push(next.device);
        }
        Pick { devices, why: self.explain(pool, cards) }
    }

    /// By card. A device of the resource that was not offered is taken to be busy.
    fn crowds(&self, pool: &Pool) -> Vec<Crowd> {
        let (fabric, devices) = (&self.fabric, self.fabric.devices());
        let mut taken = vec![WHOLE; devices.len()];
        pool.offered.iter().for_each(|each| taken[each.device] = WHOLE.saturating_sub(each.free));
        let resource = &devices[pool.offered[0].device].resource;
        let mut crowds = vec![Crowd::default(); fabric.card_count()];
        for ((device, &card), taken) in devices.iter().zip(fabric.cards()).zip(taken) {
            if taken > 0 && device.withheld.is_none() && device.resource == *resource {
                crowds[card].taken += taken;
            }
        }
        for card in 0..crowds.len() {
            crowds[card].slowness = fabric.slowness(card);
            if crowds[card].taken > 0 {
                for (crowd, &route) in crowds.iter_mut().zip(fabric.routes(card)) {
                    crowd.others += contention(route);
                }
            }
        }
        crowds
    }

    fn explain(&self, pool: &Pool, mut cards: Vec<usize>) -> String {
        if pool.count() == 1 {
            let why = if pool.is_share {
                "has the most room"
            } else {
                "shares the least with other jobs"
            };
            return format!(" {why}");
        }
        if pool.offered.len() == pool.count() {
            return " are the only ones free".into();
        }
        cards.sort_unstable();
        cards.dedup();
        match cards.len() {
            1 => return " are on the only card that can be had".into(),
            spread if spread < pool.count() => return format!(" are spread over {spread} cards"),
            _ => {}
        }
        let nearest_before = |at: usize| {
            let routes = self.fabric.routes(cards[at]);
            cards[..at].iter().map(|&card| shared(routes[card])).max().flatten()
        };
        let apart = match (1..cards.len()).map(nearest_before).max().flatten() {
            None => return " are separate cards, and nothing says where they sit".into(),
            Some(Pcie::System) => "only the link between CPUs joins them",
            Some(Pcie::NumaNode) => "no two share a PCIe host bridge",
            Some(Pcie::HostBridge) => "no two share a PCIe switch",
            Some(Pcie::Switches | Pcie::Switch) => "some have to share a PCIe switch",
            Some(Pcie::SameBoard) => "some have to share a board",
        };
        format!(" are as far apart as can be had: {apart}")
    }
}

/// Sharing a narrower way outweighs sharing the next wider one with up to 31 cards.
fn contention(route: Route) -> u64 {
    (1 << (5 * shared(route).unwrap_or(Pcie::System) as u32)) - 1
}

/// The narrowest way that two cards share. A driver may say `system` of two in one NUMA node.
fn shared(route: Route) -> Option<Pcie> {
    route.pcie.max(route.same_numa.then_some(Pcie::NumaNode))
}
