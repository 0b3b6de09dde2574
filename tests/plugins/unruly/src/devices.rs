//! Devices made up from the settings, so that a test can have any answer checked.

use hostler_sdk::health::{Report, Verdict};
use hostler_sdk::{Attribute, Attributes, Device, DeviceNode, Link, Scope, Topology, settings};

fn plain(index: u32) -> Device {
    Device::new(format!("unruly-{index}"), index, "example.com/unruly", "unruly")
}

pub fn claiming(path: &str) -> Device {
    Device { nodes: vec![DeviceNode::new(path, Scope::Exclusive)], ..plain(0) }
}

pub fn crowd() -> Vec<Device> {
    (0..settings::all().integer("count").unwrap_or(100_000) as u32).map(plain).collect()
}

pub fn measured() -> Report {
    let (settings, mut report) = (settings::all(), Report::new(Verdict::healthy()));
    for name in settings.iter().filter_map(|setting| setting.name.strip_prefix("readings.")) {
        report.measure(name, settings.real(&format!("readings.{name}")));
    }
    for extra in (0..settings.integer("extra").unwrap_or(0)).rev() {
        report.measure(&format!("extra-{extra:03}"), Some(extra as f64));
    }
    report
}

/// Each table in `devices` has an `id`, and may have `index`, `resource`, `class`, `model`,
/// `pci`, a `node`, a `control` node, the attribute `value`, and a `link` to a position.
pub fn from_settings() -> Topology {
    let settings = settings::all();
    let mut topology = Topology { devices: Vec::new(), links: Vec::new() };
    for position in 0.. {
        let key = |name: &str| format!("devices.{position}.{name}");
        let text = |name: &str| settings.text(&key(name)).map(String::from);
        let number = |name: &str| settings.integer(&key(name)).map(|number| number as u32);
        let Some(id) = text("id") else { break };
        let plain = plain(number("index").unwrap_or(position));
        let own = text("node").map(|path| DeviceNode::new(path, Scope::Exclusive));
        let control = text("control").map(|path| DeviceNode::new(path, Scope::Control));
        let value = settings.value(&key("value")).cloned();
        topology.devices.push(Device {
            id,
            resource: text("resource").unwrap_or(plain.resource),
            class: text("class").unwrap_or(plain.class),
            model: text("model").unwrap_or_default(),
            pci: text("pci"),
            nodes: own.into_iter().chain(control).collect(),
            attributes: value.map(|value| Attribute::new("value", value)).into_iter().collect(),
            ..plain
        });
        let link = |b| Link { a: position, b, kind: "wire".into(), count: 1, bandwidth: None };
        topology.links.extend(number("link").map(link));
    }
    topology
}
