//! The routes that order, cancel and list resets.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use hostler_api as api;
use hostler_core::DeviceId;
use hostler_engine::error::failed;
use hostler_engine::{Engine, resets};

use super::inputs::{DevicePath, EngineState};
use super::operator::require_admin;
use super::{Answer, PeerIdentity};
use crate::views;

pub async fn list(State(engine): EngineState) -> Json<Vec<api::Reset>> {
    let state = engine.state();
    Json(state.devices.resets.all().map(|reset| views::reset(&engine, &state, reset)).collect())
}

pub async fn order(
    State(engine): EngineState,
    peer: PeerIdentity,
    DevicePath { device }: DevicePath,
) -> Answer<api::Reset> {
    let card = resets::order(&engine, &device, require_admin(&peer)?).await?;
    show(&engine, &card).await
}

pub async fn cancel(
    State(engine): EngineState,
    peer: PeerIdentity,
    DevicePath { device }: DevicePath,
) -> Answer<api::Reset> {
    let card = resets::cancel(&engine, &device, require_admin(&peer)?)?;
    show(&engine, &card).await
}

/// Returns a card's reset once the change is synced to the disk.
async fn show(engine: &Arc<Engine>, card: &DeviceId) -> Answer<api::Reset> {
    engine.sync().await?;
    let state = engine.state();
    let reset = state.devices.resets.get(card).ok_or_else(|| failed("the reset was withdrawn"))?;
    Ok(Json(views::reset(engine, &state, reset)))
}
