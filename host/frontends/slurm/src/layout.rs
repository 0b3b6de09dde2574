//! What `gres.conf` should say about the node as it is now.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hostler_core::{Device, Inventory, Scope, Value};

use crate::config::{Config, MANAGER, is_type, is_word_char};
use crate::cores::Sockets;
use crate::gres_conf::Gres;

/// The kinds of link that are only a path over PCIe.
const PCIE: [&str; 6] =
    ["same-board", "pcie-switch", "pcie-switches", "host-bridge", "numa-node", "system"];
/// Slurm refuses a higher count of links.
const MAX_LINKS: u32 = 1023;

#[derive(Debug, Default)]
pub struct Layout {
    /// Each device's position in the inventory, in the order in which Slurm will number them.
    pub devices: Vec<(usize, Gres)>,
    pub notes: Vec<String>,
}

impl Layout {
    pub fn new(inventory: &Inventory, config: &Config, sockets: &Sockets) -> Self {
        let all = inventory.devices();
        let cards = BTreeSet::from_iter(all.iter().filter_map(|device| device.parent.as_ref()));
        let mut own =
            Vec::from_iter((0..all.len()).filter(|&at| {
                inventory.owner(at) == Some(MANAGER) && !cards.contains(&all[at].id)
            }));
        let only_gpus = config.devices.is_none() && own.iter().any(|&at| all[at].class == "gpu");
        let mut notes = Vec::new();
        own.retain(|&at| {
            let why = why_left_out(&all[at], only_gpus);
            notes.extend(why.map(|why| format!("{} is left out: {why}", all[at].label())));
            why.is_none()
        });
        if own.iter().any(|&at| all[at].class != all[own[0]].class) {
            notes.push("a job that names no type may get a device of any class".into());
        }

        // Slurm numbers the devices type by type.
        let types = types(inventory, config);
        own.sort_by_key(|&at| (&types[at], &all[at].resource, all[at].index));
        let near = |&at: &usize| match all[at].attributes.get("cpus")? {
            Value::Text(cpus) => sockets.cores_near(cpus),
            _ => None,
        };
        // Slurm schedules badly if only some devices have cores.
        let cores = own.iter().map(near).collect::<Option<Vec<_>>>();
        let links = links(inventory, &own);
        let gres = |(number, &at): (usize, &usize)| {
            let gres = Gres {
                kind: Some(types[at].clone()),
                files: files_of(&all[at]),
                cores: cores.as_ref().map(|all| all[number].clone()),
                links: links.as_ref().map(|all| all[number].clone()),
            };
            (at, gres)
        };
        Self { devices: own.iter().enumerate().map(gres).collect(), notes }
    }

    /// The value of `Gres=` in the node's line, like `gpu:a100:4,gpu:t4:2`.
    pub fn counts(&self) -> String {
        let groups = self.devices.chunk_by(|(_, a), (_, b)| a.kind == b.kind);
        let count = |group: &[(usize, Gres)]| {
            format!("gpu:{}:{}", group[0].1.kind.as_deref().unwrap_or_default(), group.len())
        };
        Vec::from_iter(groups.map(count)).join(",")
    }
}

/// Every node that reaches a device, with those that it shares last. Slurm allows a file that
/// several devices list to a job that has any of them.
pub fn files_of(device: &Device) -> Vec<PathBuf> {
    let of = |scope| device.nodes.iter().filter(move |it| it.scope == scope);
    of(Scope::Exclusive).chain(of(Scope::Shared)).map(|node| node.path.clone()).collect()
}

fn why_left_out(device: &Device, only_gpus: bool) -> Option<&'static str> {
    let is_plain = |path: &Path| {
        path.to_string_lossy().chars().all(|it| is_word_char(it) || "/:+@".contains(it))
    };
    if !device.nodes.iter().any(|node| node.scope == Scope::Exclusive) {
        Some("it has no device node of its own, so Slurm could not confine a job to it")
    } else if !files_of(device).iter().all(|path| is_plain(path)) {
        Some("gres.conf cannot spell the path of its device node")
    } else if only_gpus && device.class != "gpu" {
        Some("a job that asks for a GPU could get it; name it in slurm.devices or slurm.exclude")
    } else {
        None
    }
}

/// The type of each device in the inventory.
fn types(inventory: &Inventory, config: &Config) -> Vec<String> {
    let mut types = Vec::from_iter(inventory.devices().iter().map(default_type));
    let named = config.types.iter().map(|(name, kind)| (inventory.all_named(name), kind));
    let mut named = Vec::from_iter(named);
    // The name that matches fewer devices wins.
    named.sort_by_key(|(positions, _)| Reverse(positions.len()));
    for (positions, kind) in named {
        positions.into_iter().for_each(|at| types[at] = kind.to_ascii_lowercase());
    }
    types
}

