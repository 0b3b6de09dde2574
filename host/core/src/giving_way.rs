//! Lets a bundled plugin give way to what the operator has set up for the same devices.

use std::borrow::Cow;
use std::collections::BTreeSet;

use crate::inventory::nodes_clash;
use crate::{Device, Findings, Inventory, Link, and_list};

fn is_same_hardware(a: &Device, b: &Device) -> bool {
    a.id == b.id || a.pci.is_some() && a.pci == b.pci || nodes_clash(&a.nodes, &b.nodes)
}

fn displaces(other: &Device, device: &Device) -> bool {
    other.resource == device.resource || is_same_hardware(other, device)
}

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
            let mut theirs = others.iter().flat_map(|it| &it.devices);
            is_spoken_for(device) || theirs.any(|other| displaces(other, device))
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
        if rest.devices.iter().any(|device| device.attributes.contains_key("denied-nodes")) {
            // A denied node does not say which device it reaches.
            let theirs = BTreeSet::from_iter(others.iter().flat_map(|it| it.guarded()));
            rest.denied = self.denied.difference(&theirs).copied().collect();
        }
        Cow::Owned(rest)
    }

    /// A note for each resource that `plugin`, which found these, has left to others.
    pub fn notes_on_giving_way(&self, plugin: &str, inventory: &Inventory) -> Vec<String> {
        let listed = inventory.devices().iter().enumerate();
        let others = Vec::from_iter(listed.filter(|&(at, _)| inventory.plugin(at) != plugin));
        let note = |resource: &String| {
            let own = || self.devices.iter().filter(|device| device.resource == *resource);
            let takers = others.iter().filter(|(_, other)| own().any(|it| displaces(other, it)));
            let takers = BTreeSet::from_iter(takers.map(|&(at, _)| inventory.plugin(at)));
            if takers.is_empty() {
                return None;
            }
            let note = format!("it leaves the devices of {resource} to {}", and_list(takers));
            let is_listed = |it: &Device| others.iter().any(|other| is_same_hardware(other.1, it));
            let unlisted = Vec::from_iter(own().filter(|it| !is_listed(it)).map(|it| &it.id));
            Some(match unlisted.is_empty() {
                true => note,
                false => format!("{note}, and so no plugin lists {}", and_list(unlisted)),
            })
        };
        let left = self.devices.iter().filter(|device| {
            inventory.position(&device.id).is_none_or(|at| inventory.plugin(at) != plugin)
        });
        let resources = BTreeSet::from_iter(left.map(|device| &device.resource));
        resources.into_iter().filter_map(note).collect()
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

    #[test]
    fn the_denied_nodes_of_a_resource_go_with_it() {
        let mut bundled = found(&[("card", "x/gpu", 1), ("integrated", "x/igpu", 2)]);
        let nodes = crate::Value::Text("/dev/mei1".into());
        bundled.devices[0].attributes.insert("denied-nodes".into(), nodes);
        bundled.denied.insert(crate::DeviceNumber { major: 240, minor: 1 });
        assert!(bundled.giving_way_to(&[], |device| device.index == 0).denied.is_empty());
        assert_eq!(bundled.giving_way_to(&[], |device| device.index == 1).denied, bundled.denied);
    }

    #[test]
    fn a_note_names_who_has_the_resource_and_the_devices_that_nobody_lists() {
        let bundled = found(&[("a", "x/a", 1), ("b", "x/a", 2), ("c", "x/c", 3)]);
        let notes = |theirs: Findings| {
            let rest = bundled.giving_way_to(&[&theirs], |_| false);
            bundled.notes_on_giving_way("x", &Inventory::join([("site", &theirs), ("x", &rest)]))
        };
        let left = "it leaves the devices of x/a to site";
        assert_eq!(notes(found(&[("m", "site/card", 1), ("n", "site/card", 2)])), [left]);
        let some = notes(found(&[("m", "site/card", 1)]));
        assert_eq!(some, [format!("{left}, and so no plugin lists b")]);
        assert!(notes(found(&[("m", "site/card", 9)])).is_empty());
    }
}
