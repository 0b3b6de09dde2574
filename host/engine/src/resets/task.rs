//! Carries out one reset.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hostler_core::{DeviceId, Reset, ResetMethod, ResetStage};
use tokio::time::timeout;

use super::method;
use crate::Engine;
use crate::outage::{Idle, Outage};
use crate::runtime::off_thread;

const PURPOSE: &str = "reset";
/// A step that runs this long past its own deadline can only be stuck in the kernel.
const STUCK_AFTER: Duration = Duration::from_secs(10);

/// Takes over the resets that an earlier daemon left. No lease may have been granted yet.
pub(crate) fn resume(engine: &Arc<Engine>) {
    let pending = engine.state().devices.resets.all().cloned().collect::<Vec<_>>();
    for reset in pending.into_iter().filter(|reset| !reset.stage.is_over()) {
        let has_rebooted = reset.boot != engine.state().devices.health.boot();
        // A reboot resets every device. The step is not repeated, since it may be what hung the node.
        match (has_rebooted, reset.stage) {
            (false, _) => spawn(engine, &reset.method),
            (true, ResetStage::Waiting) => drop(engine.state().cancel_reset(reset, None)),
            (true, _) => {
                let why = "the node was rebooted in the middle of it".into();
                engine.state().end_reset(&reset.method.card.id, Some(why));
            }
        }
    }
}

/// The devices are out of use when this returns.
pub(super) fn spawn(engine: &Arc<Engine>, method: &ResetMethod) {
    let outage = Outage::begin(engine, &method.devices(), PURPOSE);
    let (card, outage_id) = (method.card.id.clone(), outage.id);
    let task = tokio::spawn(run(engine.clone(), card.clone(), outage));
    engine.state().devices.resets.running.insert(card, (outage_id, task.abort_handle()));
}

async fn run(engine: Arc<Engine>, card: DeviceId, mut outage: Outage) {
    let Some(mut reset) = engine.state().devices.resets.get(&card).cloned() else { return };
    // Lines from the middle of an interrupted step are still in the log, and must not be judged.
    let ids = engine.state().reached(&reset.method);
    let mut interrupted = (reset.stage == ResetStage::Resetting)
        .then(|| engine.pause_checks(ids, crate::PauseCause::Resetting));
    let result = loop {
        let idle = outage.wait_until_free(&reset.method.services).await;
        // The wait may have been long. After an interrupted step, the card may not be listed.
        if interrupted.take().is_none() {
            match replan(&engine, &reset.method).await {
                Ok(method) if is_covered(&method, &reset.method) => reset.method = method,
                Ok(method) => {
                    drop(idle);
                    reset.method = method;
                    outage = Outage::begin(&engine, &reset.method.devices(), PURPOSE);
                    let running = &mut engine.state().devices.resets.running;
                    running.entry(card.clone()).and_modify(|(id, _)| *id = outage.id);
                    continue;
                }
                Err(why) => break Err(why),
            }
        }
        break carry_out(&engine, &outage, idle, reset).await;
    };
    engine.state().end_reset(&card, result.err());
}

async fn replan(engine: &Engine, old: &ResetMethod) -> Result<ResetMethod, String> {
    let new = method::find(engine, &old.card).await?.ok_or("no plugin can reset it now")?;
    if new.card.id != old.card.id {
        return Err(format!("it is now {}; order the reset again", new.card.id));
    }
    Ok(new)
}

/// Whether the wait for the `old` method has cleared the way for the `new` one.
fn is_covered(new: &ResetMethod, old: &ResetMethod) -> bool {
    new.reach() == old.reach() && old.services.iter().all(|name| new.services.contains(name))
}

async fn carry_out(
    engine: &Arc<Engine>,
    outage: &Outage,
    idle: Idle<'_>,
    reset: Reset,
) -> Result<(), String> {
    let (method, was_split) = (reset.method.clone(), idle.was_split(&reset.method.card));
    let plugin = engine.state().plugins.plugin(&method.plugin).cloned();
    let resetter = plugin.as_ref().and_then(|it| it.resetter(engine.machine.cached_hardware()));
    let (Some(plugin), Some(mut resetter)) = (plugin, resetter) else {
        idle.finish(false).await;
        return Err(format!("plugin {} is not loaded", method.plugin));
    };
    engine.state().begin_reset(reset).map_err(|refusal| refusal.error)?;
    engine.sync_store().await.map_err(|error| error.to_string())?;

    let (devices, attributes) = (method.devices(), method.attributes.clone());
    let mut step = pin!(off_thread(move || resetter.reset(&devices, &attributes)));
    let limit = Duration::from_millis(plugin.config().limits.step_ms.get().into()) + STUCK_AFTER;
    let Ok(result) = timeout(limit, &mut step).await else {
        // The rest of the node goes on. These devices stay out of use until the kernel lets go.
        let stuck = format!("plugin {}, whose step is stuck in the kernel", method.plugin);
        outage.set_waits_for(Some(stuck));
        idle.finish(false).await;
        let error = step.await.err().map(|error| error.to_string());
        return Err(error.unwrap_or_else(|| "its step ran past its time limit".into()));
    };
    if result.is_ok() {
        engine.state().count_reset(&method);
    }
    idle.finish(result.is_ok()).await;
    result.map_err(|error| error.to_string())?;
    engine.state().doubt_after_reset(&method.card, was_split).map_or(Ok(()), Err)
}
