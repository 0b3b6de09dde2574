//! Finds the processes outside a job that keep its devices from the next lease.

use std::collections::BTreeSet;

use hostler_core::{Allocation, Blocker, DeviceNode, Lease, Scope, WHOLE, blocked_by};
use hostler_linux::{describe, desktop, holders};

use super::compute_query::ComputeQuery;
use super::{POLL_INTERVAL, owners, pause};
use crate::runtime::off_thread;
use crate::{Engine, accounts};

const MAX_BLOCKERS: usize = 8;

/// Waits for processes that left the job, or never were in it, to close its devices.
pub async fn wait_for_holders(engine: &Engine, lease: &Lease) {
    let mut query = ComputeQuery::new(engine, lease);
    loop {
        let pids = match find(engine, lease, &mut query).await {
            Ok(pids) if pids.is_empty() => return,
            Ok(pids) => pids,
            Err(error) => {
                tracing::warn!(lease = lease.id.0, "{error}");
                BTreeSet::new()
            }
        };
        let blockers = name(&pids, true).await;
        if engine.state().notes.blockers(lease.id) != blockers {
            tracing::warn!(lease = lease.id.0, "{}", blocked_by(&blockers));
            engine.state().set_blockers(lease.id, blockers);
        }
        pause(&pids, POLL_INTERVAL).await;
    }
}

/// For each of a lease's devices, the processes that have it open.
pub async fn holding(engine: &Engine, lease: &Lease) -> Result<Vec<BTreeSet<i32>>, String> {
    let exclusive = |held: &Allocation| -> Vec<DeviceNode> {
        held.nodes.iter().filter(|node| node.scope == Scope::Exclusive).cloned().collect()
    };
    engine.holder_search.find(lease.devices().iter().map(exclusive).collect()).await
}

async fn find(
    engine: &Engine,
    lease: &Lease,
    query: &mut ComputeQuery<'_>,
) -> Result<BTreeSet<i32>, String> {
    let (devices, mut outsiders) = (lease.devices(), BTreeSet::new());
    if devices.is_empty() {
        return Ok(outsiders);
    }
    let open = holding(engine, lease).await?;
    for (held, open) in devices.iter().zip(open) {
        let open = untrusted(engine, open).await;
        if open.is_empty() {
            continue;
        }
        // A monitoring tool has every device open without computing, and must not block a lease.
        let pids = match query.processes(&held.id, &open).await {
            Some(pids) => untrusted(engine, pids).await,
            None => without_desktop(held, open).await,
        };
        outsiders.extend(if held.share < WHOLE {
            unleased(engine, lease, held, pids).await
        } else {
            pids
        });
    }
    Ok(outsiders)
}

/// Leaves out the desktop's processes, if a desktop can use this device.
pub async fn without_desktop(held: &Allocation, pids: BTreeSet<i32>) -> BTreeSet<i32> {
    if !desktop::can_use(&held.class, &held.nodes) {
        return pids;
    }
    off_thread(move || pids.into_iter().filter(|&pid| !desktop::includes(pid)).collect()).await
}

/// Leaves out the processes of the other leases on a shared device.
pub async fn unleased(
    engine: &Engine,
    lease: &Lease,
    held: &Allocation,
    pids: BTreeSet<i32>,
) -> BTreeSet<i32> {
    let claimants = owners::claimants(&engine.state(), &held.id);
    let own = claimants.iter().position(|it| it.lease == lease.id);
    let pids = pids.into_iter().map(i32::cast_unsigned).collect();
    let mut owned = off_thread(move || owners::classify(&pids, &claimants)).await;
    // A reservation still has processes of its own, beside those of the jobs on it.
    let mut pids = own.map(|at| owned.own.remove(at)).unwrap_or_default();
    pids.retain(|pid| owned.own.iter().all(|other| !other.contains(pid)));
    pids.extend(owned.unleased);
    pids.into_iter().map(u32::cast_signed).collect()
}

pub async fn untrusted(engine: &Engine, mut pids: BTreeSet<i32>) -> BTreeSet<i32> {
    if pids.is_empty() {
        return pids;
    }
    let services = engine.settings().isolation.system_services.clone();
    off_thread(move || {
        pids.retain(|&pid| !holders::is_trusted(pid, &services));
        pids
    })
    .await
}

pub async fn name(pids: &BTreeSet<i32>, outside: bool) -> Vec<Blocker> {
    let pids: Vec<i32> = pids.iter().copied().take(MAX_BLOCKERS).collect();
    let blocker = move |pid| {
        let process = describe(pid);
        Blocker { pid, program: process.name, user: process.uid.map(accounts::name_of), outside }
    };
    off_thread(move || pids.into_iter().map(blocker).collect()).await
}
