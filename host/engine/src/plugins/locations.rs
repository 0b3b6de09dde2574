//! Recognises a device that a new version of its plugin lists under another id.
//!
//! While a plugin stays the same, a new id means a new device, as when a card is replaced. Once
//! the plugin has changed, the device is known by where it is.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use hostler_core::{Device, DeviceId, Scope};
use serde::{Deserialize, Serialize};

/// Where a device was last listed, and by which plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Location {
    pub plugin: String,
    fingerprint: String,
    pub boot: String,
    pub pci: Option<String>,
    /// The device's exclusive nodes, as the plugin claimed them.
    nodes: BTreeSet<PathBuf>,
    is_partition: bool,
    #[serde(default)]
    is_withheld: bool,
    /// The device is missing, but a later version has found other devices that were listed with it.
    #[serde(default)]
    is_missing_alone: bool,
    class: String,
    index: u32,
}

crate::store::stored_as_is!(Location);

pub type Locations = BTreeMap<DeviceId, Location>;

/// For each old id, the ids that its hardware has now.
pub type Renamings = BTreeMap<DeviceId, Vec<DeviceId>>;

/// The evidence that two locations are the same device, from the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Similarity {
    /// Only one of them is a partition.
    Card,
    Address,
    Index,
    Node,
}

impl Location {
    pub fn new(device: &Device, plugin: &str, fingerprint: &str, boot: &str) -> Self {
        let own = device.nodes.iter().filter(|node| node.scope == Scope::Exclusive);
        Self {
            plugin: plugin.into(),
            fingerprint: fingerprint.into(),
            boot: boot.into(),
            pci: device.pci.clone(),
            nodes: own.map(|node| node.claim.clone()).collect(),
            is_partition: device.parent.is_some(),
            is_withheld: device.withheld.is_some(),
            is_missing_alone: false,
            class: device.class.clone(),
            index: device.index,
        }
    }

    /// Whether a device that this location's plugin lists is the hardware that was here.
    pub fn matches(&self, device: &Device) -> bool {
        self.overlaps(&Self::new(device, &self.plugin, "", ""))
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.similarity(other).is_some()
    }

    fn similarity(&self, other: &Self) -> Option<Similarity> {
        let shares_node = !self.nodes.is_disjoint(&other.nodes);
        let same_index = (&self.class, self.index) == (&other.class, other.index);
        match self.pci.as_ref().zip(other.pci.as_ref()) {
            Some((ours, theirs)) if ours != theirs => None,
            _ if shares_node => Some(Similarity::Node),
            Some(_) if self.is_partition != other.is_partition => Some(Similarity::Card),
            Some(_) if same_index => Some(Similarity::Index),
            Some(_) => Some(Similarity::Address),
            // With no address and no nodes to compare, only the index identifies the device.
            None => {
                let lacks_nodes = self.nodes.is_empty() || other.nodes.is_empty();
                (self.plugin == other.plugin && same_index && lacks_nodes)
                    .then_some(Similarity::Index)
            }
        }
    }
}

/// Compares the `listed` devices with the `known` ones, and returns the updated locations.
pub fn follow(known: &Locations, mut listed: Locations) -> (Locations, Renamings) {
    // A card whose driver does not answer may be listed under a temporary id, and get its own back.
    // So a withheld device takes no other's place until it can be leased.
    let gone = Vec::from_iter(known.iter().filter(|(id, _)| !listed.contains_key(*id)));
    listed.retain(|id, new| {
        !new.is_withheld || known.contains_key(id) || !gone.iter().any(|(_, old)| old.overlaps(new))
    });
    // Cards may change slots while the machine is off, so after a boot the id is trusted instead.
    let is_unchanged = |id: &DeviceId| {
        known.get(id).zip(listed.get(id)).is_some_and(|(old, new)| {
            old.fingerprint == new.fingerprint || old.boot != new.boot || old.overlaps(new)
        })
    };
    let mut renamings = Renamings::new();
    for (id, old) in known.iter().filter(|(id, _)| !is_unchanged(id)) {
        let changed = listed
            .iter()
            .filter(|(id, new)| new.fingerprint != old.fingerprint && !is_unchanged(id));
        let similar =
            Vec::from_iter(changed.filter_map(|(id, new)| Some((id, old.similarity(new)?))));
        // A partition that has gone does not hand its faults to the whole card.
        let best = similar.iter().map(|(_, similarity)| *similarity).max();
        if let Some(best) = best.filter(|best| *best > Similarity::Card || !old.is_partition) {
            let successors = similar.iter().filter(|(_, similarity)| *similarity == best);
            renamings.insert(id.clone(), successors.map(|(id, _)| (*id).clone()).collect());
        }
    }
    // A device that is missing is remembered until another takes its place.
    let is_missing = |(id, old): &(&DeviceId, &Location)| {
        !listed.contains_key(*id) && !listed.values().any(|new| old.overlaps(new))
    };
    let missing = known.iter().filter(is_missing).map(|(id, old)| (id.clone(), old.clone()));
    let mut updated = Locations::from_iter(missing);
    let is_found_again = |(id, old): &(&DeviceId, &Location)| {
        let is_relisted = listed.get(*id).is_some_and(|new| new.fingerprint != old.fingerprint);
        is_relisted || renamings.contains_key(*id)
    };
    let continued =
        BTreeSet::from_iter(known.iter().filter(is_found_again).map(|(_, old)| &old.fingerprint));
    updated
        .values_mut()
        .for_each(|old| old.is_missing_alone |= continued.contains(&old.fingerprint));
    updated.extend(listed);
    (updated, renamings)
}

