//! Decides which card to change next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_core::partitions::{Aim, Card, Layout, Part, Step};
use hostler_core::{DeviceId, Repartition};

use super::{Plan, change, describe, loans};
use crate::devices::partitions::{Partitions, Progress};
use crate::polling::{NEARLY_A_SECOND, sleep_to_tick};
use crate::runtime::off_thread;
use crate::{Engine, NodeState, PauseCause};

/// Lets events that come together share a round, so that short leases are not slowed down.
const PAUSE: Duration = Duration::from_millis(20);
/// The pause after a step that a process was in the way of. Each try may interrupt the driver.
const BLOCKED_FOR: Duration = Duration::from_secs(5);

pub(crate) async fn run(engine: Arc<Engine>) {
    let wake = engine.state().devices.partitions.wake.clone();
    let (mut events, mut settings) =
        (engine.state().journal.changes(), engine.settings.subscribe());
    let mut availability = engine.state().wakers.availability_changes();
    // The stored inventory may be from before the last daemon's last step.
    let interrupted = Vec::from_iter(engine.state().devices.partitions.interrupted.iter().cloned());
    let pause = engine.pause_checks(interrupted, PauseCause::Resetting);
    engine.discovered().await;
    drop(pause);
    // None of these waits can fail, because the engine has the senders.
    drop(engine.started.subscribe().wait_for(|&started| started).await);
    loop {
        let has_changed = round(&engine).await;
        let is_needed = {
            let state = engine.state();
            !state.settings.partitioning.on_demand.is_empty()
                || !state.devices.partitions.records.is_empty()
        };
        if !has_changed {
            tokio::select! {
                () = wake.notified() => {}
                _ = settings.changed() => {}
                _ = events.changed(), if is_needed => tokio::time::sleep(PAUSE).await,
                _ = availability.changed(), if is_needed => {}
                () = sleep_to_tick(NEARLY_A_SECOND), if is_needed => {}
            }
        }
    }
}

/// Returns whether a card has been changed.
async fn round(engine: &Arc<Engine>) -> bool {
    let mut cards = engine.state().on_demand_ids();
    cards.extend(engine.state().devices.partitions.records.keys().cloned());
    let interval = engine.settings().discovery.interval;
    for id in &cards {
        describe::refresh(engine, id, interval).await;
    }
    {
        let mut state = engine.state();
        state.follow_on_demand();
        loans::unsettle(&mut state);
        let Partitions { is_known, progress, records, .. } = &mut state.devices.partitions;
        is_known.send_replace(true);
        progress.retain(|id, _| cards.contains(id) || records.contains_key(id));
        let held = Vec::from_iter(state.devices.partitions.held.keys().cloned());
        let dropped = held.iter().filter(|id| !cards.contains(id));
        dropped.for_each(|id| state.hold_for_change(id, Vec::new()));
    }
    let mut has_changed = false;
    for id in &cards {
        has_changed |= keep(engine, id).await;
    }
    serve_waiter(engine).await || has_changed
}

/// The steps to a layout, and the devices in their way. `None` if the card is not described.
pub(super) async fn plan(engine: &Engine, id: &DeviceId, layout: &Layout) -> Option<Plan> {
    let (card, made, busy) = {
        let state = engine.state();
        let card = state.devices.partitions.card(id)?.clone();
        let is_busy = |part: &&Part| {
            state.users_of(&part.devices).is_some() || state.booking_among(&part.devices).is_some()
        };
        let busy = Vec::from_iter(card.parts.iter().filter(is_busy).cloned());
        (card, state.devices.partitions.made(id), busy)
    };
    let (id, layout) = (id.clone(), layout.clone());
    let search = move || {
        let steps = card.plan(&layout, &made, |part| busy.contains(part))?;
        let in_the_way = card.in_the_way(&id, &steps);
        Ok((steps, in_the_way))
    };
    Some(off_thread(search).await)
}

/// Gives a card its layout, or clears away what a step has left unfinished. Returns whether it has
/// changed the card.
async fn keep(engine: &Arc<Engine>, id: &DeviceId) -> bool {
    let Some((taken, layout)) = take_stock(&mut engine.state(), id) else { return false };
    let planned = match &layout {
        Some(layout) => plan(engine, id, layout).await,
        None => {
            let state = engine.state();
            loans::plan(&state, id).or_else(|| Some(Ok((leftovers(&state, id)?, Vec::new()))))
        }
    };
    let Some(planned) = planned else { return false };
    let Some(steps) = follow_plan(&mut engine.state(), id, taken, layout, planned) else {
        return false;
    };
    // Somebody may have made a part there with the vendor's tool. The next round then plans again.
    let described = || engine.state().devices.partitions.card(id).cloned();
    let planned_for = described();
    describe::refresh(engine, id, Duration::ZERO).await;
    described() == planned_for && change::make(engine, id, steps, None).await
}

