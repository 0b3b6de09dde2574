//! The routes for reservations and time limits.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use hostler_api::{self as api, Extension, Refusal};
use hostler_core::{Isolation, LeaseId, User};
use hostler_engine::admission::{self, authorize, spec};
use hostler_engine::runtime::off_thread;
use hostler_engine::{Engine, reservations};
use hostler_linux::{Caller, terminal};

use super::inputs::{EngineState, JsonBody, LeasePath};
use super::leases::{resolve_variables, sync_reservation};
use super::{Answer, PeerIdentity};
use crate::daemon::Daemon;
use crate::views;

/// A reservation, with the variables that are right for what the calling process can open.
pub async fn environment(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    LeasePath { id }: LeasePath,
) -> Answer<api::Lease> {
    let (engine, user) = (daemon.engine.clone(), &peer.account.user);
    authorize(&peer.account, engine.state().lease(id)?)?;
    let caller = admission::identify(&engine, peer.socket.clone()).await?;
    if let Some((job, mut shown)) = enclosing_job(&engine, id, &caller, user)? {
        resolve_variables(&engine, job, &mut shown).await;
        daemon.front_ends.containers.add_variable(job, &mut shown).await;
        return Ok(Json(shown));
    }
    admission::require_outside(&engine.state(), &caller, user, &format!("use lease {id}"))?;
    let (terminal, cgroups) =
        off_thread(move || (terminal::of(caller.process()), caller.cgroups())).await;
    let fenced =
        engine.fence.current().as_ref().is_some_and(|it| it.stops(user.uid) && it.is_on(&cgroups));
    let mut shown = {
        let mut state = engine.state();
        let lease = state.lease(id)?;
        let (own, sibling) =
            (lease.user.uid == user.uid, reservations::sibling(state.ledger(), lease));
        let isolating = (own && fenced && sibling.is_none()).then_some(cgroups);
        let environment = state.reservation_variables(id, user.uid, isolating, terminal)?;
        let lease = state.lease(id)?;
        let mut shown = views::lease(&engine, &state, lease);
        if !fenced && (shown.isolation != Isolation::Advisory || !shown.unguarded.is_empty()) {
            shown.unguarded.clear();
            shown.isolation = Isolation::Advisory;
            shown.warnings.push("the fence does not hold this process to these devices".into());
        }
        if let Some(other) = sibling
            && fenced
        {
            shown.warnings.push(format!(
                "the fence is open for lease {other} too, so these variables name devices by id; \
                 for a program or device that needs numbers, use `hostler run --lease {id}`"
            ));
        }
        // The other reservation's variables are in some shell, so its alerts are repeated here.
        let sibling = sibling.and_then(|other| state.ledger().get(other));
        shown.warnings.extend(sibling.into_iter().flat_map(|other| {
            let alerts = reservations::alerts(&engine, state.ledger(), other).into_iter();
            alerts.map(|what| format!("lease {} {what}", other.id))
        }));
        let nodes = lease.nodes().map(|node| node.path.clone()).collect();
        api::Lease { environment: Some(environment), nodes, ..shown }
    };
    resolve_variables(&engine, id, &mut shown).await;
    daemon.front_ends.containers.add_variable(id, &mut shown).await;
    engine.sync().await?;
    Ok(Json(shown))
}

/// A process in a job on the reservation can open only that job's devices, and gets its variables.
fn enclosing_job(
    engine: &Engine,
    id: LeaseId,
    caller: &Caller,
    user: &User,
) -> Result<Option<(LeaseId, api::Lease)>, Refusal> {
    let mut state = engine.state();
    let job = admission::enclosing(&state, caller, user).filter(|&job| {
        let mut around = std::iter::successors(Some(job), |&it| state.ledger().get(it)?.within);
        job != id && around.any(|outer| outer == id)
    });
    let Some(job) = job else { return Ok(None) };
    let environment = Some(state.job_variables(job)?);
    Ok(Some((job, api::Lease { environment, ..views::lease(engine, &state, state.lease(id)?) })))
}

pub async fn extend(
    State(engine): EngineState,
    peer: PeerIdentity,
    LeasePath { id }: LeasePath,
    JsonBody(Extension { time_ms }): JsonBody<Extension>,
) -> Answer<api::Lease> {
    let time = Duration::from_millis(time_ms);
    spec::check_time(time)?;
    let admission = admission::extend(&engine, peer.account.clone(), id, time).await?;
    let shown = {
        let state = engine.state();
        api::Lease { admission, ..views::lease(&engine, &state, state.lease(id)?) }
    };
    sync_reservation(&engine, shown).await
}
