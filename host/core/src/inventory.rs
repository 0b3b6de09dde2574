//! Every device of the node, joined from what each plugin found.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::{Device, DeviceId, DeviceNode, DeviceNumber, and_list};

/// The fields are documented in `wit/types.wit`. `a` and `b` are positions in the device list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub a: usize,
    pub b: usize,
    pub kind: String,
    pub count: u32,
    pub bandwidth: Option<u32>,
}

/// One plugin's checked answer: ids are unique, and links stay within its devices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    pub devices: Vec<Device>,
    pub links: Vec<Link>,
    pub notes: Vec<String>,
}

/// No two devices that it offers overlap, whatever the plugins claimed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    devices: Vec<Device>,
    /// The plugin that found each device.
    plugins: Vec<String>,
    links: Vec<Link>,
    positions: HashMap<DeviceId, usize>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnknownDevice {
    #[error("no device has the id, index or PCI address {0:?}; `hostler devices` lists them")]
    Missing(String),
    #[error("{name:?} could be {matches}; name one by its id")]
    Ambiguous { name: String, matches: String },
}

impl Inventory {
    /// Joins the findings of plugins. Where two claim one device, the earlier keeps it.
    pub fn join<'a>(found: impl IntoIterator<Item = (&'a str, &'a Findings)>) -> Self {
        let mut inventory = Self::default();
        for (plugin, findings) in found {
            let first = inventory.devices.len();
            for device in &findings.devices {
                inventory.add(plugin, device.clone());
            }
            let moved = |link: &Link| Link { a: link.a + first, b: link.b + first, ..link.clone() };
            inventory.links.extend(findings.links.iter().map(moved));
        }
        inventory.withhold_parents();
        inventory.withhold_rivals();
        inventory
    }

    fn add(&mut self, plugin: &str, mut device: Device) {
        match self.positions.get(&device.id) {
            Some(&first) => {
                device.withheld = Some(format!("plugin {} lists the same id", self.plugins[first]));
            }
            None => drop(self.positions.insert(device.id.clone(), self.devices.len())),
        }
        self.devices.push(device);
        self.plugins.push(plugin.to_owned());
    }

    fn withhold_parents(&mut self) {
        let mut partitions: BTreeMap<usize, usize> = BTreeMap::new();
        for (device, plugin) in self.devices.iter().zip(&self.plugins) {
            let parent = device.parent.as_ref().and_then(|id| self.position(id));
            // A plugin has no say over the devices of another.
            if let Some(parent) = parent.filter(|&parent| self.plugins[parent] == *plugin) {
                *partitions.entry(parent).or_default() += 1;
            }
        }
        for (parent, count) in partitions {
            let reason = || format!("its {count} partitions are leased in its place");
            self.devices[parent].withheld.get_or_insert_with(reason);
        }
    }

    fn withhold_rivals(&mut self) {
        for later in 0..self.devices.len() {
            let device = &self.devices[later];
            let rival = (0..later).find(|&earlier| {
                let other = &self.devices[earlier];
                // A sick device must not come back as another plugin's healthy one.
                (other.withheld.is_none() || self.plugins[earlier] != self.plugins[later])
                    && nodes_clash(&other.nodes, &device.nodes)
            });
            if let Some(rival) = rival {
                let (label, plugin) = (self.devices[rival].label(), &self.plugins[rival]);
                let reason = format!("{label} of plugin {plugin} has the same device node");
                self.devices[later].withheld.get_or_insert(reason);
            }
        }
    }

    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub fn links(&self) -> &[Link] {
        &self.links
    }

    pub fn position(&self, id: &DeviceId) -> Option<usize> {
        self.positions.get(id).copied()
    }

    pub fn get(&self, id: &DeviceId) -> Option<&Device> {
        self.position(id).map(|position| &self.devices[position])
    }

    /// The plugin that found the device at a position.
    pub fn plugin(&self, position: usize) -> &str {
        &self.plugins[position]
    }

    /// The nodes that a job needs a lease for, those of withheld devices included.
    pub fn guarded(&self) -> BTreeSet<DeviceNumber> {
        let nodes = self.devices.iter().flat_map(|device| &device.nodes);
        nodes.filter_map(DeviceNode::guarded).collect()
    }

    /// Finds a device by what a person typed: its id, its PCI address, or its index, which may
    /// follow a class or resource and a colon.
    pub fn find(&self, name: &str) -> Result<&Device, UnknownDevice> {
        if let Some(device) = name.parse().ok().and_then(|id| self.get(&id)) {
            return Ok(device);
        }
        let address = pci_address(name);
        let (key, index) = name.rsplit_once(':').map_or((None, name), |(k, i)| (Some(k), i));
        let named = |device: &&Device| match address {
            Some(_) => device.pci.as_deref().and_then(pci_address) == address,
            None => index.parse() == Ok(device.index) && key.is_none_or(|k| device.answers_to(k)),
        };
        let mut matches: Vec<&Device> = self.devices.iter().filter(named).collect();
        // A bare index means a GPU, as it does in every GPU tool.
        if address.is_none() && matches.iter().any(|device| device.class == "gpu") {
            matches.retain(|device| device.class == "gpu");
        }
        match matches[..] {
            [device] => Ok(device),
            [] => Err(UnknownDevice::Missing(name.to_owned())),
            _ => {
                let matches = and_list(matches.iter().map(|device| &device.id));
                Err(UnknownDevice::Ambiguous { name: name.to_owned(), matches })
            }
        }
    }
}

pub(crate) fn nodes_clash(ours: &[DeviceNode], theirs: &[DeviceNode]) -> bool {
    ours.iter().any(|node| theirs.iter().any(|other| node.clashes_with(other)))
}

/// Reads an address as sysfs, `lspci` or a vendor's tool prints it: they differ in the domain.
fn pci_address(text: &str) -> Option<[u32; 4]> {
    let hex = |digits: &str| u32::from_str_radix(digits, 16).ok();
    let (rest, function) = text.rsplit_once('.')?;
    let (rest, slot) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.rsplit_once(':').unwrap_or(("0", rest));
    Some([hex(domain)?, hex(bus)?, hex(slot)?, hex(function)?])
}