/// Lists the devices of each earlier version from which the version with `fingerprint` found none.
pub fn lost<'a>(
    known: &'a Locations,
    plugin: &str,
    fingerprint: &str,
) -> Vec<(&'a DeviceId, &'a Location)> {
    let is_lost = |old: &Location| {
        old.plugin == plugin && old.fingerprint != fingerprint && !old.is_missing_alone
    };
    known.iter().filter(|(_, old)| is_lost(old)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses devices such as `a@1` (id and address), or `a@1/2` for a partition with a node. A
    /// device whose id starts with `withheld` is withheld.
    fn listing(version: &str, boot: &str, devices: &str) -> Locations {
        let locate = |(index, text): (usize, &str)| {
            let (id, place) = text.split_once('@').unwrap();
            let device = Device::new(id.parse().unwrap(), index as u32, "acme.com/gpu", "gpu");
            let location = Location {
                pci: place.split('/').next().map(Into::into),
                nodes: BTreeSet::from_iter(place.contains('/').then(|| place.into())),
                is_partition: place.contains('/'),
                is_withheld: id.starts_with("withheld"),
                ..Location::new(&device, "acme", version, boot)
            };
            (device.id, location)
        };
        devices.split_whitespace().enumerate().map(locate).collect()
    }

    /// Returns the renamings after the last listing. A listing is a version, a boot and devices.
    fn renamed(listings: &[(&str, &str, &str)]) -> String {
        let (mut known, mut renamings) = (Locations::new(), Renamings::new());
        for (version, boot, devices) in listings {
            (known, renamings) = follow(&known, listing(version, boot, devices));
        }
        let pairs = renamings.iter().flat_map(|(old, new)| new.iter().map(move |new| (old, new)));
        Vec::from_iter(pairs.map(|(old, new)| format!("{old}>{new}"))).join(" ")
    }

    #[test]
    fn new_id_is_the_same_device_only_if_the_plugin_has_changed() {
        let before = ("1", "x", "a@1 b@2");
        assert_eq!(renamed(&[before, ("2", "x", "d@2 c@1")]), "a>c b>d");
        assert_eq!(renamed(&[before, ("2", "y", "a@1 d@2 e@3")]), "b>d");
        assert_eq!(renamed(&[before, ("1", "y", "a@1 d@2")]), "");
    }

    #[test]
    fn exchanged_ids_follow_the_address_within_a_boot_and_the_id_across_one() {
        let before = ("1", "x", "a@1 b@2");
        assert_eq!(renamed(&[before, ("2", "x", "b@1 a@2")]), "a>b b>a");
        assert_eq!(renamed(&[before, ("2", "y", "b@1 a@2")]), "");
    }

    #[test]
    fn missing_device_is_remembered_until_it_is_replaced() {
        let before = ("1", "x", "a@1");
        assert_eq!(renamed(&[before, ("1", "x", ""), ("2", "y", ""), ("2", "y", "c@1")]), "a>c");
        assert_eq!(renamed(&[before, ("1", "y", "b@1"), ("2", "y", "c@1")]), "b>c");
    }

    #[test]
    fn withheld_device_takes_no_place_until_it_can_be_leased() {
        let (before, withheld) = (("1", "x", "a@1"), ("2", "y", "withheld@1"));
        assert_eq!(renamed(&[before, withheld]), "");
        assert_eq!(renamed(&[before, withheld, ("2", "y", "a@1")]), "");
        assert_eq!(renamed(&[before, withheld, ("2", "y", "c@1")]), "a>c");
        assert_eq!(renamed(&[("1", "x", "withheld@1"), ("2", "x", "c@1")]), "withheld>c");
    }

    #[test]
    fn devices_are_lost_only_if_the_new_version_finds_none_of_them() {
        let lost_by = |devices| {
            let (known, _) = follow(&listing("1", "x", "a@1 b@2"), listing("2", "x", devices));
            lost(&known, "acme", "2").len()
        };
        assert_eq!(["", "q@3", "a@1", "c@1", "a@1 b@2"].map(lost_by), [2, 2, 0, 0, 0]);
    }

    #[test]
    fn partitions_are_told_apart_by_their_nodes() {
        let before = ("1", "x", "a@1 p@1/1 q@1/2");
        assert_eq!(renamed(&[before, ("2", "x", "s@1/2 r@1/1 c@1")]), "a>c p>r q>s");
        assert_eq!(renamed(&[before, ("2", "x", "c@1")]), "a>c");
        assert_eq!(renamed(&[("1", "x", "a@1"), ("2", "x", "r@1/1 s@1/2")]), "a>r a>s");
    }
}
