//! Keeps a pod from the devices that are not its own, which its runtime does not do if it is
//! privileged.

use std::collections::BTreeSet;

use hostler_core::{DeviceId, DeviceNode, DeviceNumber, Inventory};
use hostler_engine::Engine;
use hostler_engine::runtime::off_thread;
use hostler_linux::{Version, deny_to_pod};

/// Vendors number a container's devices from 0, which is right only if it can open no others. A
/// privileged one could, so its pod is denied them. False if this node has no way to do that.
pub async fn confine_pod(engine: &Engine, pod_uid: &str, own: &[DeviceId]) -> Result<bool, String> {
    if engine.isolator.version() != Ok(Version::V2) {
        return Ok(false);
    }
    let denied = other_nodes(engine.state().ledger().inventory(), own);
    let pod_uid = pod_uid.to_owned();
    off_thread(move || deny_to_pod(&pod_uid, &denied)).await.map_err(|error| error.to_string())
}

/// The nodes of the other devices from the same plugins as a pod's. It keeps those of any other
/// plugin, since a pod with GPUs is often privileged in order to reach the NICs.
fn other_nodes(inventory: &Inventory, own: &[DeviceId]) -> BTreeSet<DeviceNumber> {
    let own = BTreeSet::from_iter(own.iter().filter_map(|id| inventory.position(id)));
    let plugins = BTreeSet::from_iter(own.iter().map(|&at| inventory.plugin(at)));
    let alike = (0..inventory.devices().len()).filter(|&at| plugins.contains(inventory.plugin(at)));
    let nodes = |at: usize| inventory.devices()[at].nodes.iter().filter_map(DeviceNode::guarded);
    &BTreeSet::from_iter(alike.flat_map(nodes)) - &own.into_iter().flat_map(nodes).collect()
}
