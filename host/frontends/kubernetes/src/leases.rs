//! The leases of pods. kubelet has chosen their devices, so they neither wait nor count to a limit.

use std::collections::{BTreeMap, BTreeSet};

use hostler_core::{
    Claim, EventDetails, Grant, Input, Lease, LeaseId, LeaseKind, Options, Outcome, Refusal,
    Request, Terms, User, Workload,
};
use hostler_engine::{NodeState, clock};

use crate::config::MANAGER;

/// The reason in an adopted pod's lease. Stored leases are recognised by it, so it must not change.
pub const ADOPTED: &str = "the pod had them already";

/// The DRA driver's leases are in the same queue, and each has a unit that begins like this.
const DRA_UNIT: &str = "dra:";

/// Whether it is a lease of the device plugin's. kubelet lists a claim's devices elsewhere, so a
/// claim's lease would seem to have lost its pod.
pub fn is_pod(lease: &Lease) -> bool {
    let is_claim = units_of(lease).iter().any(|unit| unit.starts_with(DRA_UNIT));
    lease.is_external() && lease.terms.queue == MANAGER.name && !is_claim
}

pub fn all(state: &NodeState) -> impl Iterator<Item = &Lease> {
    state.ledger().external_leases().filter(|lease| is_pod(lease))
}

/// A lease that is not a pod's has no units.
pub fn units_of(lease: &Lease) -> &BTreeSet<String> {
    static NONE: BTreeSet<String> = BTreeSet::new();
    lease.claim().map_or(&NONE, |claim| &claim.units)
}

/// Returns the pods' leases that have any of these units.
pub fn with_any(state: &NodeState, units: &BTreeSet<String>) -> Vec<LeaseId> {
    all(state).filter(|it| !units_of(it).is_disjoint(units)).map(|it| it.id).collect()
}

/// Whether a live lease that was made at a pod's admission has this unit. A reboot ends pods'
/// leases, so that admission was in this boot.
pub fn has_admitted(state: &NodeState, unit: &str) -> bool {
    let mut holders = all(state).filter(|it| it.outcome.is_none() && units_of(it).contains(unit));
    holders.any(|it| it.grant.as_ref().is_some_and(|grant| grant.reason != ADOPTED))
}

/// Opens a lease for a container that has not started, and whose name is still unknown.
pub fn open(
    state: &mut NodeState,
    units: BTreeSet<String>,
    shares: &BTreeMap<usize, u32>,
    reason: String,
) -> Result<LeaseId, Refusal> {
    let mut grant = Grant::of_shares(state.ledger().inventory(), shares, reason, clock::now());
    grant.preparing = grant.devices.iter().any(|held| held.steps.prepare);
    submit(state, units, grant, Workload::unnamed(MANAGER.name), Options::new())
}

/// Opens a lease for a container that is already running.
pub fn adopt(
    state: &mut NodeState,
    units: BTreeSet<String>,
    shares: &BTreeMap<usize, u32>,
    workload: Workload,
) -> Result<LeaseId, Refusal> {
    let grant = Grant::of_shares(state.ledger().inventory(), shares, ADOPTED.into(), clock::now());
    submit(state, units, grant, workload, Options::new()).inspect(|&id| state.adopt_occupants(id))
}

/// Records a lease on the devices that Kubernetes has chosen, through either of its APIs.
pub fn submit(
    state: &mut NodeState,
    units: BTreeSet<String>,
    grant: Grant,
    workload: Workload,
    options: Options,
) -> Result<LeaseId, Refusal> {
    let mut request = Request { options, ..Request::default() };
    for held in &grant.devices {
        *request.resources.entry(held.resource.clone()).or_default() += 1;
    }
    let (id, user) = (state.next_id(), User { uid: 0, name: MANAGER.name.into() });
    let terms = Terms { queue: MANAGER.name.into(), workload: Some(workload), ..Terms::default() };
    let lease = Lease::new(id, user, request, terms, grant.time);
    let kind = LeaseKind::External(Claim { units, ..Claim::default() });
    let lease = Lease { kind, grant: Some(grant), ..lease };
    state.handle(Input::Submit { lease, wait: false }).map(|()| id)
}

/// Ends a lease whose pod has gone. It ends even if the store fails.
pub fn end(state: &mut NodeState, id: LeaseId) {
    drop(state.release(id, Outcome::Exited));
}

/// Ends a lease, and frees its devices without a clean-up.
pub fn discard(state: &mut NodeState, id: LeaseId) {
    drop(state.release(id, Outcome::Exited).and_then(|()| state.handle(Input::Discard(id))));
}

/// Takes units from a lease that no container has used yet, because a later container of its pod
/// has them now. The lease keeps the `rest`. Nothing is cleaned, since nothing has run.
pub fn shrink(
    state: &mut NodeState,
    id: LeaseId,
    rest: BTreeSet<String>,
    shares: &BTreeMap<usize, u32>,
) {
    if rest.is_empty() {
        return discard(state, id);
    }
    let kept = Grant::of_shares(state.ledger().inventory(), shares, String::new(), clock::now());
    correct(state, id, |claim, grant| (claim.units, grant.devices) = (rest, kept.devices));
}

/// Notes that a pod's cgroup has our device filter.
pub fn mark_confined(state: &mut NodeState, id: LeaseId) {
    correct(state, id, |claim, _| claim.confined = true);
}

/// kubelet has acted already, so the ledger follows even if the store fails.
pub fn correct(state: &mut NodeState, id: LeaseId, change: impl FnOnce(&mut Claim, &mut Grant)) {
    let Some(mut lease) = state.ledger().get(id).cloned() else { return };
    if let (LeaseKind::External(claim), Some(grant)) = (&mut lease.kind, &mut lease.grant) {
        change(claim, grant);
    }
    if state.ledger().get(id) != Some(&lease) {
        drop(state.handle(Input::Correct(lease)));
    }
}

/// If the store fails, the next list of pods brings the name again.
pub fn name(state: &mut NodeState, id: LeaseId, workload: Workload) {
    let is_unnamed = |lease: &&Lease| lease.terms.workload.as_ref() != Some(&workload);
    let Some(mut lease) = state.ledger().get(id).filter(is_unnamed).cloned() else { return };
    let named = EventDetails::LeaseNamed { workload: workload.to_string() };
    lease.terms.workload = Some(workload);
    drop(state.handle(Input::Update(lease, Some(named))));
}
