//! The routes for `hostler slurm`. Their `{id}` is the id of a job in Slurm.

use axum::Json;
use axum::extract::State;
use hostler_api::{
    Code, NewSlurmJob, Refusal, SlurmJob, SlurmQuery, SlurmSetup, SlurmStep, SlurmVariables,
};
use hostler_engine::throttle::long_poll;

use super::inputs::{JsonBody, LeasePath, QueryParams};
use super::operator::require_admin;
use super::{Answer, PeerIdentity};
use crate::daemon::Daemon;

pub async fn setup(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    QueryParams(query): QueryParams<SlurmQuery>,
) -> Answer<SlurmSetup> {
    require_admin(&peer)?;
    Ok(Json(long_poll(daemon.front_ends.slurm.setup(query.ask)).await?))
}

pub async fn start(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(new): JsonBody<NewSlurmJob>,
) -> Answer<SlurmJob> {
    require_admin(&peer)?;
    Ok(Json(long_poll(daemon.front_ends.slurm.start_job(new)).await?))
}

pub async fn show(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    path: LeasePath,
) -> Answer<SlurmJob> {
    Ok(Json(daemon.front_ends.slurm.job(job_id(&path)?, restricted_to(&peer))?))
}

pub async fn variables(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    path: LeasePath,
    JsonBody(step): JsonBody<SlurmStep>,
) -> Answer<SlurmVariables> {
    let slurm = &daemon.front_ends.slurm;
    Ok(Json(slurm.variables(job_id(&path)?, restricted_to(&peer), &step).await?))
}

pub async fn end(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    path: LeasePath,
) -> Answer<SlurmJob> {
    require_admin(&peer)?;
    Ok(Json(long_poll(daemon.front_ends.slurm.end_job(job_id(&path)?)).await?))
}

fn job_id(path: &LeasePath) -> Result<u32, Refusal> {
    let id = path.id.0;
    id.try_into().map_err(|_| Refusal::new(Code::Invalid, format!("no job in Slurm has id {id}")))
}

/// The user whose jobs the caller may see. An admin may see all.
fn restricted_to(peer: &PeerIdentity) -> Option<u32> {
    (!peer.account.admin).then_some(peer.account.user.uid)
}
