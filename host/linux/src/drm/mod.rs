//! Measures what processes use of a GPU or an accelerator, from the counters that DRM drivers show
//! in `/proc/PID/fdinfo`.

mod fdinfo;
mod meter;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;

use hostler_core::{DeviceNode, Scope};
use rustix::fs::OFlags;

use self::fdinfo::Client;
pub use self::meter::{Holding, Interval, Meter};
use crate::description::flags_in;
use crate::holders::{Descriptors, Identity};

/// Whether the counters of a node's descriptors are those of one device alone.
pub fn has_counters(node: &DeviceNode) -> bool {
    let is_drm = ["/dev/dri", "/dev/accel"].iter().any(|folder| node.claim.starts_with(folder));
    is_drm && node.scope != Scope::Shared
}

/// A device's nodes, and the processes that may have them open.
pub struct Target {
    pub nodes: Vec<DeviceNode>,
    pub pids: BTreeSet<u32>,
}

/// For each target, what its processes have open of it. Each process is looked at once. It may
/// block in a driver.
pub fn scan(targets: &[Target]) -> Vec<BTreeMap<u32, Holding>> {
    let identify = |node: &DeviceNode| Some((Identity::of_node(node)?, has_counters(node)));
    let nodes = targets.iter().map(|target| target.nodes.iter().filter_map(identify).collect());
    let nodes: Vec<BTreeMap<Identity, bool>> = nodes.collect();
    let mut found = vec![BTreeMap::new(); targets.len()];
    for &pid in BTreeSet::from_iter(targets.iter().flat_map(|target| &target.pids)) {
        let open = Descriptors::of(pid.cast_signed());
        for ((target, nodes), found) in targets.iter().zip(&nodes).zip(&mut found) {
            if !target.pids.contains(&pid) {
                continue;
            }
            let holding = match &open {
                Ok(open) if !open.is_hidden => holding(open, nodes),
                _ => Holding { clients: Vec::new(), is_opaque: true },
            };
            if holding.is_opaque || !holding.clients.is_empty() {
                found.insert(pid, holding);
            }
        }
    }
    found
}

/// `nodes` says for each node of the device whether it has counters.
fn holding(open: &Descriptors, nodes: &BTreeMap<Identity, bool>) -> Holding {
    let mut holding = Holding::default();
    for (fd, file) in &open.files {
        let Some(&has_counters) = nodes.get(file) else { continue };
        let info = match std::fs::read_to_string(open.task.join("fdinfo").join(fd)) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            info => info.unwrap_or_default(),
        };
        if flags_in(&info).is_some_and(|flags| flags.contains(OFlags::PATH)) {
            continue;
        }
        match Client::parse(&info) {
            Some(client) if has_counters => holding.clients.push(client),
            _ => holding.is_opaque = true,
        }
    }
    holding
}
