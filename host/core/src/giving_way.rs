//! Lets a bundled plugin give way to what the operator has set up for the same devices.

use std::borrow::Cow;
use std::collections::BTreeSet;

use crate::inventory::nodes_clash;
use crate::{Device, Findings, Link};

impl Findings {
    /// These findings without each resource that `others` provide, or of which they list a device,
    /// or of which a device `is_spoken_for`.
    ///
    /// A resource goes as a whole, because its plugin's variables would otherwise reach the jobs
    /// that have the operator's devices.
    pub fn giving_way_to(
        &self,
        others: &[&Findings],
        is_spoken_for: impl Fn(&Device) -> bool,
    ) -> Cow<'_, Self> {
        let is_taken = |device: &&Device| {
            let overlaps = |other: &Device| {
                other.id == device.id
                    || other.resource == device.resource
                    || other.pci.is_some() && other.pci == device.pci
                    || nodes_clash(&other.nodes, &device.nodes)
            };
            is_spoken_for(device) || others.iter().flat_map(|it| &it.devices).any(overlaps)
        };
        let taken =
            BTreeSet::from_iter(self.devices.iter().filter(is_taken).map(|it| &it.resource));
        if taken.is_empty() {
            return Cow::Borrowed(self);
        }

        let mut rest = Self::default();
        let mut positions = Vec::new();
        for device in &self.devices {
            let stays = !taken.contains(&device.resource);
            positions.push(stays.then_some(rest.devices.len()));
            rest.devices.extend(stays.then(|| device.clone()));
        }
        let moved = |link: &Link| {
            Some(Link { a: positions[link.a]?, b: positions[link.b]?, ..link.clone() })
        };
        rest.links = self.links.iter().filter_map(moved).collect();
        if !rest.devices.is_empty() {
            // A denied node does not say which device it reaches.
            let theirs = BTreeSet::from_iter(others.iter().flat_map(|it| it.guarded()));
            rest.denied = self.denied.difference(&theirs).copied().collect();
        }
        Cow::Owned(rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(devices: &[(&str, &str, u8)]) -> Findings {
        let device = |(index, &(id, resource, bus)): (u32, &(&str, &str, u8))| Device {
            pci: Some(format!("0000:{bus:02x}:00.0")),
            ..Device::new(id.parse().unwrap(), index, resource, "card")
        };
        Findings { devices: (0..).zip(devices).map(device).collect(), ..Default::default() }
    }

    #[test]
    fn a_resource_gives_way_as_a_whole_and_the_rest_keeps_its_links() {
        let mut bundled =
            found(&[("a", "x/a", 1), ("b", "x/a", 2), ("c", "x/c", 3), ("d", "x/c", 4)]);
        let link = |a, b| Link { a, b, kind: "wire".into(), count: 1, bandwidth: None };
        bundled.links = vec![link(0, 1), link(1, 2), link(2, 3)];
        let by_address = found(&[("mine", "site/card", 2)]);
        let by_resource = found(&[("mine", "x/a", 9)]);
        for rest in [
            bundled.giving_way_to(&[&by_address], |_| false),
            bundled.giving_way_to(&[&by_resource], |_| false),
            bundled.giving_way_to(&[], |device| device.index == 0),
        ] {
            assert_eq!(rest.devices, bundled.devices[2..]);
            assert_eq!(rest.links, [link(0, 1)]);
        }
        let elsewhere = found(&[("mine", "site/card", 9)]);
        assert_eq!(*bundled.giving_way_to(&[&elsewhere], |_| false), bundled);
    }
}