/// Brings a card's record up to date with its description. If something may need doing to the
/// card, it returns when that was taken, and the card's layout.
fn take_stock(state: &mut NodeState, id: &DeviceId) -> Option<(Instant, Option<Layout>)> {
    let partitions = &state.devices.partitions;
    let description = partitions.descriptions.get(id).filter(|it| !it.is_settled)?.clone();
    let (layout, is_in_doubt) = (partitions.layout(id).cloned(), partitions.is_in_doubt(id));
    if description.error.is_none() {
        state.end_interruption(id);
    }
    let card = match (description.card, description.error) {
        (Some(card), None) => card,
        (_, error) => {
            let why = error.unwrap_or_else(|| "the card is missing or cannot be split".into());
            let matters = layout.is_some() || state.devices.partitions.interrupted.contains(id);
            stand_by(state, id, matters.then_some(Progress::Failed(why)));
            return None;
        }
    };
    if state.devices.partitions.records.contains_key(id) {
        // Somebody else may make the same part later, and that one is not ours.
        let recorded = state.record_card(id, &[], |record| {
            record.made.retain(|site| is_in_doubt || card.part(site).is_some());
            record.lent = &record.lent & &record.made;
            record.in_step = false;
        });
        recorded.ok()?;
    }
    let has_failed = |aim| state.devices.partitions.recent_failure(id, aim).is_some();
    (!Aim::ALL.into_iter().any(has_failed)).then_some((description.taken, layout))
}

/// For a card without a layout: the steps that remove our half-made parts, or that join a card
/// which we have split for a request that has gone.
fn leftovers(state: &NodeState, id: &DeviceId) -> Option<Vec<Step>> {
    let partitions = &state.devices.partitions;
    let (Card { parts, split, .. }, made) = (partitions.card(id)?, partitions.made(id));
    if parts.is_empty()
        && *split == Some(true)
        && partitions.records.contains_key(id)
        && state.on_demand_ids().contains(id)
    {
        // No waiter can get a cluster manager's card.
        let may_join = state.is_managed(id) || !state.ledger().has_waiters();
        return may_join.then(|| vec![Step::SetSplit(false)]);
    }
    let half_made = parts.iter().filter(|it| it.devices.is_empty() && made.contains(&it.site));
    Some(half_made.map(|part| Step::Remove(part.site.clone())).collect())
}

/// Keeps the devices in a plan's way from new leases, and returns its steps once they are free.
fn follow_plan(
    state: &mut NodeState,
    id: &DeviceId,
    taken: Instant,
    layout: Option<Layout>,
    planned: Plan,
) -> Option<Vec<Step>> {
    let partitions = &state.devices.partitions;
    let is_current = partitions.descriptions.get(id).is_some_and(|it| it.taken == taken);
    if !is_current || partitions.layout(id) != layout.as_ref() {
        partitions.wake.notify_one();
        return None;
    }
    let (steps, in_the_way) = match planned {
        Ok(plan) => plan,
        Err(why) => {
            stand_by(state, id, Some(Progress::Failed(why.to_string())));
            return None;
        }
    };
    if steps.is_empty() {
        settle(state, id, layout);
        return None;
    }
    if let Some(why) = state.why_not_to_change(id, &in_the_way) {
        stand_by(state, id, Some(Progress::Waiting(why)));
        return None;
    }
    let users = state.users_of(&in_the_way);
    state.hold_for_change(id, in_the_way);
    let Some(users) = users else {
        let blocked = state.devices.partitions.blocked.get(id);
        return blocked.is_none_or(|since| since.elapsed() >= BLOCKED_FOR).then_some(steps);
    };
    state.devices.partitions.progress.insert(id.clone(), Progress::Waiting(users));
    None
}

/// Puts a card's devices back into use, and notes why the card is not as it should be.
fn stand_by(state: &mut NodeState, id: &DeviceId, progress: Option<Progress>) {
    state.devices.partitions.progress.remove(id);
    state.devices.partitions.progress.extend(progress.map(|it| (id.clone(), it)));
    state.hold_for_change(id, Vec::new());
}

fn settle(state: &mut NodeState, id: &DeviceId, layout: Option<Layout>) {
    // A whole card needs no keeping, and may be split on demand again.
    if layout.is_some_and(|it| it.is_whole())
        && state.record_card(id, &[], |record| record.layout = None).is_err()
    {
        return;
    }
    state.devices.partitions.descriptions.entry(id.clone()).and_modify(|it| it.is_settled = true);
    stand_by(state, id, None);
}

/// Changes a card for the first waiter that needs it. Returns whether there was one.
async fn serve_waiter(engine: &Arc<Engine>) -> bool {
    let Some(first) = engine.state().next_repartition() else { return false };
    // Somebody may have made a part there with the vendor's tool.
    describe::refresh(engine, &first.card, Duration::ZERO).await;
    let (card, steps, waiter) = {
        let mut state = engine.state();
        let next = state.next_repartition().filter(|it| it.card == first.card);
        let Some(Repartition { card, steps, waiter, claimed }) = next else { return true };
        let Some(described) = state.devices.partitions.card(&card) else { return false };
        let in_the_way = described.in_the_way(&card, &steps);
        state.devices.partitions.served.insert(waiter, (Instant::now(), claimed));
        state.follow_on_demand();
        state.hold_for_change(&card, in_the_way);
        (card, steps, waiter)
    };
    change::make(engine, &card, steps, Some(waiter)).await;
    true
}
