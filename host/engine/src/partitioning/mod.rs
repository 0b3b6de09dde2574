//! Splits and joins cards: for the layouts that admins set, and for requests where that is allowed.
//!
//! One task makes all changes, one card at a time. It believes only a plugin's description of a
//! card, so it can take up the work at any point at which a daemon has died.

mod change;
mod describe;
mod loans;
mod task;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use hostler_core::partitions::{Card, Layout, Site, Step, Unplaceable};
use hostler_core::{Code, Device, DeviceId, LeaseId, Refusal, Request};
use hostler_sandbox::Interface;
pub use loans::{Loan, borrow};
pub(crate) use task::run;

pub use crate::devices::partitions::Progress;
use crate::devices::partitions::{card_device, family};
use crate::error::failed;
use crate::throttle::long_poll;
use crate::{Engine, NodeState};

/// Listings within this time share one description, so that they cannot keep a driver busy.
const SHARED_FOR: Duration = Duration::from_secs(1);
/// How long a request waits for the first description of the cards after a start.
const FIRST_DESCRIPTION_TIMEOUT: Duration = Duration::from_secs(30);

/// The steps of a change, and the devices in their way.
type Plan = Result<(Vec<Step>, Vec<DeviceId>), Unplaceable>;

/// A card that can be split, as it is now.
pub struct CardStatus {
    pub device: Device,
    pub label: String,
    /// `None` if its plugin has never managed to describe it.
    pub card: Option<Card>,
    /// The parts that Hostler has made.
    pub made: BTreeSet<Site>,
    pub holders: BTreeMap<Site, BTreeSet<LeaseId>>,
    pub layout: Option<Layout>,
    pub on_demand: bool,
    pub progress: Option<Progress>,
}

/// The cards that can be split.
pub async fn list(engine: &Engine) -> Vec<CardStatus> {
    let mut ids = Vec::new();
    {
        let state = engine.state();
        let inventory = state.ledger().inventory();
        for (at, device) in inventory.devices().iter().enumerate() {
            let (card, plugin) =
                (device.parent.as_ref().unwrap_or(&device.id), inventory.plugin(at));
            let can_split =
                state.plugins.plugin(plugin).is_some_and(|it| it.exports(Interface::Partitioning));
            if can_split && !ids.contains(card) {
                ids.push(card.clone());
            }
        }
    }
    let mut cards = Vec::new();
    for id in &ids {
        describe::unless_changing(engine, id, SHARED_FOR).await;
        cards.extend(status(&engine.state(), id));
    }
    cards
}

/// The card that a name stands for, or that has the part with this name.
pub async fn show(engine: &Engine, name: &str) -> Result<CardStatus, Refusal> {
    let id = card_named(&engine.state(), name)?;
    describe::unless_changing(engine, &id, SHARED_FOR).await;
    require_status(&engine.state(), &id)
}

/// Stores a layout for a card, unless the card cannot have it. The task then makes it.
pub async fn set_layout(
    engine: &Arc<Engine>,
    name: &str,
    layout: &str,
    user: &str,
) -> Result<CardStatus, Refusal> {
    let layout: Layout = layout.parse().map_err(|why| Refusal::new(Code::Invalid, why))?;
    let id = card_named(&engine.state(), name)?;
    describe::unless_changing(engine, &id, Duration::ZERO).await;
    let label = require_status(&engine.state(), &id)?.label;
    let refuse = |code, why: &str| {
        Refusal::new(code, format!("cannot give {label} the layout {layout}: {why}"))
    };
    let Some(plan) = task::plan(engine, &id, &layout).await else {
        let state = engine.state();
        let error =
            state.devices.partitions.descriptions.get(&id).and_then(|it| it.error.as_deref());
        return Err(refuse(Code::Failed, error.unwrap_or("the node is in maintenance")));
    };
    let (_, in_the_way) = plan.map_err(|why| refuse(Code::Impossible, &why.to_string()))?;
    {
        let mut state = engine.state();
        if state.is_left_out(&id) {
            return Err(refuse(Code::Conflict, "[devices] in the configuration leaves it out"));
        }
        if let Some(booked) = state.booking_among(&in_the_way) {
            return Err(refuse(Code::Conflict, &format!("{booked}; release that first")));
        }
        state.set_layout(&id, Some(layout.clone()), user)?;
    }
    engine.sync().await?;
    require_status(&engine.state(), &id)
}

