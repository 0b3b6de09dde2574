//! The leases, as the API shows them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hostler_api::{self as api, FrontEnd, Obstacle};
use hostler_core::{
    Allocation, Amount, Blocker, Booking, DeviceId, DeviceUse, Idle, Inventory, Isolation, Lease,
    LeaseKind, LeaseState, Ledger, QueuePosition, Value, WHOLE, Workload, blocked_by, bytes, span,
};
use hostler_engine::{Engine, NodeState, PauseCause, clock, memory_caps, reservations};
use hostler_linux::Job;

use super::isolation;

const STOPPED: &str =
    "its process is stopped, so it keeps its place but is passed over until that runs again";

/// Without this limit per waiter, the list of leases would grow as waiters times holders.
const MAX_HOLDERS: usize = 16;

/// What the daemon has seen of a lease's devices and processes. For a waiter it is the default.
#[derive(Clone, Default)]
pub(super) struct Observed {
    alerts: Vec<String>,
    /// Its devices' faults, its misuse of them, and their other users.
    troubles: Vec<String>,
    blockers: Vec<Blocker>,
    is_being_cleaned: bool,
    memory_caps: BTreeMap<DeviceId, api::MemoryCap>,
    usage: Vec<DeviceUse>,
    idle: Option<Idle>,
    idle_devices: BTreeMap<DeviceId, Idle>,
}

impl Observed {
    pub fn of(engine: &Engine, state: &NodeState, lease: &Lease) -> Self {
        let (inventory, held) = (state.ledger().inventory(), lease.devices());
        let fault = |held: &Allocation| match inventory.position(&held.id) {
            Some(at) => state.devices.health.fault_of(inventory, at),
            None => Some(format!("{} is no longer listed", held.id)),
        };
        let misuse = state.usage.misuse(lease, inventory).map(|what| format!("this lease {what}"));
        let occupied = held.iter().filter_map(|it| state.devices.occupants.note(inventory, &it.id));
        let is_cleaned = |held: &Allocation| {
            let cause = inventory.get(&held.id).and_then(|it| state.devices.pauses.cause(it));
            cause == Some(PauseCause::Cleaning)
        };
        Self {
            alerts: reservations::alerts(engine, state.ledger(), lease),
            troubles: held.iter().filter_map(fault).chain(misuse).chain(occupied).collect(),
            blockers: state.notes.blockers(lease.id).to_vec(),
            is_being_cleaned: lease.outcome.is_some() && held.iter().any(is_cleaned),
            memory_caps: caps_of(state, lease),
            usage: state.usage.of(lease),
            idle: state.usage.idle(lease),
            idle_devices: state.usage.idle_devices(lease),
        }
    }
}

/// What a lease's view is made from: the node's present state, or a snapshot of it.
pub(super) struct Known<'a> {
    pub ledger: &'a Ledger,
    pub job: Option<&'a Arc<Job>>,
    pub warning: Option<&'a String>,
    pub is_store_failing: bool,
    pub observed: Observed,
}

pub fn lease(engine: &Engine, state: &NodeState, lease: &Lease) -> api::Lease {
    let place = (lease.state() == LeaseState::Waiting).then(|| state.position_of(lease));
    let known = Known {
        ledger: state.ledger(),
        job: state.isolation.job(lease.id),
        warning: state.notes.warning(lease.id),
        is_store_failing: state.journal.store_error().is_some(),
        observed: Observed::of(engine, state, lease),
    };
    view(engine, known, lease, place)
}

