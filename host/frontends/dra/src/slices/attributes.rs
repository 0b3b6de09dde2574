//! Describes a device in the attributes and capacity that a claim can select by.

use std::collections::BTreeMap;

use hostler_core::{Device, Inventory, PciAddress, Value};
use k8s_openapi::api::resource::v1::{self as resource, DeviceAttribute, DeviceCapacity};

use crate::{names, quantity};

/// The API's limits. Of its 32 entries for each device, one is kept for the capacity.
const MOST_ATTRIBUTES: usize = 31;
const LONGEST_NAME: usize = 32;
const LONGEST_TEXT: usize = 64;

/// The kinds of link that are only a path over PCIe.
const PCIE_PATHS: [&str; 6] =
    ["same-board", "pcie-switch", "pcie-switches", "host-bridge", "numa-node", "system"];
/// The plugins' attributes that are published in another form, or are only for the host.
const UNPUBLISHED: [&str; 4] = ["memory", "memory-reserved", "pci-path", "denied-nodes"];
const UNPUBLISHED_PREFIXES: [&str; 2] = ["advice.", "node-label."];

pub struct Describer<'a> {
    inventory: &'a Inventory,
    /// For each device on a vendor's fabric, the first of the devices that it can reach there.
    link_groups: BTreeMap<usize, usize>,
}

impl<'a> Describer<'a> {
    pub fn new(inventory: &'a Inventory) -> Self {
        let mut link_groups = BTreeMap::new();
        for link in inventory.links().iter().filter(|it| !PCIE_PATHS.contains(&it.kind.as_str())) {
            let [a, b] = [link.a, link.b].map(|at| *link_groups.entry(at).or_insert(at));
            link_groups.values_mut().filter(|it| **it == a.max(b)).for_each(|it| *it = a.min(b));
        }
        Self { inventory, link_groups }
    }

    /// Describes the device at a position.
    pub fn device(&self, at: usize) -> resource::Device {
        let device = &self.inventory.devices()[at];
        let group = self.link_groups.get(&at).map(|&first| &self.inventory.devices()[first].id);
        let own = [
            ("id", Some(text(device.id.as_str()))),
            ("index", Some(integer(device.index.into()))),
            ("linkGroup", group.map(|id| text(&names::device(id)))),
        ];
        self.describe(names::device(&device.id), at, device, own)
    }

    /// Describes a partition that the card at a position could have. `part` stands for it.
    pub fn partition(
        &self,
        name: String,
        at: usize,
        part: &Device,
        profile: &str,
    ) -> resource::Device {
        // The card's own id, index and link group do not hold for a part.
        let own =
            [("profile", Some(text(profile))), ("id", None), ("index", None), ("linkGroup", None)];
        self.describe(name, at, part, own)
    }

