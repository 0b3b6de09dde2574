//! A node with eight AMD MI300X, as sysfs shows it in each compute partition mode.

use serde::{Deserialize, Serialize};

use crate::tree::Tree;

pub const KFD_NODES: &str = "sys/class/kfd/kfd/topology/nodes";
pub const CARDS: u32 = 8;
pub const DIES: u32 = 8;
/// Each mode, and its number of partitions. TPX needs a card with six dies.
pub const MODES: [(&str, u32); 4] = [("SPX", 1), ("DPX", 2), ("QPX", 4), ("CPX", DIES)];
const MEMORY: u64 = 192 << 30;
const CPUS: u32 = 2;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Card {
    /// Its place on the bus.
    pub number: u32,
    pub partitions: u32,
}

impl Card {
    /// As they are after a boot, in KFD's order.
    pub fn all() -> Vec<Self> {
        (0..CARDS).map(|number| Self { number, partitions: 1 }).collect()
    }

    pub fn address(self) -> String {
        format!("0000:{:02x}:00.0", self.bus())
    }

    fn bus(self) -> u32 {
        0x11 + 0x10 * self.number
    }

    fn cpu(self) -> u32 {
        self.number * CPUS / CARDS
    }

    fn unique_id(self) -> u64 {
        0x7c41_9be0_52d6_a300 + u64::from(self.number)
    }
}

pub fn lay_out() -> Tree {
    let mut tree = topology(&Card::all());
    for card in Card::all() {
        let (address, host) = (card.address(), card.bus() - 1);
        let folder = format!("devices/pci0000:{host:02x}/0000:{host:02x}:01.0/{address}");
        for (name, text) in [
            ("vendor", "0x1002"),
            ("device", "0x74a1"),
            ("class", "0x120000"),
            ("numa_node", &card.cpu().to_string()),
            ("unique_id", &format!("{:016x}", card.unique_id())),
            ("current_compute_partition", "SPX"),
            ("available_compute_partition", &MODES.map(|(name, _)| name).join(", ")),
            ("current_memory_partition", "NPS1"),
            ("ras/umc_err_count", "ue: 0\nce: 0"),
        ] {
            tree.file(format!("sys/{folder}/{name}"), text);
        }
        tree.link(format!("sys/bus/pci/devices/{address}"), format!("../../../{folder}"));
        tree.link(format!("sys/bus/pci/drivers/amdgpu/{address}"), format!("../../../../{folder}"));
        tree.link(format!("sys/{folder}/driver"), "../../../../bus/pci/drivers/amdgpu");
        // The driver registers the nodes of every possible partition when it takes the card.
        for partition in 0..DIES {
            let owner = match partition {
                0 => folder.clone(),
                _ => format!("devices/platform/amdgpu_xcp_{}", card.number * 7 + partition - 1),
            };
            let minor = card.number * DIES + partition;
            for name in [format!("card{minor}"), format!("renderD{}", 128 + minor)] {
                tree.link(format!("sys/{owner}/drm/{name}/device"), "../..");
                tree.link(format!("sys/class/drm/{name}"), format!("../../{owner}/drm/{name}"));
            }
        }
    }
    tree
}

/// The folder [`KFD_NODES`], with a node for each CPU and each partition.
pub fn topology(cards: &[Card]) -> Tree {
    let mut tree = Tree::default();
    for cpu in 0..CPUS {
        tree.file(format!("{KFD_NODES}/{cpu}/properties"), "cpu_cores_count 48\nsimd_count 0");
    }
    let partitions = cards.iter().flat_map(|&card| (0..card.partitions).map(move |it| (card, it)));
    let nodes = Vec::from_iter((CPUS..).zip(partitions));
    for &(node, (card, partition)) in &nodes {
        let (folder, dies) = (format!("{KFD_NODES}/{node}"), DIES / card.partitions);
        let minor = 128 + card.number * DIES + partition;
        let properties = format!(
            "simd_count {}\nvendor_id 4098\ndevice_id 29857\ngfx_target_version 90402\n\
             location_id {}\ndomain 0\ndrm_render_minor {minor}\nunique_id {}\nhive_id 7\n\
             num_xcc {dies}",
            152 * dies,
            card.bus() << 8 | partition,
            card.unique_id()
        );
        tree.file(format!("{folder}/properties"), properties);
        tree.file(format!("{folder}/gpu_id"), (1000 + minor).to_string());
        let memory = format!("size_in_bytes {}", MEMORY / u64::from(card.partitions));
        tree.file(format!("{folder}/mem_banks/0/properties"), memory);
        let peers = nodes.iter().filter(|(other, _)| *other != node);
        let xgmi =
            peers.map(|(to, (it, _))| (11, *to, if it.number == card.number { 13 } else { 41 }));
        for (at, (kind, to, weight)) in [(2, card.cpu(), 20)].into_iter().chain(xgmi).enumerate() {
            let link = format!("type {kind}\nnode_from {node}\nnode_to {to}\nweight {weight}");
            tree.file(format!("{folder}/io_links/{at}/properties"), link);
        }
    }
    tree
}
