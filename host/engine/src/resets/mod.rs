//! Resets devices, on an operator's order or by itself.

mod automatic;
mod method;
mod task;

use std::sync::Arc;

pub(crate) use automatic::follow;
use hostler_core::{Code, Device, DeviceId, Refusal, ResetMethod, ResetStage};
pub(crate) use task::resume;

use crate::{Engine, NodeState};

/// Orders the reset of the named device's card, unless one that reaches it is pending. Returns the
/// card under which the reset is listed.
pub async fn order(engine: &Arc<Engine>, name: &str, user: &str) -> Result<DeviceId, Refusal> {
    let card = {
        let state = engine.state();
        if state.ledger().maintenance().is_some() {
            let why = "the node is in maintenance, in which Hostler touches no device; end the \
                       maintenance first";
            return Err(Refusal::new(Code::Conflict, why));
        }
        card_named(&state, name)?
    };
    if let Some(joined) = join_pending(&mut engine.state(), &card, Some(user)) {
        return joined;
    }
    let (label, id) = (card.label(), &card.id);
    let refuse = |why| Refusal::new(Code::Conflict, format!("cannot reset {label}: {why}"));
    let method = method::find(engine, &card).await.map_err(refuse)?.ok_or_else(|| {
        refuse(format!(
            "no plugin has a way to; reset it yourself between `hostler maintenance begin` and \
             `hostler maintenance end --reset {id}`"
        ))
    })?;
    start(engine, method, Some(user.into()))
}

/// Cancels the reset that reaches the named device, and returns the card under which it is listed.
pub fn cancel(engine: &Engine, name: &str, user: &str) -> Result<DeviceId, Refusal> {
    let mut state = engine.state();
    let card = card_named(&state, name)?;
    let refuse = |why| Err(Refusal::new(Code::Conflict, format!("{} {why}", card.label())));
    match state.devices.resets.pending(&card).cloned() {
        None => refuse("has no reset to cancel"),
        Some(reset) if reset.stage != ResetStage::Waiting => {
            refuse("is being reset already, which cannot be stopped")
        }
        Some(reset) => {
            let id = reset.method.card.id.clone();
            state.cancel_reset(reset, Some(user)).map(|()| id)
        }
    }
}

fn start(
    engine: &Arc<Engine>,
    method: ResetMethod,
    user: Option<String>,
) -> Result<DeviceId, Refusal> {
    // Another order may have come while the plugin made its plan.
    if let Some(joined) = join_pending(&mut engine.state(), &method.card, user.as_deref()) {
        return joined;
    }
    engine.state().order_reset(method.clone(), user)?;
    task::spawn(engine, &method);
    Ok(method.card.id)
}

/// Returns the card of the pending reset that reaches this one, if there is one. A waiting automatic
/// reset becomes the user's, because the daemon would withdraw its own.
fn join_pending(
    state: &mut NodeState,
    card: &Device,
    user: Option<&str>,
) -> Option<Result<DeviceId, Refusal>> {
    let pending = state.devices.resets.pending(card)?.clone();
    let id = pending.method.card.id.clone();
    if user.is_some() && pending.user.is_none() && pending.stage == ResetStage::Waiting {
        return Some(state.order_reset(pending.method, user.map(Into::into)).map(|()| id));
    }
    Some(Ok(id))
}

/// The card that a name stands for. An id may name one that has vanished since it was ordered reset.
fn card_named(state: &NodeState, name: &str) -> Result<Device, Refusal> {
    let inventory = state.ledger().inventory();
    let named = state.devices.named(inventory, name);
    if let Some(device) = named.iter().flatten().find_map(|id| inventory.get(id)) {
        return Ok(method::card_of(inventory, device).clone());
    }
    let ordered = name.parse().ok().and_then(|id| state.devices.resets.get(&id));
    if let Some(reset) = ordered.filter(|reset| !reset.stage.is_over()) {
        return Ok(reset.method.card.clone());
    }
    named?;
    Err(Refusal::new(Code::NotFound, format!("{name} has vanished, so no plugin can reach it")))
}
