//! The devices as kubelet knows them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hostler_core::{Inventory, Lease, WHOLE};
use hostler_engine::NodeState;

use crate::config::{Config, MANAGER, Partitions};
use crate::leases::units_of;

const SHARED: &str = ".shared";
/// Between a device's id and the number of a replica.
const REPLICA: &str = "::";

pub struct Catalog {
    pub inventory: Arc<Inventory>,
    /// Keyed by position in the inventory.
    pub entries: BTreeMap<usize, Entry>,
}

pub struct Entry {
    /// The resource that pods ask for.
    pub resource: String,
    /// The resource without the suffix `.shared`.
    pub plain_resource: String,
    pub replicas: u32,
}

/// Some units of one resource, and the shares of devices that they stand for.
pub struct Claim {
    /// The units, spelled as a lease stores them.
    pub units: BTreeSet<String>,
    /// The thousandths of each device, by position.
    pub shares: BTreeMap<usize, u32>,
}

/// A unit includes its resource, since one id may be under two while the configuration changes.
pub fn unit(resource: &str, id: &str) -> String {
    format!("{resource}={id}")
}

pub fn units<'a>(resource: &str, ids: impl IntoIterator<Item = &'a String>) -> BTreeSet<String> {
    ids.into_iter().map(|id| unit(resource, id)).collect()
}

impl Catalog {
    /// Without a configuration, nothing is on offer.
    pub fn new(inventory: Arc<Inventory>, config: Option<&Config>) -> Self {
        let entries = config.map(|config| entries(&inventory, config)).unwrap_or_default();
        Self { inventory, entries }
    }

    pub fn ids(&self, position: usize) -> Vec<String> {
        let id = &self.inventory.devices()[position].id;
        match self.entries.get(&position).map_or(0, |entry| entry.replicas) {
            1 => vec![id.to_string()],
            replicas => (0..replicas).map(|number| format!("{id}{REPLICA}{number}")).collect(),
        }
    }

    /// Whether the id is one of the device's [`ids`](Self::ids).
    pub fn lists(&self, position: usize, id: &str) -> bool {
        let rest = id.strip_prefix(self.inventory.devices()[position].id.as_str());
        match self.entries.get(&position).map_or(0, |entry| entry.replicas) {
            1 => rest == Some(""),
            replicas => rest.and_then(|it| it.strip_prefix(REPLICA)).is_some_and(|text| {
                text.parse()
                    .is_ok_and(|number: u32| number < replicas && number.to_string() == text)
            }),
        }
    }

    /// Returns the device's position, and whether the id is a replica's. The device need not be on
    /// offer: another device plugin may have handed it out by its PCI address.
    pub fn locate(&self, resource: &str, id: &str) -> Option<(usize, bool)> {
        let position = |id: &str| self.inventory.position(&id.parse().ok()?);
        let by_address = || {
            let all = self.inventory.at_address(id).into_iter();
            let mut own = all.filter(|&at| self.inventory.devices()[at].resource == resource);
            if let (Some(only), None) = (own.next(), own.next()) { Some(only) } else { None }
        };
        let replica = || Some((position(id.rsplit_once(REPLICA)?.0)?, true));
        position(id).or_else(by_address).map(|at| (at, false)).or_else(replica)
    }

    /// Ids that stand for no device here count for nothing.
    pub fn claim<'a>(&self, resource: &str, ids: impl IntoIterator<Item = &'a String>) -> Claim {
        let mut claim = Claim { units: BTreeSet::new(), shares: BTreeMap::new() };
        for id in ids {
            let is_new = claim.units.insert(unit(resource, id));
            if is_new && let Some((at, is_replica)) = self.locate(resource, id) {
                let replicas = self.entries.get(&at).map_or(1, |entry| entry.replicas);
                let part = if is_replica { WHOLE / replicas.max(2) } else { WHOLE };
                let share = claim.shares.entry(at).or_default();
                *share = WHOLE.min(*share + part);
            }
        }
        claim
    }

    /// A lease on a device that kubelet does not count against the units on offer: a person's, or a
    /// pod's from before the device was partitioned, replicated or renamed.
    pub fn unknown_holder<'a>(&self, state: &'a NodeState, position: usize) -> Option<&'a Lease> {
        let Entry { resource, replicas, .. } = self.entries.get(&position)?;
        let whole = unit(resource, self.inventory.devices()[position].id.as_str());
        let stem = format!("{whole}{REPLICA}");
        let is_counted = |units: &BTreeSet<String>| {
            let mut numbers = units.range(stem.clone()..).map_while(|it| it.strip_prefix(&stem));
            match *replicas {
                1 => units.contains(&whole),
                _ => numbers.any(|it| it.parse().is_ok_and(|number: u32| number < *replicas)),
            }
        };
        let mut holders = state.ledger().holders(position).filter_map(|id| state.ledger().get(id));
        holders.find(|lease| !is_counted(units_of(lease)))
    }
}

fn entries(inventory: &Inventory, config: &Config) -> BTreeMap<usize, Entry> {
    let devices = inventory.devices();
    let mut counts = Vec::from_iter(
        config.replicas.iter().map(|(name, &count)| (inventory.with_partitions(Some(name)), count)),
    );
    // The name that matches fewer devices wins.
    counts.sort_by_key(|(named, _)| Reverse(named.len()));
    let counts = BTreeMap::from_iter(
        counts.iter().flat_map(|(named, count)| named.iter().map(|&at| (at, *count))),
    );
    let cards = BTreeSet::from_iter(devices.iter().filter_map(|device| device.parent.as_ref()));
    let offered =
        |at: &usize| inventory.owner(*at) == Some(MANAGER) && !cards.contains(&devices[*at].id);
    let entry = |at: usize| {
        let device = &devices[at];
        let card =
            if config.partitions == Partitions::Single { device.parent.as_ref() } else { None };
        let plain_resource =
            card.and_then(|id| inventory.get(id)).unwrap_or(device).resource.clone();
        // A device that is prepared for each lease cannot be shared.
        let replicas =
            if device.steps.prepare { 1 } else { counts.get(&at).map_or(1, |&count| count) };
        let suffix = if replicas > 1 && config.rename_shared { SHARED } else { "" };
        (at, Entry { resource: plain_resource.clone() + suffix, plain_resource, replicas })
    };
    (0..devices.len()).filter(offered).map(entry).collect()
}
