//! Says why a set was chosen.

use crate::fabric::{Fabric, Pcie, Route, Speed, speed_of};
use crate::search::{How, Options, Pick};

/// More devices than this are counted, not named.
const MAX_NAMED: usize = 8;

pub fn explain(fabric: &Fabric, options: &Options, pick: &Pick) -> String {
    let devices = &pick.devices[..];
    let names = names(fabric, devices);
    let (is, was, one) =
        if devices.len() == 1 { ("is", "was", "one") } else { ("are", "were", "ones") };
    let forced = options.free.len() == devices.len();
    let mut reason = match (&pick.how, devices) {
        _ if options.named == devices.len() => return format!("{names} {was} asked for by name"),
        (How::Beside, _) | (_, [_]) if forced => format!("{names} {is} the only {one} free"),
        (How::Beside, _) => format!("{names} {is} the nearest to the job's other devices"),
        (_, [_]) => format!("{names} is free, and taking it keeps the best-linked sets whole"),
        (&How::Ring { slowest, proven }, _) => {
            let rank = if forced { "only" } else { "fastest" };
            let among = match (proven, options.named) {
                (false, _) => "found",
                (true, 0) => "free",
                (true, _) => "free with what was asked for by name",
            };
            let (hop, ring) = (hop(fabric, devices, slowest), devices.len() > 2);
            match hop {
                Route::SameCard => format!("{names} are partitions of one card"),
                Route::Unknown => format!("{names} are free, and no link joins them all"),
                _ if !ring => {
                    format!("{names} are joined by {}, the {rank} pair {among}", words(&hop))
                }
                _ => format!(
                    "{names} form the {rank} ring {among}, with no hop slower than {}",
                    words(&hop)
                ),
            }
        }
    };
    if options.last_resort {
        reason += " (too few are known to be healthy)";
    }
    reason
}

fn names(fabric: &Fabric, devices: &[usize]) -> String {
    if devices.len() > MAX_NAMED {
        return format!("these {} {}s", devices.len(), fabric.device(devices[0]).class);
    }
    let mut names = String::new();
    for (position, &device) in devices.iter().enumerate() {
        if position > 0 {
            names += if position + 1 == devices.len() { " and " } else { ", " };
        }
        names += &fabric.device(device).label();
    }
    names
}

/// A route of that speed within the set.
fn hop<'a>(fabric: &'a Fabric, devices: &[usize], speed: Speed) -> Route<'a> {
    let route = devices.iter().find_map(|&a| {
        let weights = fabric.weights(a);
        devices.iter().find(|&&b| speed_of(weights[b]) == speed).map(|&b| fabric.route(a, b))
    });
    route.unwrap_or(Route::Unknown)
}

fn words(route: &Route) -> String {
    match route {
        Route::Fabric(link) => {
            let (count, s) = (link.count, if link.count == 1 { "" } else { "s" });
            match link.kind.as_str() {
                "nvlink" => format!("{count} NVLink{s}"),
                "nvswitch" => format!("{count} NVLink{s} through NVSwitch"),
                kind => format!("{count} {kind} link{s}"),
            }
        }
        Route::Pcie(Pcie::SameBoard) => "PCIe on one board".into(),
        Route::Pcie(Pcie::Switch) => "one PCIe switch".into(),
        Route::Pcie(Pcie::Switches) => "several PCIe switches".into(),
        Route::Pcie(Pcie::HostBridge) => "a PCIe host bridge".into(),
        Route::Pcie(Pcie::NumaNode) => "PCIe within one NUMA node".into(),
        Route::Pcie(Pcie::System) | Route::Unknown => "the link between CPUs".into(),
        Route::SameCard => "one card".into(),
    }
}
