//! Makes devices of KFD's nodes, with ids that hold from boot to boot.

use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Attribute, Device, DeviceNode, Scope, files};

use crate::kfd::Node;

/// The attribute by which `ROCR_VISIBLE_DEVICES` knows a whole card.
pub const UUID: &str = "uuid";
/// The attribute by which KFD's files about processes know a GPU or partition.
pub const GPU_ID: &str = "kfd-gpu-id";

struct Card<'a> {
    /// Never empty.
    nodes: Vec<&'a Node>,
}

/// One device for each node, in their order.
pub fn list(nodes: &[Node]) -> Vec<Device> {
    let cards = cards(nodes);
    let uuids: Vec<_> = cards.iter().map(Card::uuid).collect();
    let (mut devices, mut ids) = (Vec::new(), Vec::new());
    for (card, uuid) in cards.iter().zip(&uuids) {
        // Virtual functions of one card repeat its unique id.
        let alone = uuids.iter().filter(|other| *other == uuid).count() == 1;
        let uuid = uuid.as_deref().filter(|_| alone);
        let base = uuid.map_or_else(|| format!("amd-{}", card.address()), String::from);
        let twins = ids.iter().filter(|other| **other == base).count();
        let id = if twins == 0 { base.clone() } else { format!("{base}-{twins}") };
        ids.push(base);

        let partitioned = card.is_partitioned();
        for node in &card.nodes {
            let mut device = describe(node, &id);
            if partitioned {
                device.id = format!("{id}-p{}", node.partition);
                device.parent = Some(id.clone());
                device.attributes.push(Attribute::new("partition", i64::from(node.partition)));
            } else {
                device.attributes.extend(uuid.map(|uuid| Attribute::new(UUID, uuid)));
            }
            devices.push(device);
        }
    }
    devices.sort_by_key(|device| device.index);
    devices
}

/// Nodes at one address are partitions of one card, unless they have the same number.
fn cards(nodes: &[Node]) -> Vec<Card<'_>> {
    let mut cards: Vec<Card> = Vec::new();
    for node in nodes {
        let fits =
            |other: &&Node| other.function == node.function && other.partition != node.partition;
        match cards.iter_mut().find(|card| card.nodes.iter().all(fits)) {
            Some(card) => card.nodes.push(node),
            None => cards.push(Card { nodes: vec![node] }),
        }
    }
    cards
}

impl Card<'_> {
    fn address(&self) -> &str {
        &self.nodes[0].function.address
    }

    /// As `rocminfo` shows it.
    fn uuid(&self) -> Option<String> {
        let first = self.nodes[0].known("unique_id");
        let agreed =
            first.filter(|_| self.nodes.iter().all(|node| node.known("unique_id") == first));
        let own = || self.nodes[0].card().hex("unique_id").filter(|&id| id > 0);
        let any = || self.nodes.iter().find_map(|node| node.known("unique_id"));
        agreed.or_else(own).or_else(any).map(|id| format!("GPU-{id:016x}"))
    }

    fn is_partitioned(&self) -> bool {
        let mode = self.nodes[0].card().line("current_compute_partition");
        self.nodes.iter().any(|node| node.partition > 0)
            || mode.is_some_and(|mode| mode.ends_with("PX") && mode != "SPX")
    }
}

fn describe(node: &Node, id: &str) -> Device {
    let mut device = Device::new(id, node.index, "amd.com/gpu", "gpu");
    device.model = node.card().line("product_name").unwrap_or_else(|| model(node));
    node.function.locate(&mut device);
    // Where sysfs has the card, its word stands, even if that is "unknown".
    if node.function.path().is_none() {
        device.numa_node = device.numa_node.or(node.cpu);
    }
    device.nodes = device_nodes(node.render_minor);

    let integers = [
        ("memory", node.memory()),
        ("compute-dies", node.known("num_xcc")),
        (GPU_ID, node.folder.parse("gpu_id")),
    ];
    let texts = [
        ("architecture", architecture(node)),
        ("hive", node.known("hive_id").map(|hive| format!("{hive:016x}"))),
        ("compute-partition", node.card().line("current_compute_partition")),
        ("memory-partition", node.card().line("current_memory_partition")),
        ("driver-version", Entry::at("/sys/module/amdgpu").line("version")),
    ];
    for (name, integer) in integers {
        let integer = integer.and_then(|integer| i64::try_from(integer).ok());
        device.attributes.extend(integer.map(|integer| Attribute::new(name, integer)));
    }
    for (name, text) in texts {
        device.attributes.extend(text.map(|text| Attribute::new(name, text)));
    }
    device
}

fn device_nodes(render_minor: u32) -> Vec<DeviceNode> {
    let own = |name: String| DeviceNode::new(format!("/dev/dri/{name}"), Scope::Exclusive);
    // A card's number is not its render minor less 128: other displays take numbers too.
    let siblings = format!("/sys/class/drm/renderD{render_minor}/device/drm");
    let card = files::numbered(&siblings, "card").unwrap_or_default().into_iter().next();
    let mut nodes = vec![own(format!("renderD{render_minor}"))];
    nodes.extend(card.map(|(number, _)| own(format!("card{number}"))));
    // Nothing that lacks a GPU has a use for it.
    nodes.push(DeviceNode::new("/dev/kfd", Scope::Shared));
    nodes
}

/// KFD's own `name` is no product's.
fn model(node: &Node) -> String {
    match node.known("device_id") {
        Some(0x740f) => "AMD Instinct MI210".into(),
        Some(0x74a1) => "AMD Instinct MI300X".into(),
        Some(0x74a2) => "AMD Instinct MI308X".into(),
        Some(other) => format!("AMD GPU {other:04x}"),
        None => "AMD GPU".into(),
    }
}

/// 90010 is `gfx90a`.
fn architecture(node: &Node) -> Option<String> {
    let version = node.known("gfx_target_version")?;
    Some(format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100))
}
