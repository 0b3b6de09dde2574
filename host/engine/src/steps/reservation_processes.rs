//! The user's processes that still compute when a reservation ends. They are the lease's, and end
//! with it. Having a device open is not enough to be signalled, since a monitor does that too.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_core::Lease;
use hostler_linux::{Job, Process, describe, process_group};

use crate::Engine;
use crate::processes::compute_query::ComputeQuery;
use crate::processes::outsiders::{holding, name, unleased, untrusted, without_desktop};
use crate::processes::{POLL_INTERVAL, owners, pause, stderr};
use crate::runtime::off_thread;

/// Lets a driver notice that a process has ended.
const DRIVER_DELAY: Duration = Duration::from_millis(20);

/// Returns when none of the user's processes computes on the devices under this lease.
pub async fn terminate(engine: &Engine, lease: &Lease) {
    // After a restart, the plugins that can tell are still loading.
    engine.discovered().await;
    let uid = lease.user.uid;
    let (mut kill_at, mut signalled) = (None, BTreeSet::new());
    let mut query = ComputeQuery::new(engine, lease);
    let kept = lease.split_from().and_then(|id| engine.state().ledger().get(id).cloned());
    let mut kept = kept.as_ref().map(|kept| (kept, ComputeQuery::new(engine, kept)));
    loop {
        let Found { computing: mut listed, unknown } = find(engine, lease, &mut query).await;
        let pids = &listed | &unknown;
        if pids.is_empty() {
            return engine.state().set_blockers(lease.id, Vec::new());
        }
        if let Some((kept, query)) = &mut kept {
            listed = without_commands_on(engine, kept, query, listed).await;
        }
        let jobs = Vec::from_iter(engine.state().isolation.jobs().map(|(_, job)| job.clone()));
        let own = off_thread(move || open_signallable(uid, &listed, &jobs)).await;
        let new = own.iter().map(Process::id).filter(|id| !signalled.contains(id));
        stderr::announce_leftovers(engine, lease, new.map(|id| id.pid).collect(), None).await;
        if !own.is_empty() {
            kill_at.get_or_insert(Instant::now() + engine.settings().leases.kill_after);
        }
        let grace = kill_at.and_then(|at: Instant| at.checked_duration_since(Instant::now()));
        for process in &own {
            let sent = match (signalled.insert(process.id()), grace) {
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
        engine.state().set_blockers(lease.id, blockers);
        pause(&pids, grace.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL)).await;
        tokio::time::sleep(DRIVER_DELAY).await;
    }
}

/// Leaves out the processes whose group also computes on the devices that a reservation has kept.
async fn without_commands_on(
    engine: &Engine,
    kept: &Lease,
    query: &mut ComputeQuery<'_>,
    mut pids: BTreeSet<i32>,
) -> BTreeSet<i32> {
    let Found { computing, unknown } = find(engine, kept, query).await;
    off_thread(move || {
        let groups =
            BTreeSet::from_iter(computing.union(&unknown).filter_map(|&it| process_group(it)));
        pids.retain(|&pid| process_group(pid).is_some_and(|group| !groups.contains(&group)));
        pids
    })
    .await
}

/// Whether any of the user's processes computes on the devices, or may.
pub async fn any(engine: &Engine, lease: &Lease) -> bool {
    engine.discovered().await;
    let found = find(engine, lease, &mut ComputeQuery::new(engine, lease)).await;
    !found.computing.is_empty() || !found.unknown.is_empty()
}

/// Processes of its user that no other lease on its devices has.
struct Found {
    /// A vendor lists them on its devices.
    computing: BTreeSet<i32>,
    /// They have a device open whose vendor cannot say who computes. It may be able to later.
    unknown: BTreeSet<i32>,
}

async fn find(engine: &Engine, lease: &Lease, query: &mut ComputeQuery<'_>) -> Found {
    let (mut computing, mut unknown) = (BTreeSet::new(), BTreeSet::new());
    // The search for outsiders comes next, and reports this error.
    let mut open = holding(engine, lease).await.unwrap_or_default().into_iter();
    for held in lease.devices() {
        let open = of_user(engine, lease, open.next().unwrap_or_default()).await;
        match query.processes(&held.id, &open).await {
            Some(listed) => computing.extend(unleased(engine, lease, held, listed).await),
            None => {
                let open = without_desktop(held, open).await;
                unknown.extend(unleased(engine, lease, held, open).await);
            }
        }
    }
    Found { computing: of_user(engine, lease, computing).await, unknown }
}

async fn of_user(engine: &Engine, lease: &Lease, pids: BTreeSet<i32>) -> BTreeSet<i32> {
    let uid = lease.user.uid;
    let pids = untrusted(engine, pids).await.into_iter();
    off_thread(move || pids.filter(|pid| owners::runs_as(pid.cast_unsigned(), uid)).collect()).await
}

/// Opens those of the processes that may be signalled. This may block.
fn open_signallable(uid: u32, pids: &BTreeSet<i32>, jobs: &[Arc<Job>]) -> Vec<Process> {
    // Containers and services run as root whoever started them.
    if uid == 0 {
        return Vec::new();
    }
    let mut processes = Vec::from_iter(pids.iter().filter_map(|&pid| Process::open(pid).ok()?));
    // The owner is checked after opening, in case the pid has been reused.
    processes.retain(|process| describe(process.id().pid).uid == Some(uid));
    for job in jobs {
        let Ok(members) = job.pids() else { return Vec::new() };
        processes.retain(|process| !members.contains(&process.id().pid));
    }
    processes
}