/// The model, spelled as Slurm's own detection does. A partition's resource names its size.
fn default_type(device: &Device) -> String {
    let resource = device.resource.rsplit('/').next().unwrap_or_default();
    let model = if device.parent.is_some() { "" } else { &device.model };
    let spell = |name: &str| {
        let words = name.split(|it| !is_word_char(it)).filter(|word| !word.is_empty());
        Vec::from_iter(words).join("_").to_ascii_lowercase()
    };
    [model, resource].into_iter().map(spell).find(|it| is_type(it)).unwrap_or("other".into())
}

/// For each device, how many direct links it has to each one, if there are any at all.
fn links(inventory: &Inventory, order: &[usize]) -> Option<Vec<String>> {
    let mut counts = BTreeMap::<_, u32>::new();
    for link in inventory.links().iter().filter(|link| !PCIE.contains(&link.kind.as_str())) {
        if order.contains(&link.a) && order.contains(&link.b) {
            let count = counts.entry((link.a.min(link.b), link.a.max(link.b))).or_default();
            *count = count.saturating_add(link.count).min(MAX_LINKS);
        }
    }
    let cell = |a: usize, b: usize| match counts.get(&(a.min(b), a.max(b))) {
        _ if a == b => "-1".into(),
        count => count.unwrap_or(&0).to_string(),
    };
    let row = |&a: &usize| Vec::from_iter(order.iter().map(|&b| cell(a, b))).join(",");
    (!counts.is_empty()).then(|| order.iter().map(row).collect())
}

#[cfg(test)]
pub mod tests {
    use hostler_core::{DeviceNode, Findings, Link};

    use super::*;

    /// Slurm's devices `d0`, `d1`, … of these classes and models. All share `/dev/all`.
    pub fn inventory(devices: &[(&str, &str)], links: Vec<Link>) -> Inventory {
        let node = |path: &str, scope| DeviceNode {
            path: path.into(),
            claim: path.into(),
            scope,
            number: None,
        };
        let device = |(index, (class, model)): (u32, &(&str, &str))| Device {
            model: model.to_string(),
            nodes: vec![
                node("/dev/control", Scope::Control),
                node("/dev/all", Scope::Shared),
                node(&format!("/dev/d{index}"), Scope::Exclusive),
            ],
            ..Device::new(
                format!("d{index}").parse().unwrap(),
                index,
                &format!("a.b/{class}"),
                class,
            )
        };
        let devices = (0..).zip(devices).map(device).collect();
        let findings = Findings { devices, links, ..Findings::default() };
        let mut inventory = Inventory::join([("test", &findings)]);
        (0..findings.devices.len()).for_each(|at| inventory.give(at, MANAGER));
        inventory
    }

    #[test]
    fn devices_are_grouped_by_type_and_their_links_follow_them() {
        let link = |a, b, kind: &str| Link { a, b, kind: kind.into(), count: 2, bandwidth: None };
        let models = [("gpu", "Z (big)"), ("gpu", "A 1"), ("gpu", "Z (big)")];
        let inventory = inventory(&models, vec![link(0, 2, "xgmi"), link(0, 1, "system")]);
        let layout = Layout::new(&inventory, &Config::default(), &Sockets::default());
        assert_eq!(layout.counts(), "gpu:a_1:1,gpu:z_big:2");
        let rows = layout.devices.iter().map(|(at, it)| (*at, it.links.as_deref().unwrap()));
        assert_eq!(Vec::from_iter(rows), [(1, "-1,0,0"), (0, "0,-1,2"), (2, "0,2,-1")]);
        assert_eq!(layout.devices[0].1.files, ["/dev/d1", "/dev/all"].map(PathBuf::from));
    }

    #[test]
    fn another_class_is_offered_beside_gpus_only_if_the_operator_lists_devices() {
        let mixed = inventory(&[("gpu", "G"), ("fpga", "250")], Vec::new());
        let counts =
            |inventory, config| Layout::new(inventory, config, &Sockets::default()).counts();
        let (bare, listed) = (Config::default(), Some(vec!["gpu".into(), "fpga".into()]));
        let listed = Config { devices: listed, ..Config::default() };
        assert_eq!(counts(&mixed, &bare), "gpu:g:1");
        assert_eq!(counts(&mixed, &listed), "gpu:fpga:1,gpu:g:1");
        let alone = inventory(&[("fpga", "U250")], Vec::new());
        assert_eq!(counts(&alone, &bare), "gpu:u250:1");
    }
}
