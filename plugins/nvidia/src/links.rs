//! How GPUs reach each other.

use hostler_sdk::nvml::{Gpu, Nvlink};
use hostler_sdk::{Device, Link};

/// Positions are those in `devices`, which also has the GPUs that NVML cannot describe.
pub fn between(gpus: &[Gpu], devices: &[Device]) -> Vec<Link> {
    let place = |gpu: &Gpu| Some(devices.iter().position(|device| device.id == gpu.uuid)? as u32);
    let placed: Vec<(u32, &Gpu)> = gpus.iter().filter_map(|gpu| Some((place(gpu)?, gpu))).collect();
    let mut links = Vec::new();
    for (at, &(a, one)) in placed.iter().enumerate() {
        for &(b, other) in &placed[at + 1..] {
            let link = |kind: &str, bundle: Bundle| {
                let Bundle { count, bandwidth } = bundle;
                (count > 0).then(|| Link { a, b, kind: kind.into(), count, bandwidth })
            };
            // Both ends see the same wires, but the driver may name the far end of only one.
            links.extend(link("nvlink", direct(one, other).max(direct(other, one))));
            links.extend(link("nvswitch", switched(one).min(switched(other))));
            let peer = one.peers.iter().find(|peer| peer.index == other.index);
            let peer = peer.or_else(|| other.peers.iter().find(|peer| peer.index == one.index));
            let single = Bundle { count: 1, bandwidth: None };
            links.extend(peer.and_then(|peer| link(pcie_kind(peer.level), single)));
        }
    }
    links
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Bundle {
    count: u32,
    bandwidth: Option<u32>,
}

fn direct(from: &Gpu, to: &Gpu) -> Bundle {
    bundle(from, |link| !link.to_switch && link.remote.as_ref() == Some(&to.pci))
}

fn switched(gpu: &Gpu) -> Bundle {
    bundle(gpu, |link| link.to_switch)
}

fn bundle(gpu: &Gpu, belongs: impl Fn(&Nvlink) -> bool) -> Bundle {
    let links = || gpu.nvlinks.iter().filter(|link| belongs(link));
    let bandwidth = links().map(|link| megabytes_a_second(link.version?)).sum();
    Bundle { count: links().count() as u32, bandwidth }
}

/// Of one link, one way. NVML's numbers 1 to 7 stand for NVLink 1, 2, 2.2, 3, 3.1, 4 and 5.
fn megabytes_a_second(version: u32) -> Option<u32> {
    match version {
        0 => None,
        1 => Some(20_000),
        2..=6 => Some(25_000),
        7.. => Some(50_000),
    }
}

fn pcie_kind(level: u32) -> &'static str {
    match level {
        0 => "same-board",
        1..=10 => "pcie-switch",
        11..=20 => "pcie-switches",
        21..=30 => "host-bridge",
        31..=40 => "numa-node",
        41.. => "system",
    }
}