pub(super) fn view(
    engine: &Engine,
    Known { ledger, job, warning, is_store_failing, observed }: Known<'_>,
    lease: &Lease,
    place: Option<QueuePosition>,
) -> api::Lease {
    let Observed { alerts, troubles, blockers, memory_caps, usage, idle, idle_devices, .. } =
        observed;
    let inventory = ledger.inventory();
    let mut warnings = Vec::from_iter(warning.cloned());
    warnings.extend(alerts.iter().map(|what| format!("this lease {what}")));
    let (isolation, unguarded) = isolation_of(engine, inventory, job, lease, &mut warnings);
    let queue = &ledger.queues().get(&lease.terms.queue).name;
    let stopped = ledger.is_stopped(lease.id);
    let stranded = if place.as_ref().is_some_and(|place| place.usable.is_empty()) {
        ledger.admit_lease(lease).err()
    } else {
        None
    };
    let explanation = place.as_ref().map(|place| match &stranded {
        Some(impossible) if ledger.maintenance().is_none() => {
            (Obstacle::Stranded, impossible.cause.clone())
        }
        _ => {
            let mut reasons = ledger.wait_reasons(lease, place);
            if is_store_failing {
                reasons.add_store_failure();
            }
            (reasons.obstacle(), reasons.to_string())
        }
    });
    let (obstacle, why_waiting) = explanation.unzip();
    let reason = match (lease.outcome, &lease.grant) {
        (Some(_), ..) if observed.is_being_cleaned => {
            format!("it {}, and its devices are being cleaned", lease.ending())
        }
        (Some(_), ..) if blockers.is_empty() => format!("it {}", lease.ending()),
        (Some(_), ..) => format!("it {}, but {}", lease.ending(), blocked_by(&blockers)),
        (None, Some(grant)) => grant.reason.clone(),
        (None, None) if stopped => STOPPED.into(),
        (None, None) => match lease.booking() {
            Some(Booking { start, end, reason, .. }) => {
                format!("it is booked {}: {reason}", ledger.clock().show_period(*start, Some(*end)))
            }
            None => why_waiting.unwrap_or_default(),
        },
    };
    warnings.extend(troubles);
    let grace = ledger.queues().preemption.grace_of(lease);
    if lease.terms.preemptible && lease.terms.signal.is_some_and(|signal| signal.grace > grace) {
        let grace = span(grace);
        warnings.push(format!(
            "if this job is preempted, it has only {grace} to end (preemption.max-grace)"
        ));
    }
    warnings.extend(job.and_then(|job| crate::front_ends::warning(lease, job)));
    let shares = lease.devices().iter().filter(|held| held.share < WHOLE);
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
        preemptible: ledger.queues().is_preemptible(lease),
        signal: lease.terms.signal,
        preempting: lease
            .nomination
            .iter()
            .flat_map(|it| it.victims.iter().copied())
            .filter(|&id| ledger.get(id).is_some())
            .collect(),
        promised: lease.nomination.iter().flat_map(|it| in_order(inventory, &it.devices)).collect(),
        booking: booking(ledger, lease),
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
        blockers,
        usage,
        idle,
        idle_devices,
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

fn booking(ledger: &Ledger, lease: &Lease) -> Option<api::Booking> {
    let Booking { start, end, devices, .. } = lease.booking()?;
    let is_pending = lease.state() == LeaseState::Booked;
    let holders = if is_pending { ledger.in_the_way_of_booking(lease) } else { Vec::new() };
    let shares = devices.iter().filter(|&(_, &share)| share < WHOLE);
    let shares = shares.map(|(id, &share)| (id.clone(), Amount(share.into()))).collect();
    let devices = in_order(ledger.inventory(), devices);
    let in_the_way = holders.iter().map(|it| it.id).collect();
    Some(api::Booking { start: *start, end: *end, devices, shares, in_the_way })
}

fn in_order(inventory: &Inventory, shares: &BTreeMap<DeviceId, u32>) -> Vec<DeviceId> {
    let mut devices = Vec::from_iter(shares.keys().cloned());
    devices.sort_by_key(|id| inventory.position(id));
    devices
}

/// How far a lease is enforced, and those of its devices that the kernel does not guard.
fn isolation_of(
    engine: &Engine,
    inventory: &Inventory,
    job: Option<&Arc<Job>>,
    lease: &Lease,
    warnings: &mut Vec<String>,
) -> (Isolation, Vec<DeviceId>) {
    let isolation = match (&lease.kind, job) {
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
    let unguarded = isolation::unguarded(inventory, lease);
    if unguarded.is_empty() {
        return (isolation, unguarded);
    }
    warnings.push(isolation::warning(inventory, lease, &unguarded));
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
