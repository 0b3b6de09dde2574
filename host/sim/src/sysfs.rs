//! Lays a machine out on PCI buses, as sysfs and the driver's folder in `/proc` show it.

use crate::built_in::MIXED;
use crate::machine::{Addresses, Card, DRIVER_VERSION, Fabric, Level, Machine};
use crate::tree::Tree;

const NVIDIA: u16 = 0x10de;
const ROOT_PORT: Kind = Kind { vendor: 0x8086, device: 0x2030, class: 0x06_04_00 };
const SWITCH_PORT: Kind = Kind { vendor: 0x10b5, device: 0x9765, class: 0x06_04_00 };
const MI210: Kind = Kind { vendor: 0x1002, device: 0x740f, class: 0x03_80_00 };
const CONNECTX_7: Kind = Kind { vendor: 0x15b3, device: 0x1021, class: 0x02_07_00 };
const BRIDGE_CLASS: u32 = 0x06;
const LINK_FILES: [(&str, &str); 7] = [
    ("current_link_width", "16"),
    ("max_link_width", "16"),
    ("current_link_speed", "16.0 GT/s PCIe"),
    ("max_link_speed", "16.0 GT/s PCIe"),
    ("aer_dev_correctable", "TOTAL_ERR_COR 0"),
    ("aer_dev_nonfatal", "TOTAL_ERR_NONFATAL 0"),
    ("aer_dev_fatal", "TOTAL_ERR_FATAL 0"),
];

#[derive(Clone, Copy)]
struct Kind {
    vendor: u16,
    device: u16,
    class: u32,
}

struct Bus {
    /// The folder of the bridge that leads to it, below `sys`.
    folder: String,
    /// The domain, followed by eight bits of bus number.
    number: usize,
    functions: usize,
}

struct Layout<'a> {
    machine: &'a Machine,
    tree: Tree,
    addresses: Addresses,
    last_bus: usize,
}

pub fn lay_out(machine: &Machine) -> (Tree, Addresses) {
    let count = machine.cards.len();
    let addresses = Addresses { gpus: vec![String::new(); count], switches: Vec::new() };
    let mut layout = Layout { machine, tree: Tree::default(), addresses, last_bus: 0 };
    for gpus in layout.groups(&Vec::from_iter(0..count), Level::HostBridge) {
        // No arrangement takes more than three buses for each GPU.
        let mut host = layout.host_bridge(3 * gpus.len());
        for gpus in layout.groups(&gpus, Level::Switches) {
            let mut slot = layout.bridge(&mut host, ROOT_PORT, &machine.cards[gpus[0]]);
            layout.plug(&mut slot, &gpus);
        }
    }
    layout.nvswitches();
    layout.mig_minors();
    if machine.identity == MIXED {
        layout.other_vendors();
    }
    layout.tree.file("sys/module/nvidia/version", DRIVER_VERSION);
    let version = format!("NVRM version: NVIDIA UNIX x86_64 Kernel Module  {DRIVER_VERSION}");
    layout.tree.file("proc/driver/nvidia/version", version + "  Release Build");
    (layout.tree, layout.addresses)
}

