//! The routes for asking for a lease, following it and ending it.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use hostler_api::{self as api, NewContainer, NewLease, NewPlacement, Watch};
use hostler_core::{Code, Input, Lease, LeaseId, LeaseState, Outcome, Refusal, Rejection, User};
use hostler_engine::admission::{self, NewBooking, Submission, authorize};
use hostler_engine::error::failed;
use hostler_engine::throttle::long_poll;
use hostler_engine::{Engine, memory_caps, plugin_variables};
use tokio::time::timeout;

use super::inputs::{JsonBody, LeasePath, OptionalBody, QueryParams};
use super::{Answer, MAX_LONG_POLL, PeerIdentity, Refused};
use crate::daemon::Daemon;
use crate::views;

const DEFAULT_LONG_POLL: Duration = Duration::from_secs(30);

pub async fn request(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(new): JsonBody<NewLease>,
) -> Result<(StatusCode, Json<api::Lease>), Refused> {
    let (engine, account, socket) = (&daemon.engine, peer.account.clone(), peer.socket.clone());
    let (spec, time) = (new.spec()?, new.time_ms.map(Duration::from_millis));
    let NewLease { enter, reserve, key, name, command, .. } = new;
    let id = match new.start_ms.map(|it| UNIX_EPOCH + Duration::from_millis(it)) {
        Some(_) if !reserve => {
            let why = "only a reservation can be booked, so `start_ms` needs `reserve`";
            return Err(Refusal::new(Code::Invalid, why).into());
        }
        Some(start) => {
            admission::book(engine, account, socket, NewBooking { spec, start, time, key, name })
                .await?
        }
        None => {
            let wait = new.wait_ms.map(Duration::from_millis).or(new.wait.then_some(Duration::MAX));
            let submission = Submission { spec, time, wait, enter, reserve, key, name, command };
            admission::submit(engine, account, socket, submission).await?
        }
    };
    sync_reservation(engine, show(&daemon, &peer, id).await?.0).await.map(with_status)
}

pub fn with_status(lease: Json<api::Lease>) -> (StatusCode, Json<api::Lease>) {
    let waits = matches!(lease.state, LeaseState::Waiting | LeaseState::Preparing);
    (if waits { StatusCode::ACCEPTED } else { StatusCode::CREATED }, lease)
}

pub async fn enter(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    LeasePath { id }: LeasePath,
    OptionalBody(api::Entry { name, command }): OptionalBody<api::Entry>,
) -> Answer<api::Lease> {
    let engine = &daemon.engine;
    authorize(&peer.account, engine.state().lease(id)?)?;
    daemon.front_ends.check_enter(engine.state().lease(id)?)?;
    let id =
        admission::enter(engine, &peer.account, peer.socket.clone(), id, (name, command)).await?;
    show(&daemon, &peer, id).await
}

pub async fn container(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(new): JsonBody<NewContainer>,
) -> Answer<api::Lease> {
    let id =
        daemon.front_ends.containers.lease(peer.account.clone(), peer.socket.clone(), new).await?;
    show(&daemon, &peer, id).await
}

pub async fn watch(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    LeasePath { id }: LeasePath,
    QueryParams(watch): QueryParams<Watch>,
) -> Answer<api::Lease> {
    let engine = &daemon.engine;
    let time_limit =
        watch.timeout_ms.map_or(DEFAULT_LONG_POLL, Duration::from_millis).min(MAX_LONG_POLL);
    let own = engine.state().lease(id)?.user.uid == peer.account.user.uid;
    if own {
        let poll_time = if watch.state.is_some() { time_limit } else { Duration::ZERO };
        engine.state().handle(Input::Renew(id, poll_time))?;
        hostler_engine::recheck_stopped_waiter(engine, id).await;
    }
    if let Some(state) = watch.state {
        // After a change or a timeout alike, the answer is the lease's current state.
        let _ = long_poll(timeout(time_limit, engine.lease_changes(id, state))).await;
    }
    let shown = show(&daemon, &peer, id).await?;
    if own { sync_reservation(engine, shown.0).await } else { Ok(shown) }
}

