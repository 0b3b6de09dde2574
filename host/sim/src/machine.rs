//! A machine with NVIDIA GPUs, and what NVML would say about it.

use hostler_core::Value;
use hostler_linux::nvml::{Gpu, NvLink, Peer, Snapshot};
use sha2::{Digest, Sha256};

pub const DRIVER_VERSION: &str = "580.105.08";
const THROTTLED_AS_IDLE: i64 = 0x1;

/// The PCIe path between two devices, nearest first, numbered as NVML does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Board = 0,
    Switch = 10,
    Switches = 20,
    HostBridge = 30,
    NumaNode = 40,
    System = 50,
}

/// What is not known of a model is left out of the snapshot.
#[derive(Clone, Copy)]
pub struct Model {
    pub name: &'static str,
    pub device_id: u16,
    pub class: u32,
    pub memory_mib: Option<i64>,
    pub reserved_mib: Option<i64>,
    /// The attributes that report worn memory. Each is 0 on a healthy card.
    pub wear: &'static [&'static str],
    pub capability: Option<&'static str>,
    pub nvlink_version: Option<u32>,
    pub has_mig: bool,
    /// Whether NVML reports how it has joined the NVSwitches' fabric, as from Hopper on.
    pub reports_fabric: bool,
}

pub struct Card {
    pub model: Model,
    pub minor: u32,
    pub numa_node: Option<u32>,
    pub cpus: Option<String>,
}

pub enum Fabric {
    /// The number of NVLinks between each two GPUs.
    Direct(Vec<Vec<u32>>),
    /// Each GPU's links are spread over the NVSwitches of its own baseboard.
    Switched { links: Vec<u32>, boards: usize, switches_per_board: usize, device_id: u16 },
}

/// GPUs are in the order of their indexes throughout.
pub struct Machine {
    /// Sets its UUIDs apart from every other machine's.
    pub identity: String,
    pub cards: Vec<Card>,
    pub levels: Vec<Vec<Level>>,
    pub fabric: Fabric,
}

/// The PCI addresses of the GPUs, by index, and of the NVSwitches.
pub struct Addresses {
    pub gpus: Vec<String>,
    pub switches: Vec<String>,
}

/// A square matrix with a value for each pair of `count` things.
pub fn square<T>(count: usize, cell: impl Fn(usize, usize) -> T) -> Vec<Vec<T>> {
    (0..count).map(|a| (0..count).map(|b| cell(a, b)).collect()).collect()
}

/// The same `seed` always gives the same UUID.
pub fn uuid_of(prefix: &str, seed: &str) -> String {
    let hex = hex::encode(Sha256::digest(seed));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]);
    format!("{prefix}-{}", groups.join("-"))
}

impl Machine {
    pub fn uuid(&self, gpu: usize) -> String {
        self.uuid_of("GPU", &gpu.to_string())
    }

    pub fn switch_uuid(&self, switch: usize) -> String {
        self.uuid_of("SWX", &format!("switch{switch}"))
    }

    fn uuid_of(&self, prefix: &str, part: &str) -> String {
        uuid_of(prefix, &format!("{}/{part}", self.identity))
    }

    pub fn snapshot(&self, addresses: &Addresses) -> Snapshot {
        let gpus = (0..self.cards.len()).map(|gpu| self.describe(gpu, addresses)).collect();
        Snapshot {
            driver_version: DRIVER_VERSION.into(),
            library_version: None,
            gpus,
            failures: Vec::new(),
        }
    }

    fn describe(&self, gpu: usize, addresses: &Addresses) -> Gpu {
        let Card { model, minor, .. } = self.cards[gpu];
        let peers = (0..).zip(&self.levels[gpu]).filter(|&(index, _)| index != gpu as u32);
        let nvlinks = self.nvlinks(gpu, addresses);
        let is_switched = nvlinks.iter().any(|link| link.to_switch);
        let text = |is_given: bool, text: &str| is_given.then(|| Value::Text(text.into()));
        let wear = model.wear.iter().map(|&name| (name, Some(Value::Integer(0))));
        let attributes = [
            ("memory", model.memory_mib.map(|mib| Value::Integer(mib << 20))),
            ("memory-reserved", model.reserved_mib.map(|mib| Value::Integer(mib << 20))),
            ("display-active", Some(Value::Flag(false))),
            ("persistence-mode", Some(Value::Flag(true))),
            ("nvlinks-inactive", (!nvlinks.is_empty()).then_some(Value::Integer(0))),
            ("fabric-manager", text(is_switched, "running")),
            ("fabric", text(is_switched && model.reports_fabric, "ready")),
            ("fabric-health", text(is_switched && model.reports_fabric, "healthy")),
            ("compute-capability", model.capability.map(|text| Value::Text(text.into()))),
            ("mig-enabled", model.has_mig.then_some(Value::Flag(false))),
            ("memory-used", model.memory_mib.map(|_| Value::Integer(0))),
            ("utilisation", Some(Value::Real(0.0))),
            ("temperature", Some(Value::Integer(31 + i64::from(minor % 5)))),
            ("power", Some(Value::Real(52.5 + f64::from(minor % 7)))),
            ("throttle-reasons", Some(Value::Integer(THROTTLED_AS_IDLE))),
            ("ecc-corrected", Some(Value::Integer(0))),
            ("ecc-uncorrected", Some(Value::Integer(0))),
        ];
        let attributes = attributes.into_iter().chain(wear);
        Gpu {
            index: gpu as u32,
            uuid: self.uuid(gpu),
            name: model.name.into(),
            pci: addresses.gpus[gpu].clone(),
            minor,
            nvlinks,
            peers: peers.map(|(index, &level)| Peer { index, level: level as u32 }).collect(),
            instances: Vec::new(),
            processes: Some(Vec::new()),
            attributes: attributes.filter_map(|(k, v)| Some((k.into(), v?))).collect(),
        }
    }

    fn nvlinks(&self, gpu: usize, addresses: &Addresses) -> Vec<NvLink> {
        let version = self.cards[gpu].model.nvlink_version;
        let to_switch = matches!(self.fabric, Fabric::Switched { .. });
        let link = |remote: &String| NvLink { remote: Some(remote.clone()), to_switch, version };
        match &self.fabric {
            Fabric::Direct(counts) => {
                let peers = addresses.gpus.iter().zip(&counts[gpu]);
                peers.flat_map(|(peer, &count)| vec![link(peer); count as usize]).collect()
            }
            Fabric::Switched { links, boards, switches_per_board, .. } => {
                let first = gpu * boards / self.cards.len() * switches_per_board;
                let switches = &addresses.switches[first..first + switches_per_board];
                switches.iter().cycle().take(links[gpu] as usize).map(link).collect()
            }
        }
    }
}
