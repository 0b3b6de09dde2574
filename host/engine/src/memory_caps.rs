//! Caps the memory of the jobs that have shares, from before their commands start until they are gone.
//!
//! The kernel or the driver keeps each cap, so nothing is stored. The daemon reads the caps back
//! from time to time, because a driver forgets them when it lets go of a device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use hostler_core::{Allocation, DeviceId, Lease, LeaseId, LeaseKind, LeaseState, WHOLE};
use hostler_linux::{Job, MemoryCap, WantedCap, cap_pod_memory};
use tokio::sync::Mutex;

use crate::runtime::off_thread;
use crate::throttle::long_poll;
use crate::{Engine, NodeState};

const START_TIMEOUT: Duration = Duration::from_secs(10);
const SEVERAL_PODS: &str = "several pods have the share, and each of them may take all of it";

/// One share of a lease.
struct Share {
    device: DeviceId,
    /// Its bytes and the device's PCI address, or why it cannot be capped.
    cappable: Result<(u64, Option<String>), &'static str>,
}

fn shared(lease: &Lease) -> impl Iterator<Item = &Allocation> {
    lease.devices().iter().filter(|held| held.share < WHOLE)
}

/// What holds a lease to each of its shares.
pub fn of(state: &NodeState, lease: &Lease) -> BTreeMap<DeviceId, MemoryCap> {
    if let Some(found) = state.notes.caps.get(&lease.id).and_then(|caps| caps.found.clone()) {
        return found;
    }
    let why = match lease.kind {
        LeaseKind::Job { .. } if state.isolation.job(lease.id).is_some() => {
            "the daemon has not checked the cap yet"
        }
        LeaseKind::Job { .. } => "no job has entered the lease yet",
        LeaseKind::Reservation(_) => "a reservation has no cgroup to cap",
        LeaseKind::External(_) => "its manager runs the processes",
    };
    shared(lease).map(|held| (held.id.clone(), MemoryCap::none(why))).collect()
}

fn is_due(state: &NodeState, lease: &Lease) -> bool {
    lease.state() == LeaseState::Active
        && state.isolation.job(lease.id).is_some()
        && shared(lease).next().is_some()
}

fn is_attempted(state: &NodeState, id: LeaseId) -> bool {
    state.notes.caps.get(&id).is_some_and(|caps| caps.found.is_some())
}

/// Locks the state once a lease's job is capped or known not to be. A job's command starts when its
/// client hears that the lease is active, so every such answer must be made under this lock. If the
/// lock were taken anew, a waiting lease could have been granted in between.
pub async fn establish(engine: &Arc<Engine>, id: LeaseId) -> MutexGuard<'_, NodeState> {
    {
        let state = engine.state();
        if !state.ledger().get(id).is_some_and(|it| is_due(&state, it)) || is_attempted(&state, id)
        {
            return state;
        }
    }
    // It has its own task, so that it finishes even if the client hangs up.
    let _ = long_poll(tokio::spawn(refresh(engine.clone(), id))).await;
    engine.state()
}

/// Takes over the caps of the jobs that an earlier daemon left, and then keeps checking all caps.
pub(crate) fn follow(engine: Arc<Engine>) -> impl Future<Output = ()> {
    {
        let mut state = engine.state();
        let running = state.ledger().leases().filter(|it| is_due(&state, it)).map(|it| it.id);
        for id in Vec::from_iter(running) {
            state.notes.caps.entry(id).or_default().is_restored = true;
        }
    }
    async move {
        devices_known(&engine).await;
        loop {
            let mut ids = Vec::from_iter(engine.state().notes.caps.keys().copied());
            // An outer lease comes first, because an inner one must not replace its cap.
            ids.sort_unstable();
            for id in ids {
                refresh(engine.clone(), id).await;
            }
            tokio::time::sleep(engine.settings().health.interval).await;
        }
    }
}

/// A daemon that has just started lists no device until its plugins have loaded.
async fn devices_known(engine: &Engine) {
    let mut started = engine.started.subscribe();
    let _ = tokio::time::timeout(START_TIMEOUT, started.wait_for(|&started| started)).await;
}

fn turn_of(state: &mut NodeState, id: LeaseId) -> Option<Arc<Mutex<()>>> {
    shared(state.ledger().get(id)?).next()?;
    Some(state.notes.caps.entry(id).or_default().turn.clone())
}

fn shares_of(state: &NodeState, lease: &Lease) -> Vec<Share> {
    let devices = state.ledger().inventory().devices();
    let cappable = |held: &Allocation| {
        let bytes = held.memory.ok_or("the device's size is unknown")?;
        let device =
            devices.iter().find(|it| it.id == held.id).ok_or("the device is not listed")?;
        let shares_address = device.pci.is_some()
            && devices.iter().any(|it| it.pci == device.pci && it.id != held.id);
        if held.parent.is_some() || shares_address {
            return Err("only a whole card's memory can be capped, and not a partition's");
        }
        // A driver may count in MiB, and must not round the cap up.
        Ok((bytes >> 20 << 20, device.pci.clone()))
    };
    shared(lease).map(|held| Share { device: held.id.clone(), cappable: cappable(held) }).collect()
}

