//! Finds the devices that could be the same hardware as another, without looking at all of them.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::{Device, DeviceId, DeviceNode, DeviceNumber, Scope};

/// Positions in the inventory.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Overlaps {
    by_parent: HashMap<DeviceId, Vec<usize>>,
    by_number: HashMap<DeviceNumber, Claimants>,
    by_path: HashMap<PathBuf, Claimants>,
}

/// The devices that have one node.
#[derive(Clone, Debug, Default, PartialEq)]
struct Claimants {
    exclusive: Vec<usize>,
    others: Vec<usize>,
}

impl Overlaps {
    pub fn of(devices: &[Device]) -> Self {
        let mut all = Self::default();
        for (at, device) in devices.iter().enumerate() {
            if let Some(parent) = &device.parent {
                all.by_parent.entry(parent.clone()).or_default().push(at);
            }
            for node in &device.nodes {
                let by_number = node.number.map(|number| all.by_number.entry(number).or_default());
                let by_path = all.by_path.entry(node.path.clone()).or_default();
                for Claimants { exclusive, others } in by_number.into_iter().chain([by_path]) {
                    if node.scope == Scope::Exclusive { exclusive } else { others }.push(at);
                }
            }
        }
        all
    }

    /// The partitions of a card, whether or not the card itself is listed.
    pub fn parts_of(&self, card: &DeviceId) -> &[usize] {
        self.by_parent.get(card).map_or(&[], Vec::as_slice)
    }

    /// Includes every device that has a node which clashes with one of these. It may repeat them, and
    /// may include others.
    pub fn near<'a>(&'a self, nodes: &'a [DeviceNode]) -> impl Iterator<Item = usize> {
        nodes.iter().flat_map(|node| {
            let by_number = node.number.and_then(|number| self.by_number.get(&number));
            by_number.into_iter().chain(self.by_path.get(&node.path)).flat_map(|claimants| {
                let others =
                    if node.scope == Scope::Exclusive { &claimants.others[..] } else { &[] };
                claimants.exclusive.iter().chain(others).copied()
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::nodes_clash;

    #[test]
    fn every_clash_is_found_and_a_shared_node_alone_brings_no_device() {
        let mut devices = Vec::new();
        for path in ["/dev/a", "/dev/b"] {
            for minor in [None, Some(0), Some(1)] {
                for scope in [Scope::Exclusive, Scope::Shared, Scope::Control] {
                    let number = minor.map(|minor| DeviceNumber { major: 1, minor });
                    let node = DeviceNode { path: path.into(), claim: path.into(), scope, number };
                    let device =
                        Device::new("card".parse().unwrap(), 0, "example.com/card", "card");
                    devices.push(Device { nodes: vec![node], ..device });
                }
            }
        }
        let overlaps = Overlaps::of(&devices);
        for one in &devices {
            for (at, other) in devices.iter().enumerate() {
                let is_near = overlaps.near(&one.nodes).any(|near| near == at);
                assert!(is_near || !nodes_clash(&one.nodes, &other.nodes));
                let is_exclusive = |it: &Device| it.nodes[0].scope == Scope::Exclusive;
                assert!(!is_near || is_exclusive(one) || is_exclusive(other));
            }
        }
    }
}