impl Layout<'_> {
    /// Splits GPUs into those that a chain of paths, none longer than `level`, joins. Where the
    /// levels do not form a tree, some pairs end up nearer than they said.
    fn groups(&self, gpus: &[usize], level: Level) -> Vec<Vec<usize>> {
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for &gpu in gpus {
            let near = |other: &usize| self.machine.levels[gpu][*other] <= level;
            let joined = groups.extract_if(.., |group| group.iter().any(near));
            let mut group: Vec<_> = joined.flatten().chain([gpu]).collect();
            group.sort_unstable();
            groups.push(group);
        }
        groups.sort_unstable();
        groups
    }

    /// Puts GPUs behind one port: a lone one directly, and others behind one or more switches.
    fn plug(&mut self, slot: &mut Bus, gpus: &[usize]) {
        if let [gpu] = *gpus {
            return self.gpu(slot, gpu);
        }
        let groups = self.groups(gpus, Level::Switch);
        let card = &self.machine.cards[gpus[0]];
        let mut switch = self.bridge(slot, SWITCH_PORT, card);
        // A second group on this switch would be as near to the first as that is to itself.
        self.fill(&mut switch, &groups[0]);
        for gpus in &groups[1..] {
            let mut slot = self.bridge(&mut switch, SWITCH_PORT, card);
            let mut lower = self.bridge(&mut slot, SWITCH_PORT, card);
            self.fill(&mut lower, gpus);
        }
    }

    fn fill(&mut self, switch: &mut Bus, gpus: &[usize]) {
        for &gpu in gpus {
            let mut slot = self.bridge(switch, SWITCH_PORT, &self.machine.cards[gpu]);
            self.gpu(&mut slot, gpu);
        }
    }

    fn gpu(&mut self, slot: &mut Bus, gpu: usize) {
        let card = &self.machine.cards[gpu];
        let kind = Kind { vendor: NVIDIA, device: card.model.device_id, class: card.model.class };
        let address = self.function(slot, kind, card);
        let information = format!(
            "Model: \t\t {}\nGPU UUID: \t {}\nBus Type: \t PCIe\nBus Location: \t {address}\n\
             Device Minor: \t {}\nGPU Excluded:\t No",
            card.model.name,
            self.machine.uuid(gpu),
            card.minor
        );
        self.tree.file(format!("proc/driver/nvidia/gpus/{address}/information"), information);
        self.addresses.gpus[gpu] = address;
    }

    fn nvswitches(&mut self) {
        let Fabric::Switched { boards, switches_per_board, device_id, .. } = self.machine.fabric
        else {
            return;
        };
        let kind = Kind { vendor: NVIDIA, device: device_id, class: 0x06_80_00 };
        for board in 0..boards {
            let card = &self.machine.cards[board * self.machine.cards.len() / boards];
            let mut host = self.host_bridge(1);
            let mut bus = self.bridge(&mut host, ROOT_PORT, card);
            for _ in 0..switches_per_board {
                let address = self.function(&mut bus, kind, card);
                self.bind_nvswitch(&bus, &address);
                self.addresses.switches.push(address);
            }
        }
        self.tree.file("proc/driver/nvidia-nvswitch/permissions", "DeviceFileMode: 438");
    }

    /// The driver numbers 15 GPU instances of 8 compute instances for each minor, made or not.
    fn mig_minors(&mut self) {
        let cards = self.machine.cards.iter().filter(|card| card.model.has_mig);
        let Some(last) = cards.map(|card| card.minor).max() else { return };
        let mut names = vec!["config".to_owned(), "monitor".to_owned()];
        for (gpu, gi) in (0..=last).flat_map(|gpu| (0..15).map(move |gi| (gpu, gi))) {
            names.push(format!("gpu{gpu}/gi{gi}/access"));
            names.extend((0..8).map(|ci| format!("gpu{gpu}/gi{gi}/ci{ci}/access")));
        }
        let lines = Vec::from_iter(names.iter().zip(1..).map(|(name, n)| format!("{name} {n}")));
        self.tree.file("proc/driver/nvidia-caps/mig-minors", lines.join("\n"));
    }

    /// Shows the next switch as its driver does.
    fn bind_nvswitch(&mut self, bus: &Bus, address: &str) {
        const DRIVER: &str = "bus/pci/drivers/nvidia-nvswitch";
        let folder = format!("{}/{address}", bus.folder);
        let up = "../".repeat(folder.split('/').count());
        self.tree.link(format!("sys/{folder}/driver"), format!("{up}{DRIVER}"));
        self.tree.link(format!("sys/{DRIVER}/{address}"), format!("../../../../{folder}"));
        let number = self.addresses.switches.len();
        let information = format!(
            "BIOS Version: N/A\nUUID: {}\nPhysical location ID: {number:04x}",
            self.machine.switch_uuid(number)
        );
        let file = format!("proc/driver/nvidia-nvswitch/devices/{address}/information");
        self.tree.file(file, information);
    }

    /// Two AMD GPUs in one XGMI hive, and an InfiniBand NIC beside them.
    fn other_vendors(&mut self) {
        const KFD: &str = "sys/class/kfd/kfd/topology/nodes";
        let (beside, mut host) = (&self.machine.cards[0], self.host_bridge(3));
        let mut plug = |layout: &mut Self, kind| {
            let mut slot = layout.bridge(&mut host, ROOT_PORT, beside);
            let address = layout.function(&mut slot, kind, beside);
            (format!("{}/{address}", slot.folder), slot.number)
        };
        self.tree.file(format!("{KFD}/0/properties"), "cpu_cores_count 32\nsimd_count 0");
        for (node, peer) in [(1, 2), (2, 1)] {
            let (folder, bus) = plug(self, MI210);
            let (location, minor, id) = (bus << 8, 127 + node, 0x5f3a_19c4_7be2_0d60_u64 + node);
            let properties = format!(
                "simd_count 416\nvendor_id 4098\ndevice_id 29711\ngfx_target_version 90010\n\
                 location_id {location}\ndrm_render_minor {minor}\nunique_id {id}\nhive_id 7"
            );
            self.tree.file(format!("{KFD}/{node}/properties"), properties);
            self.tree.file(
                format!("{KFD}/{node}/mem_banks/0/properties"),
                format!("size_in_bytes {}", 64_u64 << 30),
            );
            let link = format!(
                "type 11\nnode_from {node}\nnode_to {peer}\nweight 15\nmax_bandwidth 50000"
            );
            self.tree.file(format!("{KFD}/{node}/io_links/0/properties"), link);
            self.tree.file(format!("sys/{folder}/ras/umc_err_count"), "ue: 0\nce: 0");
        }
        let (folder, _) = plug(self, CONNECTX_7);
        let nic = "sys/class/infiniband/mlx5_0";
        self.tree.link(format!("{nic}/device"), format!("../../../{folder}"));
        self.tree.file(format!("sys/{folder}/infiniband_verbs/uverbs0/ibdev"), "mlx5_0");
        for (file, text) in [
            ("hca_type", "MT4129"),
            ("ports/1/state", "4: ACTIVE"),
            ("ports/1/rate", "400 Gb/sec (4X NDR)"),
        ] {
            self.tree.file(format!("{nic}/{file}"), text);
        }
    }

    /// Starts at a round number, with room for `buses` more in the same domain.
    fn host_bridge(&mut self, buses: usize) -> Bus {
        let mut number = (self.last_bus + 1).next_multiple_of(0x10);
        if number % 0x100 + buses > 0xff {
            number = number.next_multiple_of(0x100);
        }
        self.last_bus = number;
        let folder = format!("devices/pci{:04x}:{:02x}", number >> 8, number & 0xff);
        Bus { folder, number, functions: 0 }
    }

    /// Adds a bridge, and gives the bus behind it.
    fn bridge(&mut self, bus: &mut Bus, kind: Kind, beside: &Card) -> Bus {
        let address = self.function(bus, kind, beside);
        self.last_bus += 1;
        Bus { folder: format!("{}/{address}", bus.folder), number: self.last_bus, functions: 0 }
    }

    /// Adds a PCI function with the affinity of `beside`, and gives its address.
    fn function(&mut self, bus: &mut Bus, kind: Kind, beside: &Card) -> String {
        let (domain, number) = (bus.number >> 8, bus.number & 0xff);
        let (device, function) = (bus.functions % 32, bus.functions / 32);
        bus.functions += 1;
        let address = format!("{domain:04x}:{number:02x}:{device:02x}.{function}");
        let folder = format!("{}/{address}", bus.folder);
        let files = [
            ("vendor", Some(format!("{:#06x}", kind.vendor))),
            ("device", Some(format!("{:#06x}", kind.device))),
            ("class", Some(format!("{:#08x}", kind.class))),
            ("numa_node", Some(beside.numa_node.map_or(-1, i64::from).to_string())),
            ("local_cpulist", beside.cpus.clone()),
        ];
        for (name, text) in files.into_iter().filter_map(|(name, text)| Some((name, text?))) {
            self.tree.file(format!("sys/{folder}/{name}"), text);
        }
        // Real bridges count errors too.
        let is_bridge = kind.class >> 16 == BRIDGE_CLASS;
        for (name, text) in LINK_FILES {
            if !is_bridge || !name.starts_with("aer") {
                self.tree.file(format!("sys/{folder}/{name}"), text);
            }
        }
        if !is_bridge {
            self.tree.file(format!("sys/{folder}/reset"), "");
            self.tree.file(format!("sys/{folder}/remove"), "");
            self.tree.file(format!("sys/class/pci_bus/{domain:04x}:{number:02x}/rescan"), "");
        }
        self.tree.link(format!("sys/bus/pci/devices/{address}"), format!("../../../{folder}"));
        address
    }
}