impl Share {
    /// It may block.
    fn with_cap<T>(&self, engine: &Engine, act: impl FnOnce(&WantedCap) -> T) -> Result<T, String> {
        let (bytes, pci) = self.cappable.clone()?;
        let regions = pci.map(|pci| engine.isolator.memory_regions(&pci)).unwrap_or_default();
        let device = self.device.as_str();
        let limits = engine.machine.memory_limits(device, regions)?;
        Ok(act(&WantedCap { device, bytes, limits: &*limits }))
    }
}

async fn refresh(engine: Arc<Engine>, id: LeaseId) {
    let Some(turn) = turn_of(&mut engine.state(), id) else { return };
    let _turn = turn.lock().await;
    // A job waits for the reset of another device, so that it does not start without its cap.
    engine.machine.driver_open().await;
    let (job, shares, has_started) = {
        let state = engine.state();
        let lease = state.ledger().get(id).filter(|it| is_due(&state, it));
        let (Some(lease), Some(job), Some(caps)) =
            (lease, state.isolation.job(id), state.notes.caps.get(&id))
        else {
            return;
        };
        (job.clone(), shares_of(&state, lease), caps.is_restored || caps.found.is_some())
    };
    let own = engine.clone();
    let apply = move |share: Share| {
        let cap = share.with_cap(&own, |it| own.isolator.cap_memory(&job, it, has_started));
        (share.device, cap.unwrap_or_else(MemoryCap::none))
    };
    let found: BTreeMap<_, _> = off_thread(move || shares.into_iter().map(apply).collect()).await;
    let mut state = engine.state();
    let Some(caps) = state.notes.caps.get_mut(&id) else { return };
    for (device, cap) in &found {
        let was_enforced = caps.found.as_ref().is_some_and(|old| old[device].gap.is_none());
        if was_enforced && let Some(gap) = &cap.gap {
            tracing::warn!(
                lease = id.0,
                "its share of {device} is now only watched, because {gap}"
            );
        }
    }
    caps.found = Some(found);
}

/// Caps each pod, which is given by its uid, at the sum of its leases' shares of each device. The
/// front end calls this before a pod starts, and then from time to time.
pub async fn cap_pods(engine: &Arc<Engine>, pods: &BTreeMap<String, BTreeSet<LeaseId>>) {
    let mut found: BTreeMap<LeaseId, BTreeMap<DeviceId, MemoryCap>> = BTreeMap::new();
    for (uid, ids) in pods {
        let shares = pod_shares(&engine.state(), ids);
        for (share, ids) in shares {
            engine.machine.driver_open().await;
            let (own, uid, device) = (engine.clone(), uid.clone(), share.device.clone());
            let cap = off_thread(move || share.with_cap(&own, |it| cap_pod_memory(&uid, it))).await;
            let cap = cap.flatten().unwrap_or_else(MemoryCap::none);
            for id in ids {
                let caps = found.entry(id).or_default();
                let gap = caps.contains_key(&device).then(|| SEVERAL_PODS.into());
                caps.insert(device.clone(), MemoryCap { gap: cap.gap.clone().or(gap), ..cap });
            }
        }
    }
    let mut state = engine.state();
    found.retain(|&id, _| state.ledger().get(id).is_some());
    for (id, caps) in found {
        state.notes.caps.entry(id).or_default().found = Some(caps);
    }
}

/// One pod's total share of each device, with the leases that it comes from.
fn pod_shares(state: &NodeState, ids: &BTreeSet<LeaseId>) -> Vec<(Share, Vec<LeaseId>)> {
    let mut totals: Vec<(Share, Vec<LeaseId>)> = Vec::new();
    for lease in ids.iter().filter_map(|&id| state.ledger().get(id)) {
        for share in shares_of(state, lease) {
            let Some((total, ids)) = totals.iter_mut().find(|it| it.0.device == share.device)
            else {
                totals.push((share, vec![lease.id]));
                continue;
            };
            ids.push(lease.id);
            if let (Ok((sum, _)), Ok((bytes, _))) = (&mut total.cappable, share.cappable) {
                *sum += bytes;
            }
        }
    }
    totals
}

/// Lifts the caps of a job whose last process is gone, so that its cgroup can be removed. Returns
/// false while a capped job has processes, which must stay capped.
pub(crate) async fn lift(engine: &Arc<Engine>, id: LeaseId, job: &Arc<Job>) -> bool {
    let Some(turn) = turn_of(&mut engine.state(), id) else { return true };
    devices_known(engine).await;
    let _turn = turn.lock().await;
    let shares = {
        let state = engine.state();
        let Some(lease) = state.ledger().get(id) else { return true };
        shares_of(&state, lease)
    };
    let (engine, job) = (engine.clone(), job.clone());
    off_thread(move || {
        if job.pids().is_ok_and(|pids| !pids.is_empty()) {
            return false;
        }
        for share in shares {
            // Removing the cgroup is meant to clear its limits too, so a failure holds nothing up.
            if let Ok(Err(why)) = share.with_cap(&engine, |it| job.lift_memory_cap(it)) {
                tracing::debug!(lease = id.0, "no cap on {} is lifted: {why}", share.device);
            }
        }
        true
    })
    .await
}
