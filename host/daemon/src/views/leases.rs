//! The leases, as the API shows them.

use std::collections::{BTreeMap, BTreeSet};

use hostler_api::{self as api, FrontEnd, Obstacle};
use hostler_core::{
    Allocation, Amount, Booking, DeviceId, Isolation, Lease, LeaseKind, LeaseState, QueuePosition,
    Value, WHOLE, Workload, blocked_by, bytes, span,
};
use hostler_engine::{Engine, NodeState, PauseCause, clock, memory_caps, reservations};

use super::{add_estimates, isolation};
use crate::daemon::Daemon;

const STOPPED: &str =
    "its process is stopped, so it keeps its place but is passed over until that runs again";

/// Without this limit per waiter, the list of leases would grow as waiters times holders.
const MAX_HOLDERS: usize = 16;

pub fn leases(daemon: &Daemon) -> Vec<api::Lease> {
    let state = daemon.engine.state();
    let mut leases = without_estimates(&daemon.engine, &state);
    add_estimates(daemon, &state, &mut leases, &mut []);
    leases
}

pub fn without_estimates(engine: &Engine, state: &NodeState) -> Vec<api::Lease> {
    let mut positions = state.positions();
    let view = |lease: &Lease| {
        let place = || positions.remove(&lease.id).unwrap_or_default();
        view(engine, state, lease, (lease.state() == LeaseState::Waiting).then(place))
    };
    state.ledger().leases().map(view).collect()
}

pub fn lease(engine: &Engine, state: &NodeState, lease: &Lease) -> api::Lease {
    let place = (lease.state() == LeaseState::Waiting).then(|| state.position_of(lease));
    view(engine, state, lease, place)
}

