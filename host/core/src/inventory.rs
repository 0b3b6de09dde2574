//! Every device of the node, joined from what each plugin found.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;

use crate::overlaps::Overlaps;
use crate::{
    Amount, CardShare, Device, DeviceId, DeviceNode, DeviceNumber, Labels, Manager, PciAddress,
    Portion, Speeds, WHOLE, and_list,
};

/// The fields are documented in `wit/types.wit`. `a` and `b` are positions in the device list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Link {
    pub a: usize,
    pub b: usize,
    pub kind: String,
    pub count: u32,
    pub bandwidth: Option<u32>,
}

/// One plugin's checked answer: ids are unique, and links stay within its devices.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Findings {
    pub devices: Vec<Device>,
    pub links: Vec<Link>,
    pub notes: Vec<String>,
    /// Nodes that reach one of these devices, and that no lease includes.
    pub denied: BTreeSet<DeviceNumber>,
}

impl Findings {
    /// The nodes that a job can open only if its lease includes them.
    pub fn guarded(&self) -> impl Iterator<Item = DeviceNumber> {
        let nodes = self.devices.iter().flat_map(|device| &device.nodes);
        nodes.filter_map(DeviceNode::guarded).chain(self.denied.iter().copied())
    }
}

/// The node's devices. No two leasable devices overlap, whatever the plugins claimed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    devices: Vec<Device>,
    /// The plugin that found each device.
    plugins: Vec<String>,
    /// For each device, from the configuration.
    labels: Vec<Labels>,
    /// For each device that may be shared, the smallest share in thousandths.
    shareable: Vec<Option<u32>>,
    /// For each device, the cluster manager that it is given to, if any.
    owners: Vec<Option<Manager>>,
    /// The positions of the cards that the configuration lets be split for requests.
    on_demand: BTreeSet<usize>,
    links: Vec<Link>,
    speeds: Speeds,
    positions: HashMap<DeviceId, usize>,
    overlaps: Overlaps,
    guarded: BTreeSet<DeviceNumber>,
    conflicts: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnknownDevice {
    #[error("no device has the id, index or PCI address {0:?}; `hostler devices` lists them")]
    Missing(String),
    #[error("{name:?} could be {matches}; name one by its id")]
    Ambiguous { name: String, matches: String },
}

