//! Asks a card's plugin how the card is split.

use std::time::{Duration, Instant};

use hostler_core::{Device, DeviceId};
use hostler_sandbox::Partitioner;

use crate::Engine;
use crate::devices::partitions::{Description, Progress, card_device, listing};
use crate::runtime::off_thread;

/// How soon a description that failed is tried again.
const RETRY: Duration = Duration::from_secs(2);

/// A card as its plugin is shown it, and a way to call that plugin if it can split cards.
pub(super) fn partitioner(engine: &Engine, id: &DeviceId) -> Option<(Device, Partitioner)> {
    let state = engine.state();
    let (device, plugin) = card_device(state.ledger().inventory(), id)?;
    Some((device, state.plugins.plugin(&plugin)?.partitioner(engine.machine.hardware())?))
}

/// For callers other than the task, which describes a card itself after each step.
pub(super) async fn unless_changing(engine: &Engine, id: &DeviceId, max_age: Duration) {
    let is_busy = {
        let partitions = &engine.state().devices.partitions;
        partitions.progress.get(id) == Some(&Progress::Changing)
            || engine.machine.is_driver_closed() && partitions.descriptions.contains_key(id)
    };
    if !is_busy {
        refresh(engine, id, max_age).await;
    }
}

/// Describes a card, unless its description is younger than `max_age` and its devices are the same.
pub(super) async fn refresh(engine: &Engine, id: &DeviceId, max_age: Duration) {
    let needs_describing = || {
        let state = engine.state();
        let listing = listing(state.ledger().inventory(), id);
        let is_fresh = state.devices.partitions.descriptions.get(id).is_some_and(|it| {
            let max_age = if it.error.is_some() { max_age.min(RETRY) } else { max_age };
            it.listing == listing && it.taken.elapsed() < max_age
        });
        // The driver is not used during maintenance.
        (!is_fresh && state.ledger().maintenance().is_none()).then_some(listing)
    };
    if needs_describing().is_none() {
        return;
    }
    let describing = engine.state().devices.partitions.describing.clone();
    let _in_turn = describing.lock().await;
    // The driver is closed while any of its cards is reset.
    engine.machine.driver_open().await;
    let Some(listing) = needs_describing() else { return };
    let answer = match partitioner(engine, id) {
        Some((device, mut plugin)) => off_thread(move || plugin.describe(&device)).await,
        None => Ok(None),
    };
    let mut state = engine.state();
    let descriptions = &mut state.devices.partitions.descriptions;
    let before = descriptions.get(id).map(|it| it.card.clone());
    let (card, error) = match answer {
        Ok(card) => (card, None),
        Err(error) => (descriptions.remove(id).and_then(|it| it.card), Some(error.to_string())),
    };
    let has_changed = before.as_ref() != Some(&card);
    let description =
        Description { card, error, listing, taken: Instant::now(), is_settled: false };
    descriptions.insert(id.clone(), description);
    if has_changed {
        state.wakers.availability.send_replace(());
    }
}