pub(super) fn view(
    engine: &Engine,
    state: &NodeState,
    lease: &Lease,
    place: Option<QueuePosition>,
) -> api::Lease {
    let (job, inventory) = (state.isolation.job(lease.id), state.ledger().inventory());
    let mut warnings = Vec::from_iter(state.notes.warning(lease.id).cloned());
    let alerts = reservations::alerts(engine, state.ledger(), lease);
    warnings.extend(alerts.iter().map(|what| format!("this lease {what}")));
    let (isolation, unguarded) = isolation_of(engine, state, lease, &mut warnings);
    let blockers = state.notes.blockers(lease.id);
    let queue = &state.ledger().queues().get(&lease.terms.queue).name;
    let stopped = state.ledger().is_stopped(lease.id);
    let stranded = if place.as_ref().is_some_and(|place| place.usable.is_empty()) {
        state.ledger().admit_lease(lease).err()
    } else {
        None
    };
    let explanation = place.as_ref().map(|place| match &stranded {
        Some(impossible) if state.ledger().maintenance().is_none() => {
            (Obstacle::Stranded, impossible.cause.clone())
        }
        _ => {
            let reasons = state.wait_reasons(lease, place);
            (reasons.obstacle(), reasons.to_string())
        }
    });
    let (obstacle, why_waiting) = explanation.unzip();
    let is_cleaned = |held: &Allocation| {
        let cause = inventory.get(&held.id).and_then(|it| state.devices.pauses.cause(it));
        cause == Some(PauseCause::Cleaning)
    };
    let reason = match (lease.outcome, &lease.grant) {
        (Some(_), ..) if lease.devices().iter().any(is_cleaned) => {
            format!("it {}, and its devices are being cleaned", lease.ending())
        }
        (Some(_), ..) if blockers.is_empty() => format!("it {}", lease.ending()),
        (Some(_), ..) => format!("it {}, but {}", lease.ending(), blocked_by(blockers)),
        (None, Some(grant)) => grant.reason.clone(),
        (None, None) if stopped => STOPPED.into(),
        (None, None) => match lease.booking() {
            Some(Booking { start, end, reason, .. }) => {
                format!(
                    "it is booked {}: {reason}",
                    state.ledger().clock().show_period(*start, Some(*end))
                )
            }
            None => why_waiting.unwrap_or_default(),
        },
    };
    for held in lease.devices() {
        warnings.extend(match inventory.position(&held.id) {
            Some(at) => state.devices.health.fault_of(inventory, at),
            None => Some(format!("{} is no longer listed", held.id)),
        });
    }
    warnings.extend(state.usage.misuse(lease, inventory).map(|what| format!("this lease {what}")));
    warnings.extend(
        lease.devices().iter().filter_map(|it| state.devices.occupants.note(inventory, &it.id)),
    );
    let grace = state.ledger().queues().preemption.grace_of(lease);
    if lease.terms.preemptible && lease.terms.signal.is_some_and(|signal| signal.grace > grace) {
        let grace = span(grace);
        warnings.push(format!(
            "if this job is preempted, it has only {grace} to end (preemption.max-grace)"
        ));
    }
    warnings.extend(job.and_then(|job| crate::front_ends::warning(lease, job)));
    let shares = lease.devices().iter().filter(|held| held.share < WHOLE);
    let memory_caps = caps_of(state, lease);
    warnings.extend(shares.clone().find_map(|held| cap_warning(held, memory_caps.get(&held.id)?)));
    let cpus = |held: &Allocation| match inventory.get(&held.id)?.attributes.get("cpus")? {
        Value::Text(list) => Some(list.clone()),
        _ => None,
    };
    api::Lease {
        shares: shares.map(|held| (held.id.clone(), Amount(held.share.into()))).collect(),
        memory_caps,
        cpus: BTreeSet::from_iter(lease.devices().iter().filter_map(cpus)).into_iter().collect(),
        queue: queue.to_string(),
        reservation: lease.is_reservation(),
        job_name: lease.terms.name.clone(),
        job: lease.terms.job,
        workload: lease.terms.workload.clone().and_then(workload),
        priority: lease.terms.priority,
        front: lease.terms.front,
        preemptible: state.ledger().queues().is_preemptible(lease),
        signal: lease.terms.signal,
        preempting: lease
            .nomination
            .iter()
            .flat_map(|it| it.victims.iter().copied())
            .filter(|&id| state.ledger().get(id).is_some())
            .collect(),
        promised: lease.nomination.iter().flat_map(|it| in_order(state, &it.devices)).collect(),
        booking: booking(state, lease),
        time_ms: lease.terms.time.map(|time| time.as_millis() as u64),
        ends: lease.until().map(clock::shown),
        id: lease.id,
        state: lease.state(),
        user: lease.user.name.clone(),
        uid: lease.user.uid,
        isolation,
        devices: lease.devices().iter().map(|held| held.id.clone()).collect(),
        unguarded,
        request: lease.request.clone(),
        wants: inventory.describe(&lease.request),
        reason,
        within: lease.within,
        pid: job.map(|job| job.record().process.pid),
        created: clock::shown(lease.created),
        granted: lease.grant.as_ref().map(|grant| clock::shown(grant.time)),
        outcome: lease.outcome,
        position: place.as_ref().map(|place| place.position),
        estimated_start: None,
        no_estimate: None,
        stranded: stranded.is_some(),
        obstacle,
        stopped,
        holders: place.iter().flat_map(|it| it.holders.iter().take(MAX_HOLDERS)).copied().collect(),
        blockers: blockers.to_vec(),
        usage: state.usage.of(lease),
        idle: state.usage.idle(lease),
        idle_devices: state.usage.idle_devices(lease),
        admission: lease.terms.admission.clone(),
        warnings,
        environment: None,
        nodes: Vec::new(),
        simulated: engine.simulation.is_some(),
    }
}

fn caps_of(state: &NodeState, lease: &Lease) -> BTreeMap<DeviceId, api::MemoryCap> {
    let view = |hostler_linux::MemoryCap { limit, gap }| api::MemoryCap {
        enforced: gap.is_none(),
        limit,
        reason: gap,
    };
    memory_caps::of(state, lease).into_iter().map(|(id, cap)| (id, view(cap))).collect()
}

