//! Works out which devices a request would get and when, and changes nothing.

use std::time::{Duration, SystemTime};

use hostler_core::{
    Applicant, ApplicationKind, Code, DeviceId, LaterJobs, Lease, Refusal, Rejection, Request,
    RequestSpec,
};

use super::{handover, introduce, spec};
use crate::accounts::Account;
use crate::reporter::Reporter;
use crate::{Engine, NodeState, Snapshot};

pub struct DryRun {
    /// The choice as if nobody waited and no queue had limits. Empty if too few devices are free.
    pub devices: Vec<DeviceId>,
    /// The policy's reason, or why there is no choice.
    pub reason: String,
    /// If a job would not start at once: when it would, or why that cannot be told.
    pub start: Option<Result<SystemTime, String>>,
    /// What the admission plugins have changed.
    pub admission: Vec<String>,
}

/// If too few devices are free, the request is refused unless it may `wait`. `later` is called under
/// the state's lock, and its result lists the submitted jobs that have no lease yet.
pub async fn place<L: FnOnce(&Snapshot) -> Vec<LaterJobs> + Send + 'static>(
    engine: &Engine,
    account: &Account,
    spec: &RequestSpec,
    among: Option<Vec<String>>,
    time: Option<Duration>,
    wait: bool,
    later: impl FnOnce() -> L,
) -> Result<DryRun, Refusal> {
    let account = introduce(engine, account.clone()).await?;
    let request = spec::resolve(engine, spec).await?;
    let draft = |state: &NodeState| {
        let mut lease = spec::draft(state, &account, spec, &request, time, None)?;
        state.judge(&mut lease, Applicant::new(ApplicationKind::Job, account.admin)).map(|()| lease)
    };
    if among.is_none() {
        let lease = draft(&engine.state()).ok();
        handover::wait(engine, lease, handover::LONGEST).await;
    }
    let reporter = Reporter::acquire().await;
    let (placed, lease, snapshot, later) = {
        let state = engine.state();
        let (lease, asks_when) = (draft(&state)?, among.is_none());
        let placed = choose(&state, &lease, among, wait)?;
        match asks_when.then(|| state.check(&lease, true)) {
            None | Some(Ok(true)) => return Ok(placed),
            Some(Ok(false)) => (placed, lease, state.snapshot(), later()),
            Some(Err(refusal)) => {
                let why = format!("the request would be refused: {refusal}");
                return Ok(DryRun { start: Some(Err(why)), ..placed });
            }
        }
    };
    let start = reporter.run(move || start(&snapshot, lease, later(&snapshot))).await;
    Ok(DryRun { start, ..placed })
}

/// Leaves the start unknown.
fn choose(
    state: &NodeState,
    lease: &Lease,
    among: Option<Vec<String>>,
    wait: bool,
) -> Result<DryRun, Refusal> {
    let inventory = state.ledger().inventory();
    let among: Option<Vec<DeviceId>> =
        among.map(|names| spec::find(inventory, &names)).transpose()?;
    let among = among.map(|ids| Vec::from_iter(ids.iter().filter_map(|id| inventory.position(id))));
    let (devices, reason) = match state.ledger().eligible_among(&lease.request, among.as_deref()) {
        Some(eligible) => {
            let choice = state.choose(eligible, lease);
            let ids = choice.devices().iter().map(|&at| inventory.devices()[at].id.clone());
            (ids.collect(), choice.reason)
        }
        None => match why_not_placed(state, &lease.request, among.as_deref()) {
            Refusal { code: Code::Busy, error } if wait => (Vec::new(), error),
            mut refusal => {
                lease.terms.admission.iter().for_each(|note| refusal.error += &format!("; {note}"));
                return Err(refusal);
            }
        },
    };
    Ok(DryRun { devices, reason, start: None, admission: lease.terms.admission.clone() })
}

fn start(
    snapshot: &Snapshot,
    draft: Lease,
    mut later: Vec<LaterJobs>,
) -> Option<Result<SystemTime, String>> {
    let id = draft.id;
    later.push(LaterJobs { like: draft, ids: vec![id], at_once: None, array: Vec::new() });
    Some(snapshot.estimates(&later).remove(&id)?.map_err(|why| why.to_string()))
}

fn why_not_placed(state: &NodeState, request: &Request, among: Option<&[usize]>) -> Refusal {
    let (ledger, inventory) = (state.ledger(), state.ledger().inventory());
    if let Err(impossible) = ledger.admit(request, None, None) {
        return state.refusal(Rejection::Impossible(impossible));
    }
    let wants = inventory.describe(request);
    if let Some(among) = among {
        if let Err(undecided) = ledger.decide_among(request, among) {
            return Refusal::new(Code::Conflict, undecided);
        }
        let why = format!("cannot place {wants} among those devices");
        return Refusal::new(Code::Impossible, why);
    }
    let occupants = &state.devices.occupants;
    let occupied = inventory.devices().iter().filter_map(|it| occupants.note(inventory, &it.id));
    let notes = String::from_iter(occupied.take(2).map(|note| format!("; {note}")));
    Refusal::new(Code::Busy, format!("cannot place {wants} now: too few are free{notes}"))
}
