//! The routes for a YARN NodeManager and its containers.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use hostler_api::{
    self as api, Code, DockerContainer, NewYarnLease, Refusal, YarnKey, YarnOffer, YarnTypes,
};
use hostler_core::{Lease, LeaseId};
use hostler_engine::{NodeState, admission};
use hostler_yarn::{Config, container_of};

use super::inputs::{EngineState, JsonBody, LeasePath, QueryParams};
use super::leases::{end, show_without_cdi, with_status};
use super::{Answer, PeerIdentity, Refused};
use crate::daemon::Daemon;

pub async fn offer(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    QueryParams(query): QueryParams<YarnTypes>,
) -> Answer<YarnOffer> {
    let config = daemon.front_ends.yarn.config_for(&peer.account)?;
    let types = Vec::from_iter(query.types.split(',').map(str::trim).filter(|it| !it.is_empty()));
    Ok(Json(daemon.front_ends.yarn.offer(&config, &types)))
}

pub async fn request(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    JsonBody(new): JsonBody<NewYarnLease>,
) -> Result<(StatusCode, Json<api::Lease>), Refused> {
    let config = require_node_manager(&daemon, &peer).await?;
    let id = daemon.front_ends.yarn.request(&config, &peer.account.user, new).await?;
    show_without_cdi(&daemon.engine, &peer, id).await.map(with_status)
}

/// Only the key is checked, since a container may run as its user, as the NodeManager or as nobody.
pub async fn enter(
    State(engine): EngineState,
    peer: PeerIdentity,
    LeasePath { id }: LeasePath,
    JsonBody(YarnKey { key }): JsonBody<YarnKey>,
) -> Answer<api::Lease> {
    if container_lease(&engine.state(), id)?.key != Some(key) {
        let why = format!("that is not the key to lease {id}");
        return Err(Refusal::new(Code::Forbidden, why).into());
    }
    admission::enter(&engine, &peer.account, peer.socket.clone(), id, Default::default()).await?;
    show_without_cdi(&engine, &peer, id).await
}

pub async fn docker(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    LeasePath { id }: LeasePath,
) -> Answer<api::Lease> {
    require_node_manager(&daemon, &peer).await?;
    let variables = daemon.front_ends.yarn.docker_variables(id).await?;
    let mut shown = show_without_cdi(&daemon.engine, &peer, id).await?;
    shown.environment = Some(variables.into_iter().map(|(name, it)| (name, Some(it))).collect());
    Ok(shown)
}

pub async fn attach(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    LeasePath { id }: LeasePath,
    JsonBody(container): JsonBody<DockerContainer>,
) -> Answer<api::Lease> {
    daemon.front_ends.yarn.attach(&peer.account, peer.socket.clone(), id, container).await?;
    show_without_cdi(&daemon.engine, &peer, id).await
}

pub async fn release(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    LeasePath { id }: LeasePath,
) -> Answer<api::Lease> {
    require_node_manager(&daemon, &peer).await?;
    let lease = container_lease(&daemon.engine.state(), id)?.clone();
    end(&daemon.engine, lease, None).await
}

/// Under Hadoop's default executor every container has the NodeManager's account too.
async fn require_node_manager(daemon: &Daemon, peer: &PeerIdentity) -> Result<Config, Refusal> {
    let engine = &daemon.engine;
    let config = daemon.front_ends.yarn.config_for(&peer.account)?;
    let caller = admission::identify(engine, peer.socket.clone()).await?;
    let user = &peer.account.user;
    admission::require_outside(&engine.state(), &caller, user, "speak for the NodeManager")?;
    Ok(config)
}

fn container_lease(state: &NodeState, id: LeaseId) -> Result<&Lease, Refusal> {
    let lease = Some(state.lease(id)?).filter(|lease| container_of(lease).is_some());
    lease.ok_or_else(|| Refusal::new(Code::Forbidden, format!("lease {id} is no YARN container's")))
}