pub async fn release(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    LeasePath { id }: LeasePath,
) -> Answer<api::Lease> {
    let lease = daemon.engine.state().lease(id)?.clone();
    authorize(&peer.account, &lease)?;
    daemon.front_ends.check_release(&lease)?;
    let User { uid, name } = &peer.account.user;
    let cause = (*uid != lease.user.uid).then(|| format!("{name} asked for that"));
    end(&daemon.engine, lease, cause).await
}

pub async fn end(
    engine: &Arc<Engine>,
    mut lease: Lease,
    cause: Option<String>,
) -> Answer<api::Lease> {
    engine.state().handle(Input::End(lease.id, Outcome::Released, cause))?;
    // A lease without a process has left the ledger already.
    lease.outcome.get_or_insert(Outcome::Released);
    let shown = views::lease(engine, &engine.state(), &lease);
    sync_reservation(engine, shown).await
}

pub async fn place(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(new): JsonBody<NewPlacement>,
) -> Answer<api::Placement> {
    let (engine, spec) = (&daemon.engine, new.spec()?);
    let time = new.time_ms.map(Duration::from_millis);
    let later = || {
        let unleased = daemon.front_ends.batch.unleased();
        move |snapshot: &hostler_engine::Snapshot| unleased.later(snapshot)
    };
    let placed =
        admission::place(engine, &peer.account, &spec, new.among, time, new.wait, later).await?;
    let start = placed.start.map(|start| start.map(hostler_engine::clock::shown));
    Ok(Json(api::Placement {
        devices: placed.devices,
        reason: placed.reason,
        waits: start.is_some(),
        estimated_start: start.clone().and_then(Result::ok),
        no_estimate: start.and_then(Result::err),
        admission: placed.admission,
        simulated: engine.simulation.is_some(),
    }))
}

/// Holds back the answer about a reservation until a power cut could not undo it.
pub async fn sync_reservation(engine: &Arc<Engine>, lease: api::Lease) -> Answer<api::Lease> {
    if lease.reservation && (lease.granted.is_some() || lease.booking.is_some()) {
        engine.sync().await?;
    }
    Ok(Json(lease))
}

/// The lease, with its environment if the peer is the process that is to become the command.
pub async fn show(daemon: &Daemon, peer: &PeerIdentity, id: LeaseId) -> Answer<api::Lease> {
    let mut shown = show_without_cdi(&daemon.engine, peer, id).await?;
    views::add_estimate(daemon, &mut shown).await;
    daemon.front_ends.containers.add_variable(id, &mut shown).await;
    Ok(shown)
}

pub async fn show_without_cdi(
    engine: &Arc<Engine>,
    peer: &PeerIdentity,
    id: LeaseId,
) -> Answer<api::Lease> {
    let mut shown = {
        let mut state = memory_caps::establish(engine, id).await;
        let mut shown = views::lease(engine, &state, state.lease(id)?);
        if shown.state == LeaseState::Active && shown.pid.is_some() && shown.pid == peer.pid {
            // A process that left its cgroup would apply these variables to the wrong devices.
            let has_left = state.isolation.job(id).map(|job| job.has_left_cgroup());
            if has_left.transpose().map_err(failed)? == Some(true) {
                state.release(id, Outcome::Moved)?;
                return Err(Refused(Rejection::Ended(id, state.lease(id)?.ending()).into()));
            }
            shown.environment = Some(state.job_variables(id)?);
            shown.nodes = state.lease(id)?.nodes().map(|node| node.path.clone()).collect();
        }
        shown
    };
    resolve_variables(engine, id, &mut shown).await;
    Ok(Json(shown))
}

pub async fn resolve_variables(engine: &Engine, id: LeaseId, shown: &mut api::Lease) {
    if let Some(variables) = &mut shown.environment {
        shown.warnings.extend(plugin_variables::resolve(engine, id, variables).await);
    }
}
