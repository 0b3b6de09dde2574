//! The user's processes that still compute when a reservation ends. They are the lease's, and end
//! with it. Having a device open is not enough to be signalled, since a monitor does that too.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_core::Lease;
use hostler_linux::{Job, Process, describe};

use crate::node::{Node, off_thread};
use crate::outsiders::{name, unleased, untrusted};
use crate::supervision::{LOOK_AGAIN, pause};
use crate::{activity, discovery};

/// Lets a driver notice that a process has ended.
const A_MOMENT: Duration = Duration::from_millis(20);

/// Returns when no process of its user computes on its devices on its account.
pub async fn end(node: &Node, lease: &Lease) {
    // After a restart, the plugins that can tell are still loading.
    node.discovered().await;
    let uid = lease.user.uid;
    let kill_at = Instant::now() + node.config().leases.kill_after;
    let mut asked = BTreeSet::new();
    loop {
        let pids = computing(node, lease).await;
        if pids.is_empty() {
            return node.books().set_blockers(lease.id, Vec::new());
        }
        let jobs = Vec::from_iter(node.books().jobs().map(|(_, job)| job.clone()));
        let listed = pids.clone();
        let own = off_thread(move || own(uid, &listed, &jobs)).await;
        let grace = kill_at.checked_duration_since(Instant::now());
        for process in &own {
            let sent = match (asked.insert(process.id()), grace) {
                (_, None) => process.kill(),
                (true, _) => process.terminate(),
                _ => Ok(()),
            };
            if let Err(error) = sent {
                tracing::warn!(lease = lease.id.0, "{error}");
            }
        }
        let mut blockers = name(&pids, true).await;
        for blocker in &mut blockers {
            blocker.outside = own.iter().all(|process| process.id().pid != blocker.pid);
        }
        node.books().set_blockers(lease.id, blockers);
        pause(&pids, grace.unwrap_or(LOOK_AGAIN).min(LOOK_AGAIN)).await;
        tokio::time::sleep(A_MOMENT).await;
    }
}

/// Those of its user that a vendor lists on its devices, and that no other lease there has.
async fn computing(node: &Node, lease: &Lease) -> BTreeSet<i32> {
    let mut all = BTreeSet::new();
    for held in lease.devices() {
        let listed = discovery::processes(node, &held.id).await.unwrap_or_default();
        all.extend(unleased(node, lease, held, listed).await);
    }
    let uid = lease.user.uid;
    let pids = untrusted(node, all).await.into_iter();
    off_thread(move || pids.filter(|pid| activity::runs_as(pid.cast_unsigned(), uid)).collect())
        .await
}

/// Those that may be signalled. It may block.
fn own(uid: u32, pids: &BTreeSet<i32>, jobs: &[Arc<Job>]) -> Vec<Process> {
    // Containers and services run as root whoever started them.
    if uid == 0 {
        return Vec::new();
    }
    let mut processes = Vec::from_iter(pids.iter().filter_map(|&pid| Process::open(pid).ok()?));
    // Asked of the process that is now held, in case its number has passed to another.
    processes.retain(|process| describe(process.id().pid).uid == Some(uid));
    for job in jobs {
        let Ok(members) = job.pids() else { return Vec::new() };
        processes.retain(|process| !members.contains(&process.id().pid));
    }
    processes
}
