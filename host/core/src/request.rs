//! What a job asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Amount, Amounts, Device, DeviceId, Inventory, Portion, Restriction, Selector, Value,
    WarningSignal, and_list, bytes,
};

/// Met whole or not at all.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Request {
    /// A key is a class or a resource name. Each key is met from a single resource.
    pub resources: BTreeMap<String, u32>,
    /// Devices that it must get. They count towards a key that covers them.
    pub devices: BTreeSet<DeviceId>,
    /// For plugins, such as the image that an FPGA is to hold.
    #[serde(default, skip_serializing_if = "Options::is_empty")]
    pub options: Options,
    /// What it books of each of its GPUs, or of each device if it has none.
    #[serde(flatten)]
    pub part: Option<Portion>,
    #[serde(default, skip_serializing_if = "Selector::is_empty")]
    pub select: Selector,
    /// The devices to which admission plugins have narrowed it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restrictions: Vec<Restriction>,
}

/// A request as its user gave it, before its names are looked up in the inventory.
#[derive(Clone, Debug, Default)]
pub struct RequestSpec {
    pub resources: Amounts,
    pub devices: Vec<String>,
    pub options: Options,
    pub share: Option<Amount>,
    pub memory: Option<u64>,
    pub select: Selector,
    pub queue: Option<String>,
    pub placement: Option<String>,
    pub priority: i32,
    pub preemptible: bool,
    pub signal: Option<WarningSignal>,
}

pub type Options = BTreeMap<String, String>;

pub fn is_option_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
}

impl Request {
    /// The keys that ask for something.
    pub(crate) fn counts(&self) -> impl Iterator<Item = (&str, usize)> {
        let counts = self.resources.iter().map(|(key, &count)| (key.as_str(), count as usize));
        counts.filter(|&(_, count)| count > 0)
    }

    /// The kind of link that its devices must be connected by in order to work together, if all that
    /// it could get agree on that. A request that names devices or links is taken at its word.
    pub fn implied_connection(&self, inventory: &Inventory) -> Option<String> {
        let [(key, 2..)] = Vec::from_iter(self.counts())[..] else { return None };
        if self.select.needs_links() || !self.devices.is_empty() {
            return None;
        }
        needed_connection(inventory.devices().iter().filter(|device| device.answers_to(key)))
    }
}

/// The attribute `connected-by` of these devices, if they all have the same.
pub(crate) fn needed_connection<'a>(devices: impl Iterator<Item = &'a Device>) -> Option<String> {
    let mut kinds = devices.map(|device| device.attributes.get("connected-by"));
    let first = kinds.next()?;
    match first? {
        Value::Text(kind) if is_option_name(kind) && kinds.all(|other| other == first) => {
            Some(kind.clone())
        }
        _ => None,
    }
}

/// Returns a test for the devices to which a request's share and selector apply: its GPUs if it has
/// any, and otherwise all. A NIC beside two shared A100s need not be an A100, or shared.
pub fn subjects<'a>(mut devices: impl Iterator<Item = &'a Device>) -> fn(&Device) -> bool {
    let is_gpu = |device: &Device| device.class == "gpu";
    if devices.any(is_gpu) { is_gpu } else { |_| true }
}

/// The resources that a key covers, in the order in which they first appear.
pub(crate) fn resources_of<'a>(
    devices: impl Iterator<Item = &'a Device>,
    key: &str,
) -> Vec<&'a str> {
    let mut resources = Vec::new();
    for device in devices.filter(|device| device.answers_to(key)) {
        if !resources.contains(&device.resource.as_str()) {
            resources.push(&device.resource);
        }
    }
    resources
}

/// This names devices by their ids. People are shown [`Request::labelled`].
impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, &and_list(&self.devices))
    }
}

impl Inventory {
    /// A request in words, with the labels of the devices that it names.
    pub fn describe(&self, request: &Request) -> String {
        request.labelled(|id| Some((self.position(id)?, self.label_of(id))))
    }
}

impl Request {
    /// The request in words. `find` gives a device's place in the node's list, and its label.
    pub fn labelled(&self, find: impl Fn(&DeviceId) -> Option<(usize, String)>) -> String {
        let label = |id| find(id).unwrap_or_else(|| (usize::MAX, id.to_string()));
        let labels = BTreeSet::from_iter(self.devices.iter().map(label));
        let named = and_list(labels.into_iter().map(|(_, label)| label));
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = self.write(&mut text, &named);
        text
    }

    fn write(&self, f: &mut impl fmt::Write, named: &str) -> fmt::Result {
        let several = self.counts().any(|(_, count)| count > 1) || self.devices.len() > 1;
        let each = if several { "each of " } else { "" };
        match self.part {
            Some(Portion::Share(share)) => write!(f, "{share} of {each}")?,
            Some(Portion::Memory(size)) => write!(f, "{} of {each}", bytes(size))?,
            None => {}
        }
        let counts = and_list(self.counts().map(|(key, count)| amount(count, key)));
        match (counts.is_empty(), self.devices.is_empty()) {
            (true, true) => f.write_str("no device"),
            (false, true) => f.write_str(&counts),
            (true, false) => f.write_str(named),
            (false, false) => write!(f, "{counts} with {named}"),
        }?;
        match &self.select.conditions()[..] {
            [] => Ok(()),
            conditions => write!(f, " ({})", conditions.join(", ")),
        }
    }
}

/// `2 GPUs`, `1 nic`, `3 amd.com/gpu`.
pub(crate) fn amount(count: usize, key: &str) -> String {
    Amount(count as u64 * Amount::ONE.0).named(key)
}
