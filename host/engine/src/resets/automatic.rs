//! Finds out which faulty cards a plugin can reset, and with `health.auto-reset` orders that.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hostler_core::{
    AutoReset, Condition, Device, DeviceId, EventKind, Fault, Reach, Reset, ResetMethod, ResetStage,
};
use hostler_linux::boot;

use super::{method, start};
use crate::polling::{NEARLY_A_SECOND, sleep_to_tick};
use crate::{Engine, NodeState};

/// How long a plugin's plan is used, unless the inventory or the plugins change.
const PLAN_LIFETIME: Duration = Duration::from_secs(30);

/// For each faulty card, when the plugins were asked, and how they would reset it or why not.
type Methods = BTreeMap<DeviceId, (Instant, Result<Option<ResetMethod>, String>)>;

pub(crate) async fn follow(engine: Arc<Engine>) {
    // Until the devices are listed, a reset that an earlier daemon ordered would look needless.
    drop(engine.started.subscribe().wait_for(|&started| started).await);
    engine.discovered().await;
    let mut inventory_changes = engine.state().wakers.inventory_changes();
    let mut methods = Methods::new();
    loop {
        let health_changes = engine.state().journal.next_event(Some(EventKind::Health), None);
        let cards = faulty_cards(&engine.state());
        methods.retain(|id, (asked, _)| cards.contains_key(id) && asked.elapsed() < PLAN_LIFETIME);
        for card in cards.values() {
            // Its plan may have changed while it waited, and the older one must not be ordered again.
            let ordered = engine.state().devices.resets.get(&card.id).cloned();
            if let Some(reset) = ordered.filter(|it| it.stage == ResetStage::Waiting) {
                methods.insert(card.id.clone(), (Instant::now(), Ok(Some(reset.method))));
            }
            let may_ask = may_touch(&engine.state(), card);
            if may_ask && !methods.contains_key(&card.id) {
                let method = method::find(&engine, card).await;
                let method = method.map_err(|why| format!("cannot reset {}: {why}", card.label()));
                methods.insert(card.id.clone(), (Instant::now(), method));
            }
        }
        act(&engine, &methods);
        tokio::select! {
            _ = inventory_changes.changed() => methods.clear(),
            _ = health_changes => {}
            () = sleep_to_tick(NEARLY_A_SECOND), if !cards.is_empty() => {}
        }
    }
}

fn faulty_cards(state: &NodeState) -> BTreeMap<DeviceId, Device> {
    let inventory = state.ledger().inventory();
    let is_faulty = |&(at, _): &(usize, _)| {
        let health = state.devices.health.of(at);
        health.condition >= Condition::Degraded && health.remedy.is_some()
    };
    let faulty = inventory.devices().iter().enumerate().filter(is_faulty);
    let cards = faulty.map(|(_, device)| method::card_of(inventory, device));
    cards.map(|card| (card.id.clone(), card.clone())).collect()
}

fn act(engine: &Arc<Engine>, methods: &Methods) {
    withdraw_needless(&mut engine.state());
    let (mut resetters, mut due) = (BTreeMap::new(), BTreeMap::new());
    for method in methods.values().filter_map(|(_, method)| method.as_ref().ok()?.as_ref()) {
        let card = &method.card;
        resetters.insert(card.id.clone(), method.plugin.clone());
        let Some((action, time, fault)) = next(&engine.state(), method) else { continue };
        match (action, time <= boot::wall_clock()) {
            // A failure has been logged, and the next round tries again.
            (AutoReset::Reset, true) => drop(start(engine, method.clone(), None)),
            (AutoReset::Reset, false) => drop(due.insert(card.id.clone(), time)),
            (AutoReset::GiveUp, true) => engine.state().give_up_resetting(card, &fault),
            (AutoReset::GiveUp, false) => {}
        }
    }
    let resets = &mut engine.state().devices.resets;
    (resets.resetters, resets.due) = (resetters, due);
    let refused = methods.iter().filter_map(|(id, (_, method))| Some((id, method.as_ref().err()?)));
    resets.refusals = refused.map(|(id, why)| (id.clone(), why.clone())).collect();
}

fn next(state: &NodeState, method: &ResetMethod) -> Option<(AutoReset, SystemTime, Fault)> {
    let (card, resets) = (&method.card, &state.devices.resets);
    let fault = wanted_for(state, method)?;
    // A companion with a fault of its own would otherwise bring a cancelled reset straight back.
    let is_declined = |it: &Reset| {
        it.stage == ResetStage::Cancelled
            && it.since >= fault.since
            && it.method.reach().covers(card)
    };
    if resets.pending(card).is_some()
        || resets.all().any(is_declined)
        // A stored fault may have ended with a reboot, or with a reset by hand.
        || !state.is_checked(&Reach::of([card]))
        || !may_touch(state, card)
    {
        return None;
    }
    let attempts = resets.history.attempts.get(&card.id).copied().unwrap_or_default();
    let (action, time) = state.settings.health.reset_rules().next(attempts, fault.since);
    Some((action, time, fault))
}

/// The fault for which the daemon may reset a card. It leaves alone what the operator has set aside.
fn wanted_for(state: &NodeState, method: &ResetMethod) -> Option<Fault> {
    let (inventory, reach) = (state.ledger().inventory(), method.reach());
    let names = |names: &[String], at| names.iter().any(|it| inventory.all_named(it).contains(&at));
    let devices = &state.settings.devices;
    let is_set_aside = |(at, device): (usize, &Device)| {
        state.devices.shown_drain(inventory, device).is_some() || names(&devices.exclude, at)
    };
    let is_allowed = |card: &Device| {
        let on_card = Reach::of([card]);
        let mut on_card = on_card.within(inventory);
        devices.allow.as_ref().is_none_or(|allowed| on_card.any(|(at, _)| names(allowed, at)))
    };
    if !state.settings.health.auto_reset
        || reach.within(inventory).any(is_set_aside)
        || !method.devices().iter().all(is_allowed)
    {
        return None;
    }
    state.fault_to_reset(&method.card)
}

/// Drops the automatic resets that still wait, although their reason has gone.
pub(super) fn withdraw_needless(state: &mut NodeState) {
    let is_needless = |it: &&Reset| {
        it.user.is_none()
            && it.stage == ResetStage::Waiting
            && wanted_for(state, &it.method).is_none()
    };
    for reset in Vec::from_iter(state.devices.resets.all().filter(is_needless).cloned()) {
        drop(state.cancel_reset(reset, None));
    }
}

/// Whether a plugin may look at a card now.
fn may_touch(state: &NodeState, card: &Device) -> bool {
    state.ledger().maintenance().is_none() && !state.devices.outages.has_begun(card)
}
