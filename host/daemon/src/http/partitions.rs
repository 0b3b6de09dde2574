//! The routes that show and set how cards are split.

use axum::Json;
use axum::extract::State;
use hostler_api::{self as api, CardState, NewLayout};
use hostler_core::partitions::{Part, Profile};
use hostler_engine::Engine;
use hostler_engine::partitioning::{self, CardStatus, Progress};

use super::inputs::{DevicePath, EngineState, JsonBody};
use super::operator::require_admin;
use super::{Answer, PeerIdentity};

pub async fn list(State(engine): EngineState) -> Json<Vec<api::Card>> {
    let cards = partitioning::list(&engine).await;
    Json(cards.into_iter().map(|card| view(&engine, card)).collect())
}

pub async fn show(
    State(engine): EngineState,
    DevicePath { device }: DevicePath,
) -> Answer<api::Card> {
    Ok(Json(view(&engine, partitioning::show(&engine, &device).await?)))
}

pub async fn set(
    State(engine): EngineState,
    peer: PeerIdentity,
    DevicePath { device }: DevicePath,
    JsonBody(NewLayout { layout }): JsonBody<NewLayout>,
) -> Answer<api::Card> {
    let card = partitioning::set_layout(&engine, &device, &layout, require_admin(&peer)?).await?;
    Ok(Json(view(&engine, card)))
}

pub async fn forget(
    State(engine): EngineState,
    peer: PeerIdentity,
    DevicePath { device }: DevicePath,
) -> Answer<api::Card> {
    let card = partitioning::forget_layout(&engine, &device, require_admin(&peer)?).await?;
    Ok(Json(view(&engine, card)))
}

fn view(engine: &Engine, status: CardStatus) -> api::Card {
    let CardStatus { device, label, card, made, holders, layout, on_demand, progress } = status;
    let (state, reason) = match progress {
        None => (CardState::Ready, None),
        Some(Progress::Changing) => (CardState::Changing, None),
        Some(Progress::Waiting(why)) => (CardState::Waiting, Some(why)),
        Some(Progress::Failed(why)) => (CardState::Failed, Some(why)),
    };
    let profile = |profile: &Profile| {
        let Profile { name, resource, devices, memory, size, starts, most, .. } = profile.clone();
        api::Profile { name, resource, devices, memory, size, starts, most }
    };
    let part = |Part { site, devices }: &Part| api::Part {
        profile: site.profile.clone(),
        start: site.start,
        devices: devices.clone(),
        own: made.contains(site),
        leases: holders.get(site).into_iter().flatten().copied().collect(),
    };
    api::Card {
        id: device.id,
        label,
        model: device.model,
        pci: device.pci,
        slots: card.as_ref().map_or(0, |card| card.slots),
        profiles: card.iter().flat_map(|card| &card.profiles).map(profile).collect(),
        split: card.as_ref().is_some_and(|card| !card.is_whole()),
        parts: card.iter().flat_map(|card| &card.parts).map(part).collect(),
        layout: layout.map(|layout| layout.to_string()),
        on_demand,
        state,
        reason,
        simulated: engine.simulation.is_some(),
    }
}