/// Stops keeping a card's layout. Its parts stay, and stay ours.
pub async fn forget_layout(
    engine: &Arc<Engine>,
    name: &str,
    user: &str,
) -> Result<CardStatus, Refusal> {
    let id = card_named(&engine.state(), name)?;
    describe::unless_changing(engine, &id, SHARED_FOR).await;
    if engine.state().devices.partitions.layout(&id).is_some() {
        engine.state().set_layout(&id, None, user)?;
        engine.sync().await?;
    }
    require_status(&engine.state(), &id)
}

/// Turns a request for an amount of memory into one for a part, if only that can meet it. Just
/// after a start, it also keeps a request from being refused before the cards are described.
pub(crate) async fn adapt(engine: &Engine, request: Request) -> Result<Request, Refusal> {
    let mut is_known = {
        let state = engine.state();
        if state.settings.partitioning.on_demand.is_empty()
            || state.ledger().admit(&request, None, None).is_ok()
        {
            return Ok(request);
        }
        state.devices.partitions.is_known.subscribe()
    };
    if !*is_known.borrow() {
        let known = async { is_known.wait_for(|&known| known).await.map(drop).map_err(failed) };
        long_poll(tokio::time::timeout(FIRST_DESCRIPTION_TIMEOUT, known))
            .await
            .unwrap_or(Ok(()))?;
    }
    Ok(engine.state().ledger().with_part_for_memory(&request).unwrap_or(request))
}

fn card_named(state: &NodeState, name: &str) -> Result<DeviceId, Refusal> {
    let inventory = state.ledger().inventory();
    if let Ok(id) = name.parse()
        && inventory.get(&id).is_none()
        && family(inventory, &id).next().is_some()
    {
        return Ok(id);
    }
    let named = state.devices.named(inventory, name)?;
    let card =
        |id: &DeviceId| inventory.get(id).and_then(|it| it.parent.clone()).unwrap_or(id.clone());
    named
        .first()
        .map(card)
        .ok_or_else(|| Refusal::new(Code::NotFound, format!("{name} is no card")))
}

fn require_status(state: &NodeState, id: &DeviceId) -> Result<CardStatus, Refusal> {
    status(state, id).ok_or_else(|| {
        let label = state.card_label(id);
        match card_device(state.ledger().inventory(), id) {
            _ if state.ledger().maintenance().is_some() => {
                Refusal::new(Code::Busy, format!("cannot look at {label}: the node is in maintenance"))
            }
            Some((_, plugin)) => Refusal::new(
                Code::Impossible,
                format!("plugin {plugin} cannot split {label}; `hostler partition` lists the cards that can be"),
            ),
            None => Refusal::new(Code::NotFound, format!("the node does not list {label} now")),
        }
    })
}

fn status(state: &NodeState, id: &DeviceId) -> Option<CardStatus> {
    let partitions = &state.devices.partitions;
    let description =
        partitions.descriptions.get(id).filter(|it| it.card.is_some() || it.error.is_some())?;
    let parts = description.card.iter().flat_map(|card| &card.parts);
    let failure = description.error.clone().map(Progress::Failed);
    let (device, _) = card_device(state.ledger().inventory(), id)?;
    // A request cannot ask for a part that has the resource of its card.
    let can_be_asked_for = |it: &Card| it.profiles.iter().any(|it| it.resource != device.resource);
    let on_demand = state.on_demand_ids().contains(id)
        && description.card.as_ref().is_none_or(can_be_asked_for);
    Some(CardStatus {
        device,
        label: state.card_label(id),
        card: description.card.clone(),
        made: partitions.made(id),
        holders: parts.map(|it| (it.site.clone(), state.holders_of(&it.devices))).collect(),
        layout: partitions.layout(id).cloned(),
        on_demand,
        progress: partitions.progress.get(id).cloned().or(failure),
    })
}