    fn describe(
        &self,
        name: String,
        at: usize,
        device: &Device,
        own: impl IntoIterator<Item = (&'static str, Option<DeviceAttribute>)>,
    ) -> resource::Device {
        let address = device.pci.as_deref().and_then(PciAddress::parse);
        let common = [
            ("resource", Some(text(&device.resource))),
            ("class", Some(text(&device.class))),
            ("model", Some(text(&device.model))),
            ("plugin", Some(text(self.inventory.plugin(at)))),
            ("parent", device.parent.as_ref().map(|id| text(id.as_str()))),
            ("numaNode", device.numa_node.map(|node| integer(node.into()))),
            ("memoryMiB", device.memory().map(|bytes| integer((bytes >> 20) as i64))),
            ("resource.kubernetes.io/pciBusID", address.map(|it| text(&it.to_string()))),
            ("resource.kubernetes.io/pcieRoot", self.pcie_root(device).map(text)),
        ];
        let fixed = BTreeMap::from_iter(common.into_iter().chain(own));
        let present =
            fixed.iter().filter_map(|(name, value)| Some((name.to_string(), value.clone()?)));
        let mut attributes = BTreeMap::from_iter(present);

        let labels = self.inventory.labels(at).iter();
        let labels = labels.map(|(name, value)| (name, Value::Text(value.clone())));
        let of_plugin = device.attributes.iter().filter(|(name, _)| is_published(name));
        for (name, value) in labels.chain(of_plugin.map(|(name, value)| (name, value.clone()))) {
            if attributes.len() < MOST_ATTRIBUTES
                && let (Some(name), Some(value)) = (identifier(name), typed(&value))
                && !fixed.contains_key(name.as_str())
            {
                attributes.entry(name).or_insert(value);
            }
        }
        let capacity = device.memory().map(|bytes| {
            let memory =
                DeviceCapacity { value: quantity::from_number(bytes), request_policy: None };
            [("memory".into(), memory)].into()
        });
        resource::Device { name, attributes: Some(attributes), capacity, ..Default::default() }
    }

    /// Like `pci0000:00`. A partition is where its card is.
    fn pcie_root(&self, device: &'a Device) -> Option<&'a str> {
        let card = device.parent.as_ref().and_then(|id| self.inventory.get(id));
        [device].into_iter().chain(card).find_map(|it| match it.attributes.get("pci-path")? {
            Value::Text(path) => {
                path.split('/').find(|it| it.starts_with("pci") && it.contains(':'))
            }
            _ => None,
        })
    }
}

fn is_published(name: &str) -> bool {
    !UNPUBLISHED.contains(&name) && !UNPUBLISHED_PREFIXES.iter().any(|it| name.starts_with(it))
}

/// Turns `driver-version` into `driverVersion`, since an attribute's name is a C identifier.
fn identifier(name: &str) -> Option<String> {
    let mut identifier = String::new();
    for word in name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty()) {
        let (first, rest) = word.split_at(usize::from(!identifier.is_empty()));
        identifier.extend([&first.to_ascii_uppercase(), rest]);
    }
    let is_valid = identifier.starts_with(|c: char| c.is_ascii_alphabetic());
    (is_valid && identifier.len() <= LONGEST_NAME).then_some(identifier)
}

/// A text that is too long is left out, because a part of a list or a path would mislead.
fn typed(value: &Value) -> Option<DeviceAttribute> {
    let whole = |value: &str| (value.len() <= LONGEST_TEXT).then(|| text(value));
    match value {
        Value::Flag(flag) => Some(DeviceAttribute { bool: Some(*flag), ..Default::default() }),
        Value::Integer(number) => Some(integer(*number)),
        Value::Real(number) => whole(&number.to_string()),
        Value::Text(value) => whole(value),
    }
}

fn text(value: &str) -> DeviceAttribute {
    let start = &value[..value.floor_char_boundary(LONGEST_TEXT)];
    DeviceAttribute { string: Some(start.into()), ..Default::default() }
}

fn integer(number: i64) -> DeviceAttribute {
    DeviceAttribute { int: Some(number), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use hostler_core::{Findings, Link};

    use super::*;

    fn described(devices: Vec<Device>, links: Vec<Link>) -> Vec<BTreeMap<String, DeviceAttribute>> {
        let inventory =
            Inventory::join([("acme", &Findings { devices, links, ..Default::default() })]);
        let describer = Describer::new(&inventory);
        (0..inventory.devices().len()).map(|at| describer.device(at).attributes.unwrap()).collect()
    }

    fn gpu(index: u32) -> Device {
        Device::new(format!("g{index}").parse().unwrap(), index, "acme.com/gpu", "gpu")
    }

    #[test]
    fn whatever_a_plugin_says_stays_within_the_limits() {
        let mut device = Device { model: "é".repeat(64), ..gpu(0) };
        let odd = ["9lives", "--", "class", "parent", &"a".repeat(33)].map(String::from);
        let names = odd.into_iter().chain((0..60).map(|n| format!("fact-{n}")));
        device.attributes.extend(names.map(|name| (name, Value::Flag(true))));
        device.attributes.insert("cpus".into(), Value::Text("1,".repeat(40)));
        let attributes = described(vec![device], Vec::new()).remove(0);
        assert_eq!(attributes.len(), MOST_ATTRIBUTES);
        assert_eq!(
            [&attributes["class"], &attributes["model"]],
            [&text("gpu"), &text(&"é".repeat(32))]
        );
        let others = attributes.keys().filter(|name| !name.starts_with("fact"));
        assert_eq!(Vec::from_iter(others), ["class", "id", "index", "model", "plugin", "resource"]);
    }

    #[test]
    fn link_group_spans_a_fabric_and_no_pcie_path() {
        let link = |(a, b, kind): (_, _, &str)| Link {
            a,
            b,
            kind: kind.into(),
            count: 1,
            bandwidth: None,
        };
        let links = [
            (2, 3, "xgmi"),
            (0, 1, "xgmi"),
            (1, 3, "xgmi"),
            (4, 5, "xgmi"),
            (0, 4, "system"),
            (5, 6, "system"),
        ];
        let all = described((0..7).map(gpu).collect(), links.map(link).into());
        let groups = Vec::from_iter(all.iter().map(|it| it.get("linkGroup")));
        assert!(groups[..4].iter().all(|it| *it == groups[0]) && groups[4] == groups[5]);
        assert!(groups[0] != groups[4] && groups[4].is_some() && groups[6].is_none());
    }
}
