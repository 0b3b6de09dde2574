//! Finds the devices of a lease that the kernel cannot guard against other jobs.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use hostler_core::{Allocation, DeviceId, DeviceNode, Inventory, Lease, Scope, and_list};

/// Returns the devices without a guarded node of their own, such as a NIC that every job may open.
pub fn unguarded(inventory: &Inventory, lease: &Lease) -> Vec<DeviceId> {
    let others_numbers = LazyCell::new(|| {
        let held = BTreeSet::from_iter(lease.devices().iter().map(|held| &held.id));
        let others = inventory.devices().iter().filter(|it| !held.contains(&it.id));
        BTreeSet::from_iter(others.flat_map(|it| &it.nodes).map(|node| node.number))
    });
    let is_own = |node: &DeviceNode| !others_numbers.contains(&node.number);
    let is_guarded = |held: &&Allocation| {
        let guarded = || held.nodes.iter().filter(|it| it.guarded().is_some());
        guarded().any(|it| it.scope == Scope::Exclusive) || guarded().any(is_own)
    };
    lease.devices().iter().filter(|held| !is_guarded(held)).map(|held| held.id.clone()).collect()
}

pub fn warning(inventory: &Inventory, lease: &Lease, unguarded: &[DeviceId]) -> String {
    let rest = if unguarded.len() < lease.devices().len() {
        "; its other devices are guarded"
    } else {
        ""
    };
    format!(
        "this lease is advisory for {}, which the kernel does not guard against other jobs{rest}",
        and_list(unguarded.iter().map(|id| inventory.label_of(id)))
    )
}
