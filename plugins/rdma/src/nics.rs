//! Makes devices of the entries in `/sys/class/infiniband`.

use hostler_sdk::sysfs::{self, Entry};
use hostler_sdk::{Attributes, Device, DeviceNode, Result, Scope, files};

use crate::switches;

/// The attribute that holds the kernel's name for a NIC, like `mlx5_0`.
const NAME: &str = "name";
/// The attribute that holds its ports' numbers, joined by commas.
const PORTS: &str = "ports";
/// The network ports of a Gaudi card are leased with that card.
const HABANA: u16 = 0x1da3;
const NODES: &str = "/dev/infiniband/";

pub fn list(exclusive: bool) -> Result<Vec<Device>> {
    let mut entries = sysfs::class("infiniband")?;
    entries.sort_by_cached_key(|entry| {
        // `mlx5_2` comes before `mlx5_10`.
        let stem = entry.name().trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.to_owned(), entry.name()[stem.len()..].parse::<u64>().ok())
    });
    let ids: Vec<_> = entries.iter().map(possible_ids).collect();
    let unique = |id: &&String| ids.iter().flatten().filter(|other| other == id).count() == 1;
    let nic = |(index, (entry, own)): (u32, (&Entry, &Vec<String>))| {
        let mut device = describe(index, entry, exclusive);
        device.id = format!("rdma-{}", own.iter().find(unique).unwrap_or(&index.to_string()));
        device
    };
    let management = switches::management_slots(entries.iter().filter_map(Entry::function));
    let is_for_jobs = |entry: &Entry| {
        entry.function().is_none_or(|function| {
            function.vendor() != Some(HABANA) && !management.contains(switches::slot(&function))
        })
    };
    // Those that are left out keep their numbers, as in the vendor's tools.
    let numbered = (0..).zip(entries.iter().zip(&ids));
    Ok(numbered.filter(|(_, (entry, _))| is_for_jobs(entry)).map(nic).collect())
}

/// The most lasting first. Virtual functions often have no GUID, and names follow probing order.
fn possible_ids(entry: &Entry) -> Vec<String> {
    let digits = entry.line("node_guid").map(|guid| guid.replace(':', ""));
    let guid = digits.and_then(|digits| u64::from_str_radix(&digits, 16).ok());
    let guid = guid.filter(|&guid| guid > 0).map(|guid| format!("{guid:016x}"));
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let name = entry.name().replace(|c| !plain(c), "_");
    [guid, entry.function().map(|function| function.address), Some(name)]
        .into_iter()
        .flatten()
        .collect()
}

fn describe(index: u32, entry: &Entry, exclusive: bool) -> Device {
    let mut device = entry.device(index, "rdma/hca", "nic");
    device.model = entry.line("hca_type").unwrap_or_else(|| "RDMA NIC".into());
    let ports = ports(entry);
    let first = |file: &str| ports.first().and_then(|(_, port)| port.line(file));
    let numbers: Vec<_> = ports.iter().map(|(number, _)| number.to_string()).collect();
    device.set(NAME, Some(entry.name()));
    device.set(PORTS, Some(numbers.join(",")).filter(|numbers| !numbers.is_empty()));
    device.set("link-layer", first("link_layer"));
    device.set("firmware-version", entry.line("fw_ver"));

    let scope = if exclusive { Scope::Exclusive } else { Scope::Control };
    match verbs_node(entry) {
        // `rdma_cm` moves no data by itself, and NICs that Hostler is told to leave alone need it.
        Some(node) => {
            device.nodes = vec![
                DeviceNode::new(node, scope),
                DeviceNode::new("/dev/infiniband/rdma_cm", Scope::Control),
            ]
        }
        None if exclusive => {
            device.withheld = Some("it has no uverbs node to guard; is ib_uverbs loaded?".into())
        }
        None => {}
    }
    if exclusive {
        // A subnet manager or a monitor keeps these open. Were they exclusive, it would count as
        // occupying the NIC. As it is, only this NIC's lease includes them all the same.
        let mut nodes = management_nodes(entry);
        // A container may have been given the verbs node alone. A simulation has none in `/dev`.
        if device.nodes.first().is_some_and(|verbs| files::stat(&verbs.path).is_ok()) {
            nodes.retain(|path| files::stat(path).is_ok());
        }
        device.nodes.extend(nodes.into_iter().map(|path| DeviceNode::new(path, Scope::Shared)));
    }
    device.limit_nodes();
    device
}

/// The `umad` and `issm` nodes of its ports, and what else reaches its PCI function, like `fwctl`.
fn management_nodes(nic: &Entry) -> Vec<String> {
    // A function may have several NICs, and a software NIC has no function.
    let mut entries = sysfs::class("infiniband_mad").unwrap_or_default();
    entries.retain(|entry| entry.text("ibdev").as_deref() == Some(nic.name()));
    let mut nodes = Vec::from_iter(entries.iter().map(|it| format!("{NODES}{}", it.name())));
    // A software NIC may hang below another kind of function, such as a USB controller.
    let is_network = |class: u16| class >> 8 == 0x02 || class == 0x0c06;
    if let Some(function) = nic.function().filter(|it| it.class().is_some_and(is_network)) {
        nodes.extend(function.nodes().into_iter().filter(|path| !path.starts_with(NODES)));
    }
    nodes
}

fn verbs_node(nic: &Entry) -> Option<String> {
    let all = sysfs::numbered("infiniband_verbs", "uverbs").unwrap_or_default();
    let named = all.iter().find(|(_, verbs)| verbs.text("ibdev").as_deref() == Some(nic.name()));
    let beside = || match &files::numbered(&nic.file("device/infiniband_verbs"), "uverbs").ok()?[..]
    {
        [(only, _)] => Some(*only),
        _ => None,
    };
    let number = named.map(|(number, _)| *number).or_else(beside)?;
    Some(format!("/dev/infiniband/uverbs{number}"))
}

pub fn entry_of(device: &Device) -> Option<Entry> {
    Some(Entry::at(format!("/sys/class/infiniband/{}", device.attributes.text(NAME)?)))
}

pub fn ports(nic: &Entry) -> Vec<(u32, Entry)> {
    let folders = files::numbered(&nic.file("ports"), "").unwrap_or_default();
    folders.into_iter().map(|(number, path)| (number, Entry::at(path))).collect()
}

/// As NCCL and UCX name them: `mlx5_0:1`.
pub fn ports_of(device: &Device) -> Vec<String> {
    let name = device.attributes.text(NAME).unwrap_or_default();
    let numbers = device.attributes.text(PORTS).unwrap_or("1");
    numbers.split(',').map(|number| format!("{name}:{number}")).collect()
}
