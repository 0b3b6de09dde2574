//! Checks the description of one device.
//!
//! A bad field is replaced and the device withheld. Leaving the device out would leave its nodes
//! open to every job.

use std::collections::HashSet;

use hostler_core::{Attributes, Device, DeviceId, PciAddress, Value, printable};

use crate::text::sanitised;
use crate::wit::types;

const MAX_MODEL: usize = 128;
const MAX_ATTRIBUTES: usize = 64;
const MAX_TEXT: usize = 1024;
const INVALID: &str = "invalid";

/// Remembers the ids and indexes of earlier devices, to find duplicates.
pub(super) struct Descriptions<'a> {
    plugin: &'a str,
    ids: HashSet<DeviceId>,
    indexes: HashSet<(String, u32)>,
}

impl<'a> Descriptions<'a> {
    pub fn new(plugin: &'a str) -> Self {
        Self { plugin, ids: HashSet::new(), indexes: HashSet::new() }
    }

    /// The device without its nodes, and the first thing that was wrong with it.
    pub fn check(&mut self, raw: types::Device) -> (Device, Option<String>) {
        let mut flaws = Flaws(None);
        let id = raw.id.parse().ok();
        flaws.unless(id.is_some(), "id", &raw.id, "is not 1 to 128 letters, digits and -_.:");
        let id = id.filter(|id| flaws.unless(!self.ids.contains(id), "id", &raw.id, "is taken"));
        let id = id.unwrap_or_else(|| self.spare_id());
        self.ids.insert(id.clone());

        let rule = "is not like example.com/gpu";
        let ok = flaws.unless(is_resource(&raw.resource), "resource", &raw.resource, rule);
        let resource = if ok { raw.resource } else { format!("{INVALID}/{INVALID}") };
        let ok = flaws.unless(is_word(&raw.class), "class", &raw.class, "is not a word like gpu");
        let class = if ok { raw.class } else { INVALID.into() };
        let fresh = self.indexes.insert((resource.clone(), raw.index));
        flaws.unless(fresh, "index", &raw.index.to_string(), "is taken");
        flaws.unless(is_line(&raw.model, MAX_MODEL), "model", &raw.model, "is not one short line");

        let rule = "is not like 0000:3b:00.0";
        let pci = raw
            .pci
            .filter(|pci| flaws.unless(PciAddress::is_canonical(pci), "PCI address", pci, rule));
        let parent = raw.parent.and_then(|text| {
            let parent = text.parse().ok().filter(|parent| *parent != id);
            flaws.unless(parent.is_some(), "parent", &text, "is not another device's id");
            parent
        });
        let attributes = attributes(raw.attributes, &mut flaws);
        let device = Device {
            id,
            index: raw.index,
            resource,
            class,
            model: sanitised(&raw.model),
            pci,
            numa_node: raw.numa_node,
            parent,
            withheld: flaws.0.clone().or(raw.withheld.as_deref().map(sanitised)),
            nodes: Vec::new(),
            absent_nodes: Vec::new(),
            attributes,
            steps: Default::default(),
            ambiguous: false,
        };
        (device, flaws.0)
    }

    fn spare_id(&self) -> DeviceId {
        let spare = |n: usize| format!("{}-{INVALID}-{n}", self.plugin).parse().ok();
        let mut spares = (self.ids.len()..).map_while(spare);
        spares.find(|id| !self.ids.contains(id)).expect("a plugin's name is short and plain")
    }
}

pub(super) struct Flaws(pub Option<String>);

impl Flaws {
    /// Notes the flaw unless `ok`, which is returned.
    pub fn unless(&mut self, ok: bool, field: &str, value: &str, flaw: &str) -> bool {
        if !ok {
            self.0.get_or_insert_with(|| format!("its {field} \"{}\" {flaw}", sanitised(value)));
        }
        ok
    }
}

pub(super) fn attributes(raw: Vec<types::Attribute>, flaws: &mut Flaws) -> Attributes {
    let mut attributes = Attributes::new();
    for types::Attribute { name, value } in raw {
        let value = match value {
            types::Value::Flag(flag) => Ok(Value::Flag(flag)),
            types::Value::Integer(integer) => Ok(Value::Integer(integer)),
            types::Value::Real(real) if real.is_finite() => Ok(Value::Real(real)),
            types::Value::Real(_) => Err("is not a finite number"),
            types::Value::Text(text) if is_line(&text, MAX_TEXT) => Ok(Value::Text(text)),
            types::Value::Text(_) => Err("is not one short line"),
        };
        let flaw = match value {
            _ if attributes.len() == MAX_ATTRIBUTES => "is one too many",
            _ if !is_word(&name) => "is not named like driver-version",
            _ if attributes.contains_key(&name) => "is there twice",
            Err(flaw) => flaw,
            Ok(value) => {
                attributes.insert(name, value);
                continue;
            }
        };
        flaws.unless(false, "attribute", &name, flaw);
    }
    attributes
}

fn is_line(text: &str, longest: usize) -> bool {
    text.len() <= longest && printable(text) == text
}

pub(super) fn is_word(text: &str) -> bool {
    text.len() <= 63
        && text.starts_with(|c: char| c.is_ascii_lowercase())
        && text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-_.".contains(&b))
}

/// As Kubernetes names an extended resource. The slash keeps it apart from every class.
pub(super) fn is_resource(text: &str) -> bool {
    let part = |part: &str| {
        let edge = |c: char| c.is_ascii_alphanumeric();
        part.len() <= 63
            && part.starts_with(edge)
            && part.ends_with(edge)
            && part.chars().all(|c| edge(c) || "-_.".contains(c))
    };
    text.split_once('/').is_some_and(|(domain, name)| part(domain) && part(name))
}