impl Inventory {
    /// Joins the findings of plugins. Where two claim one device or one resource, the earlier
    /// keeps it, and the later's devices are left out.
    pub fn join<'a>(found: impl IntoIterator<Item = (&'a str, &'a Findings)>) -> Self {
        let mut inventory = Self::default();
        for (plugin, findings) in found {
            let earlier = inventory.devices.len();
            let add = |device| inventory.add(plugin, device, earlier);
            let positions: Vec<Option<usize>> = findings.devices.iter().map(add).collect();
            let moved = |link: &Link| {
                Some(Link { a: positions[link.a]?, b: positions[link.b]?, ..link.clone() })
            };
            inventory.links.extend(findings.links.iter().filter_map(moved));
            inventory.guarded.extend(findings.guarded());
        }
        inventory.mark_ambiguous();
        inventory.drop_foreign_parents();
        inventory.overlaps = Overlaps::of(&inventory.devices);
        inventory.withhold_parents();
        inventory.withhold_duplicates();
        inventory
    }

    /// Adds a device unless it conflicts with the first `earlier` ones, which other plugins found.
    fn add(&mut self, plugin: &str, device: &Device, earlier: usize) -> Option<usize> {
        let shared = |other: &Device| {
            if other.id == device.id {
                Some("id")
            } else if other.pci.is_some() && other.pci == device.pci {
                Some("PCI address")
            } else {
                nodes_clash(&other.nodes, &device.nodes).then_some("device node")
            }
        };
        let others = || self.devices[..earlier].iter().zip(&self.plugins);
        let same_device = others().find_map(|(other, owner)| {
            Some(format!("{} of plugin {owner} has the same {}", other.label(), shared(other)?))
        });
        let same_resource = || {
            let (_, owner) = others().find(|(other, _)| other.resource == device.resource)?;
            Some(format!("plugin {owner} provides {}", device.resource))
        };
        if let Some(why) = same_device.or_else(same_resource) {
            self.conflicts
                .entry(plugin.into())
                .or_insert(format!("{} is left out: {why}", device.id));
            return None;
        }
        self.positions.entry(device.id.clone()).or_insert(self.devices.len());
        self.devices.push(device.clone());
        self.plugins.push(plugin.to_owned());
        self.labels.push(Labels::new());
        self.shareable.push(None);
        self.owners.push(None);
        Some(self.devices.len() - 1)
    }

    fn mark_ambiguous(&mut self) {
        let mut names = BTreeSet::new();
        let repeated =
            self.devices.iter().filter(|device| !names.insert((&device.class, device.index)));
        let classes: BTreeSet<String> = repeated.map(|device| device.class.clone()).collect();
        for device in &mut self.devices {
            device.ambiguous = classes.contains(&device.class);
        }
    }

    /// A plugin has no say over the devices of another. As a partition of one, its device could have
    /// that card reset. A card that is not listed belongs to the first plugin that names it.
    fn drop_foreign_parents(&mut self) {
        let mut owners = BTreeMap::new();
        for (device, plugin) in self.devices.iter_mut().zip(&self.plugins) {
            let Some(parent) = &device.parent else { continue };
            let listed_by = self.positions.get(parent).map(|&at| &self.plugins[at]);
            if *owners.entry(parent.clone()).or_insert(listed_by.unwrap_or(plugin)) != plugin {
                device.parent = None;
            }
        }
    }

    fn withhold_parents(&mut self) {
        let mut partitions: BTreeMap<usize, usize> = BTreeMap::new();
        for parent in self.devices.iter().filter_map(|it| self.position(it.parent.as_ref()?)) {
            *partitions.entry(parent).or_default() += 1;
        }
        for (parent, count) in partitions {
            let reason = || match count {
                1 => "its partition is leased in its place".into(),
                _ => format!("its {count} partitions are leased in its place"),
            };
            self.devices[parent].withheld.get_or_insert_with(reason);
        }
    }

    /// Withholds a device if an earlier one has the same exclusive node.
    fn withhold_duplicates(&mut self) {
        for later in 0..self.devices.len() {
            let (earlier, rest) = self.devices.split_at_mut(later);
            let device = &mut rest[0];
            let clashes =
                |it: &&Device| it.withheld.is_none() && nodes_clash(&it.nodes, &device.nodes);
            let near = BTreeSet::from_iter(self.overlaps.near(&device.nodes));
            if let Some(other) = near.range(..later).map(|&at| &earlier[at]).find(clashes) {
                let why = format!("{} has the same device node", other.label());
                device.withheld.get_or_insert(why);
            }
        }
    }

    /// Labels the devices that a name could mean, or without one all, and their partitions.
    pub fn label(&mut self, name: Option<&str>, labels: &Labels) {
        for at in self.with_partitions(name) {
            self.labels[at].extend(labels.clone());
        }
    }

    /// Lets the devices that a name could mean, or without one all, be leased in shares. A device
    /// that is prepared for each lease cannot be shared.
    pub fn share(&mut self, name: Option<&str>, smallest: Amount) {
        for at in self.with_partitions(name) {
            let smallest = smallest.min(Amount::ONE).0 as u32;
            self.shareable[at] = (!self.devices[at].steps.prepare).then_some(smallest);
        }
    }

    /// Notes that the cards which a name could mean may be split for requests.
    pub fn split_on_demand(&mut self, name: &str) {
        let cards = self.all_named(name).into_iter();
        self.on_demand.extend(cards.filter(|&at| self.devices[at].parent.is_none()));
    }

    pub(crate) fn on_demand(&self) -> &BTreeSet<usize> {
        &self.on_demand
    }

    /// What a device takes of its card, if it is a part of one that is split on demand.
    pub(crate) fn card_share(&self, position: usize) -> Option<CardShare> {
        let part = &self.devices[position];
        self.share_of_card(self.position(part.parent.as_ref()?)?, part)
    }

    /// The same, for a part that need not exist yet. Like a share, a part counts by its memory.
    pub(crate) fn share_of_card(&self, position: usize, part: &Device) -> Option<CardShare> {
        let card = &self.devices[position];
        if !self.on_demand.contains(&position) || part.class == card.class {
            return None;
        }
        let share = part.memory()?.saturating_mul(WHOLE.into()).checked_div(card.memory()?)?;
        let (resource, class) = (card.resource.clone(), card.class.clone());
        Some(CardShare { resource, class, share: share.clamp(1, WHOLE.into()) as u32 })
    }

    /// Gives a device to a cluster manager. A device that is given to two is withheld from both.
    pub fn give(&mut self, position: usize, manager: Manager) {
        if let Some(other) = self.owners[position].replace(manager).filter(|&it| it != manager) {
            let (first, second) = (other.name, manager.name);
            let why = format!("the configuration gives it to both [{first}] and [{second}]");
            self.devices[position].withheld.get_or_insert(why);
            self.owners[position] = None;
        }
    }

    pub fn owner(&self, position: usize) -> Option<Manager> {
        self.owners[position]
    }

    /// The devices that a name could mean, or without one all, and their partitions.
    pub fn with_partitions(&self, name: Option<&str>) -> Vec<usize> {
        let named = name.map(|name| BTreeSet::from_iter(self.all_named(name)));
        let card = |at: usize| self.position(self.devices[at].parent.as_ref()?);
        let meant = |at: &usize| {
            let mut family = [*at].into_iter().chain(card(*at));
            named.as_ref().is_none_or(|named| family.any(|at| named.contains(&at)))
        };
        (0..self.devices.len()).filter(meant).collect()
    }

    pub fn labels(&self, position: usize) -> &Labels {
        &self.labels[position]
    }

    pub fn is_shareable(&self, position: usize) -> bool {
        self.shareable[position].is_some()
    }

    /// In thousandths, if the device may be shared.
    pub fn smallest_share(&self, position: usize) -> Option<u32> {
        self.shareable[position]
    }

    /// The thousandths that a portion takes of a device, if the device can be shared that way.
    pub(crate) fn share_for(&self, position: usize, part: Portion) -> Option<u32> {
        Some(part.of(&self.devices[position])?.max(self.shareable[position]?))
    }

    /// The first of a plugin's devices that another plugin has taken.
    pub fn conflict(&self, plugin: &str) -> Option<&str> {
        self.conflicts.get(plugin).map(String::as_str)
    }

    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// Which links are slower than they claim.
    pub fn speeds(&self) -> &Speeds {
        &self.speeds
    }

    pub fn set_speeds(&mut self, speeds: Speeds) {
        self.speeds = speeds;
    }

    pub(crate) fn overlaps(&self) -> &Overlaps {
        &self.overlaps
    }

    pub fn position(&self, id: &DeviceId) -> Option<usize> {
        self.positions.get(id).copied()
    }

    pub fn get(&self, id: &DeviceId) -> Option<&Device> {
        self.position(id).map(|position| &self.devices[position])
    }

    /// A device's name in a sentence, which is its id if it has gone.
    pub fn label_of(&self, id: &DeviceId) -> String {
        self.get(id).map_or_else(|| id.to_string(), Device::label)
    }

    /// The plugin that found the device at a position.
    pub fn plugin(&self, position: usize) -> &str {
        &self.plugins[position]
    }

    /// The nodes that a job needs a lease for, those of withheld and left-out devices included.
    pub fn guarded(&self) -> &BTreeSet<DeviceNumber> {
        &self.guarded
    }

    /// The positions of the devices at a PCI address.
    pub fn at_address(&self, address: &str) -> Vec<usize> {
        let Some(address) = PciAddress::parse(address) else { return Vec::new() };
        let is_there = |at: &usize| {
            self.devices[*at].pci.as_deref().and_then(PciAddress::parse) == Some(address)
        };
        (0..self.devices.len()).filter(is_there).collect()
    }

    /// What a person may mean by a name: an id, a PCI address, or an index, which may follow a
    /// class or resource and a colon, or a space as in its label.
    fn candidates(&self, name: &str) -> Vec<usize> {
        if let Some(at) = name.parse().ok().and_then(|id| self.position(&id)) {
            return vec![at];
        }
        if PciAddress::parse(name).is_some() {
            return self.at_address(name);
        }
        let (key, index) = name.rsplit_once([':', ' ']).map_or((None, name), |(k, i)| (Some(k), i));
        let named = |device: &Device| {
            index.parse() == Ok(device.index) && key.is_none_or(|k| device.answers_to(k))
        };
        let mut matches: Vec<usize> =
            (0..self.devices.len()).filter(|&at| named(&self.devices[at])).collect();
        // A bare index means a GPU, as it does in every GPU tool.
        if matches.iter().any(|&at| self.devices[at].class == "gpu") {
            matches.retain(|&at| self.devices[at].class == "gpu");
        }
        matches
    }

    /// Every device that a name could mean. Here it may also be a class or a resource.
    pub fn all_named(&self, name: &str) -> Vec<usize> {
        // A card that is listed only through its parts still goes by its id.
        let is_its_card = |id: &DeviceId| id.as_str() == name && self.position(id).is_none();
        let is_meant =
            |it: &Device| it.answers_to(name) || it.parent.as_ref().is_some_and(is_its_card);
        let others = (0..self.devices.len()).filter(|&at| is_meant(&self.devices[at]));
        self.candidates(name).into_iter().chain(others).collect()
    }

    /// The one device that a name means.
    pub fn find(&self, name: &str) -> Result<&Device, UnknownDevice> {
        let matches = Vec::from_iter(self.candidates(name).into_iter().map(|at| &self.devices[at]));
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