fn cap_warning(held: &Allocation, cap: &api::MemoryCap) -> Option<String> {
    let why = cap.reason.as_ref()?;
    let booked = held.memory.map_or_else(|| format!("{} of it", Amount(held.share.into())), bytes);
    Some(match cap.limit {
        Some(_) => format!("this share is capped at {booked}, but not enforced, because {why}"),
        None => format!("keep this job to {booked}: its share is only watched, because {why}"),
    })
}

fn booking(state: &NodeState, lease: &Lease) -> Option<api::Booking> {
    let Booking { start, end, devices, .. } = lease.booking()?;
    let is_pending = lease.state() == LeaseState::Booked;
    let holders = if is_pending { state.ledger().in_the_way_of_booking(lease) } else { Vec::new() };
    let shares = devices.iter().filter(|&(_, &share)| share < WHOLE);
    let shares = shares.map(|(id, &share)| (id.clone(), Amount(share.into()))).collect();
    let devices = in_order(state, devices);
    let in_the_way = holders.iter().map(|it| it.id).collect();
    Some(api::Booking { start: *start, end: *end, devices, shares, in_the_way })
}

fn in_order(state: &NodeState, shares: &BTreeMap<DeviceId, u32>) -> Vec<DeviceId> {
    let mut devices = Vec::from_iter(shares.keys().cloned());
    devices.sort_by_key(|id| state.ledger().inventory().position(id));
    devices
}

/// How far a lease is enforced, and those of its devices that the kernel does not guard.
fn isolation_of(
    engine: &Engine,
    state: &NodeState,
    lease: &Lease,
    warnings: &mut Vec<String>,
) -> (Isolation, Vec<DeviceId>) {
    let isolation = match (&lease.kind, state.isolation.job(lease.id)) {
        (_, Some(job)) if job.mark().is_some() => Isolation::Advisory,
        (_, Some(job)) if engine.fence.current().as_ref().is_some_and(|it| it.covers(job)) => {
            Isolation::Fenced
        }
        (_, Some(_)) => Isolation::Confined,
        (LeaseKind::Job { .. }, None) => baseline(engine),
        (LeaseKind::Reservation(_), None) => reservations::isolation(engine, lease),
        (LeaseKind::External(claim), None) if claim.confined => Isolation::Confined,
        // The runtime's own filter may hold, but nothing tells whether the pod is privileged.
        (LeaseKind::External(_), None) => Isolation::Advisory,
    };
    if isolation == Isolation::Advisory {
        warnings.push(match lease.kind {
            LeaseKind::External(ref claim) if claim.as_user => {
                "its manager does not keep this job to its devices".into()
            }
            LeaseKind::External(_) => {
                "only its runtime keeps this pod to its devices, and not if it is privileged".into()
            }
            LeaseKind::Reservation(_) => reservations::advisory_warning(engine, lease),
            LeaseKind::Job { .. } => {
                let reason =
                    engine.isolator.version().err().unwrap_or("it began under an advisory daemon");
                format!("this lease is advisory, so nothing keeps the job to its devices: {reason}")
            }
        });
        return (isolation, Vec::new());
    }
    let unguarded = isolation::unguarded(state.ledger().inventory(), lease);
    if unguarded.is_empty() {
        return (isolation, unguarded);
    }
    warnings.push(isolation::warning(state.ledger().inventory(), lease, &unguarded));
    (Isolation::Advisory, unguarded)
}

fn workload(workload: Workload) -> Option<api::Workload> {
    let Workload { front_end, namespace, pod, application, container } = workload;
    let front_end = FrontEnd::from_word(&front_end)?;
    Some(Workload { front_end, namespace, pod, application, container })
}

/// The weakest isolation that a new job gets.
pub fn baseline(engine: &Engine) -> Isolation {
    if engine.isolator.version().is_ok() { Isolation::Confined } else { Isolation::Advisory }
}
