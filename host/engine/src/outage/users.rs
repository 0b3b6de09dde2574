//! Finds who still uses some cards. Each answer completes "it waits for".

use std::collections::BTreeSet;
use std::time::Duration;

use hostler_core::{
    Allocation, Device, DeviceNode, Lease, Reach, Scope, Value, and_list, printable,
};
use hostler_linux::holders::is_trusted;
use tokio::time::timeout;

use crate::processes::outsiders;
use crate::runtime::off_thread;
use crate::{Engine, NodeState};

const LEASES_NAMED: usize = 4;
/// A plugin that takes longer cannot list the processes, as is common for a failed device.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// The maintenance, the leases or the clean-up that come first.
pub(super) fn claims(state: &NodeState, cards: &[Device]) -> Option<String> {
    let (ledger, reach) = (state.ledger(), Reach::of(cards));
    if ledger.maintenance().is_some() {
        return Some("the maintenance to end".into());
    }
    let listed = || reach.within(ledger.inventory());
    let mut ids = BTreeSet::from_iter(listed().flat_map(|(at, _)| ledger.holders(at)));
    // A lease keeps a device that has left the inventory.
    let is_covered = |held: &Allocation| reach.covers_id(&held.id, held.parent.as_ref());
    let holds = |it: &&Lease| it.within.is_none() && it.devices().iter().any(is_covered);
    ids.extend(ledger.holding().filter(holds).map(|lease| lease.id));
    if !ids.is_empty() {
        let named =
            ids.iter().take(LEASES_NAMED).filter_map(|&id| ledger.get(id)).map(Lease::label);
        let more = ids.len().checked_sub(LEASES_NAMED).filter(|&more| more > 0);
        let more = more.map(|more| format!("{more} more"));
        return Some(format!("{} to end", and_list(named.chain(more))));
    }
    let (_, unclean) = listed().find(|&(at, _)| state.awaits_clean_up(at))?;
    Some(format!("{} to be cleaned", unclean.label()))
}

/// The processes that have a card open, or else those that its plugin lists. The daemon may be
/// unable to see the latter.
pub(super) async fn processes(
    engine: &Engine,
    cards: &[Device],
    services: &[String],
) -> Option<String> {
    if let Some(holders) = holders(engine, cards, services).await {
        return Some(holders);
    }
    engine.machine.driver_open().await;
    let (inventory, reach) = (engine.state().ledger().inventory().clone(), Reach::of(cards));
    let mut pids = BTreeSet::new();
    for (at, device) in reach.within(&inventory) {
        let device = device.clone();
        let asked = engine.ask_plugin(inventory.plugin(at), move |it| it.processes(&device));
        if let Ok(Ok(Some(listed))) = timeout(LIST_TIMEOUT, asked).await {
            pids.extend(listed.into_iter().map(u32::cast_signed));
        }
    }
    name(engine, pids, services).await
}

/// The processes that have a card open. Unlike for a lease, monitors and desktops count.
pub(super) async fn holders(
    engine: &Engine,
    cards: &[Device],
    services: &[String],
) -> Option<String> {
    match engine.holder_search.find(vec![nodes(engine, cards)]).await {
        Ok(found) => name(engine, found.into_iter().flatten().collect(), services).await,
        Err(error) => Some(format!("a search for processes that works: {error}")),
    }
}

/// The nodes that reach these cards and no other device.
fn nodes(engine: &Engine, cards: &[Device]) -> Vec<DeviceNode> {
    let (inventory, reach) = (engine.state().ledger().inventory().clone(), Reach::of(cards));
    let (own, others): (Vec<_>, Vec<_>) =
        inventory.devices().iter().partition(|it| reach.covers(it));
    let own = || own.iter().copied().chain(cards);
    let of_others = BTreeSet::from_iter(others.iter().flat_map(|it| &it.nodes).map(|it| &it.path));
    let is_own = |node: &&DeviceNode| match node.scope {
        Scope::Exclusive => true,
        Scope::Shared => !of_others.contains(&node.path),
        Scope::Control => false,
    };
    let root = engine.machine.cached_hardware().root;
    let denied = own().filter_map(|device| match device.attributes.get("denied-nodes") {
        Some(Value::Text(paths)) => Some(paths.split(',')),
        _ => None,
    });
    let denied = denied.flatten().map(|claim| DeviceNode {
        path: root.join(claim.trim_start_matches('/')),
        claim: claim.into(),
        scope: Scope::Exclusive,
        number: None,
    });
    own().flat_map(|device| &device.nodes).filter(is_own).cloned().chain(denied).collect()
}

/// Leaves out the daemon's own workers, and the `services` that the operator trusts too.
async fn name(engine: &Engine, mut pids: BTreeSet<i32>, services: &[String]) -> Option<String> {
    let mut trusted = engine.settings().isolation.system_services.clone();
    trusted.retain(|name| services.contains(name));
    let pids = off_thread(move || {
        pids.retain(|&pid| !is_trusted(pid, &trusted));
        pids
    });
    let blockers = outsiders::name(&pids.await, true).await;
    let names = blockers.iter().map(|it| match &it.user {
        Some(user) => format!("{} ({}, {user})", it.pid, printable(&it.program)),
        None => it.pid.to_string(),
    });
    match blockers.len() {
        0 => None,
        1 => Some(format!("process {} to close the device", and_list(names))),
        _ => Some(format!("processes {} to close the device", and_list(names))),
    }
}
