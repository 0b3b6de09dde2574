//! The leases of Slurm's jobs. Slurm has chosen their devices, so they never wait for a turn.

use hostler_core::{
    Availability, Claim, Grant, Input, Lease, LeaseId, LeaseKind, Refusal, Request, Terms, User,
    WHOLE, Workload, blocked_by,
};
use hostler_engine::admission::spec;
use hostler_engine::{NodeState, clock};

use crate::config::MANAGER;

/// Whether Slurm may give a device to a new job.
#[derive(Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    /// A job has it, so Slurm gives it to no other, whatever its health.
    InUse(LeaseId),
    /// It is being checked or cleaned, which ends by itself.
    Pending,
    Blocked(String),
}

/// The id of the job that a lease is for.
pub fn job_of(lease: &Lease) -> Option<&str> {
    let workload = lease.terms.workload.as_ref().filter(|it| it.front_end == MANAGER.name)?;
    workload.application.as_deref()
}

/// The leases that have not ended, each with its job's id.
pub fn live(state: &NodeState) -> impl Iterator<Item = (&str, &Lease)> {
    let leases = state.ledger().external_leases().filter(|lease| lease.outcome.is_none());
    leases.filter_map(|lease| Some((job_of(lease)?, lease)))
}

pub fn of_job(state: &NodeState, job: u32) -> Option<&Lease> {
    live(state).find(|(id, _)| *id == job.to_string()).map(|(_, lease)| lease)
}

pub fn readiness(state: &NodeState, at: usize) -> Readiness {
    let ledger = state.ledger();
    let label = ledger.inventory().devices()[at].label();
    let mut is_pending = state.awaits_clean_up(at);
    for lease in ledger.holders(at).filter_map(|id| ledger.get(id)) {
        let blockers = state.notes.blockers(lease.id);
        if job_of(lease).is_none() {
            return Readiness::Blocked(format!("{label} is held by {}", lease.label()));
        } else if lease.outcome.is_none() {
            return Readiness::InUse(lease.id);
        } else if state.notes.is_stuck(lease.id) && !blockers.is_empty() {
            let why = blocked_by(blockers);
            return Readiness::Blocked(format!("the last job on {label} has ended, but {why}"));
        }
        is_pending = true;
    }
    let why = match ledger.availability(at) {
        Availability::Ready | Availability::Degraded if !is_pending => return Readiness::Ready,
        Availability::Ready
        | Availability::Degraded
        | Availability::Checking
        | Availability::Cleaning => return Readiness::Pending,
        Availability::Resetting(what) => what.clone(),
        Availability::Occupied(_) => "in use by a process without a lease".into(),
        Availability::Unhealthy(why) => format!("unhealthy: {why}"),
        Availability::Withheld(why) => format!("withheld: {why}"),
        Availability::Drained(drain) => {
            let note = drain.note.as_ref().map(|note| format!(": {note}")).unwrap_or_default();
            format!("drained by {}{note}", drain.user)
        }
        Availability::Excluded => "in devices.exclude".into(),
        Availability::NotAllowed => "not in devices.allow".into(),
    };
    Readiness::Blocked(format!("{label} is {why}"))
}

/// A job whose prolog has asked for a lease.
pub struct Start {
    pub job: u32,
    pub user: User,
    /// Tells a repeated request from a new run of a requeued job.
    pub key: String,
    /// Whether Slurm keeps the job to its devices.
    pub confined: bool,
}

pub fn open(state: &mut NodeState, start: &Start, devices: &[usize]) -> Result<LeaseId, Refusal> {
    let shares = devices.iter().map(|&at| (at, WHOLE)).collect();
    let reason = "Slurm chose them".into();
    let mut grant = Grant::of_shares(state.ledger().inventory(), &shares, reason, clock::now());
    grant.preparing = grant.devices.iter().any(|held| held.steps.prepare);
    let mut request = Request::default();
    for held in &grant.devices {
        *request.resources.entry(held.resource.clone()).or_default() += 1;
    }
    let workload =
        Workload { application: Some(start.job.to_string()), ..Workload::unnamed(MANAGER.name) };
    let terms = Terms { queue: MANAGER.name.into(), workload: Some(workload), ..Terms::default() };
    let id = state.next_id();
    let lease = Lease::new(id, start.user.clone(), request, terms, grant.time);
    let claim = Claim { confined: start.confined, as_user: true, ..Claim::default() };
    let (kind, key) = (LeaseKind::External(claim), Some(start.key.clone()));
    let lease = Lease { kind, key, grant: Some(grant), ..lease };
    state.handle(Input::Submit { lease, wait: false }).map(|()| id)
}

/// Gives a lease its job's name, as far as that can be shown. If the store fails, it is tried again.
pub fn name(state: &mut NodeState, id: LeaseId, name: &str) {
    let Some(mut lease) = state.ledger().get(id).filter(|it| it.outcome.is_none()).cloned() else {
        return;
    };
    let mut name = name.replace(char::is_control, " ");
    name.truncate(name.floor_char_boundary(spec::MAX_NAME));
    lease.terms.name =
        if name.trim().is_empty() { job_of(&lease).map(String::from) } else { Some(name) };
    drop(state.handle(Input::Update(lease, None)));
}
