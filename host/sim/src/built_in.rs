//! The nodes that have a name.

use crate::machine::{Card, Fabric, Level, Machine, Model, square};

pub const BUILT_IN: &[&str] = &["dgx1-v100", "hgx-h100", "dgx2-v100", INSTINCT, MIXED];

/// The node that has only AMD GPUs.
pub const INSTINCT: &str = "mi300x";

/// The node that has other vendors' devices too.
pub const MIXED: &str = "mixed";

pub const FIRST_NVSWITCH: u16 = 0x1ac2;
pub const THIRD_NVSWITCH: u16 = 0x22a3;

/// A pasted matrix does not name its GPUs, so nothing is claimed about them.
pub const UNNAMED: Model = Model {
    name: "NVIDIA GPU",
    device_id: 0x1db1,
    class: 0x03_02_00,
    memory_mib: None,
    reserved_mib: None,
    wear: &[],
    capability: None,
    nvlink_version: None,
    has_mig: false,
    reports_fabric: false,
};

/// The attributes with which GPUs before Ampere report worn memory.
const PAGES: &[&str] = &["pages-retired-corrected", "pages-retired-uncorrected", "pages-pending"];
/// The same for later GPUs. Only those from Hopper on have the first attribute.
const ROWS: &[&str] = &[
    "memory-unrepairable",
    "rows-remapped-corrected",
    "rows-remapped-uncorrected",
    "rows-pending",
    "rows-failed",
    "sram-threshold-exceeded",
    "channel-repair-pending",
    "tpc-repair-pending",
];
const ROWS_BEFORE_HOPPER: &[&str] = ROWS.split_at(1).1;

const fn model(name: &'static str, device_id: u16, mib: i64, capability: &'static str) -> Model {
    Model { name, device_id, memory_mib: Some(mib), capability: Some(capability), ..UNNAMED }
}

const V100_SXM2: Model = Model {
    nvlink_version: Some(2),
    wear: PAGES,
    ..model("Tesla V100-SXM2-32GB", 0x1db5, 32768, "7.0")
};
const V100_SXM3: Model = Model { name: "Tesla V100-SXM3-32GB", device_id: 0x1db8, ..V100_SXM2 };
const H100: Model = Model {
    nvlink_version: Some(6),
    has_mig: true,
    reports_fabric: true,
    reserved_mib: Some(480),
    wear: ROWS,
    ..model("NVIDIA H100 80GB HBM3", 0x2330, 81559, "9.0")
};
const RTX_A6000: Model = Model {
    nvlink_version: Some(5),
    class: 0x03_00_00,
    wear: ROWS_BEFORE_HOPPER,
    ..model("NVIDIA RTX A6000", 0x2230, 49140, "8.6")
};
const L40S: Model = Model {
    reserved_mib: Some(609),
    wear: ROWS_BEFORE_HOPPER,
    ..model("NVIDIA L40S", 0x26b9, 46068, "8.9")
};
const T4: Model =
    Model { reserved_mib: Some(448), wear: PAGES, ..model("Tesla T4", 0x1eb8, 15360, "7.5") };

const CUBE_MESH: [[u32; 8]; 8] = [
    [0, 1, 1, 2, 2, 0, 0, 0],
    [1, 0, 2, 1, 0, 2, 0, 0],
    [1, 2, 0, 2, 0, 0, 1, 0],
    [2, 1, 2, 0, 0, 0, 0, 1],
    [2, 0, 0, 0, 0, 1, 1, 2],
    [0, 2, 0, 0, 1, 0, 2, 1],
    [0, 0, 1, 0, 1, 2, 0, 2],
    [0, 0, 0, 1, 2, 1, 2, 0],
];

pub fn machine(name: &str) -> Option<Machine> {
    let (cards, levels, fabric) = match name {
        "dgx1-v100" => (
            two_sockets(20, (0..8).map(|minor| (V100_SXM2, minor))),
            nested(8, &[(2, Level::Switch), (4, Level::HostBridge)]),
            Fabric::Direct(square(8, |a, b| CUBE_MESH[a][b])),
        ),
        "hgx-h100" => (
            two_sockets(56, [2, 3, 0, 1, 6, 7, 4, 5].into_iter().map(|minor| (H100, minor))),
            nested(8, &[(4, Level::NumaNode)]),
            Fabric::Switched {
                links: vec![18; 8],
                boards: 1,
                switches_per_board: 4,
                device_id: THIRD_NVSWITCH,
            },
        ),
        "dgx2-v100" => (
            two_sockets(24, (0..16).map(|minor| (V100_SXM3, minor))),
            nested(16, &[(2, Level::Switch), (4, Level::Switches), (8, Level::NumaNode)]),
            Fabric::Switched {
                links: vec![6; 16],
                boards: 2,
                switches_per_board: 6,
                device_id: FIRST_NVSWITCH,
            },
        ),
        // The minors have a gap, as after a card was given to a virtual machine.
        MIXED => (
            two_sockets(16, [(RTX_A6000, 0), (RTX_A6000, 1), (L40S, 3), (T4, 4)].into_iter()),
            square(4, |a, b| match (a / 2, b / 2) {
                (0, 0) => Level::HostBridge,
                (1, 1) => Level::NumaNode,
                _ => Level::System,
            }),
            Fabric::Direct(square(4, |a, b| if a + b == 1 { 4 } else { 0 })),
        ),
        _ => return None,
    };
    Some(Machine { identity: name.into(), cards, levels, fabric })
}

/// Gives half of the GPUs to each socket, which has `cores` cores of two threads.
fn two_sockets(cores: u32, gpus: impl ExactSizeIterator<Item = (Model, u32)>) -> Vec<Card> {
    let count = gpus.len() as u32;
    let card = |(index, (model, minor))| {
        let socket = index * 2 / count;
        let threads =
            [socket, socket + 2].map(|n| format!("{}-{}", n * cores, (n + 1) * cores - 1));
        Card { model, minor, numa_node: Some(socket), cpus: Some(threads.join(",")) }
    };
    (0u32..).zip(gpus).map(card).collect()
}

/// Each run of so many GPUs is joined at that level; the smallest comes first.
fn nested(count: usize, runs: &[(usize, Level)]) -> Vec<Vec<Level>> {
    square(count, |a, b| {
        let shared = runs.iter().find(|(length, _)| a / length == b / length);
        shared.map_or(Level::System, |&(_, level)| level)
    })
}
