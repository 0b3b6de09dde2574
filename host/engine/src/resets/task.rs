//! Carries out one reset.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hostler_core::{DeviceId, Reset, ResetMethod, ResetStage};
use tokio::time::{sleep, timeout};

use super::automatic::withdraw_needless;
use super::method::{self, STUCK_AFTER};
use crate::Engine;
use crate::outage::{Idle, Outage};
use crate::processes::POLL_INTERVAL;
use crate::runtime::off_thread;

const PURPOSE: &str = "reset";
/// Each change of a plan may close the driver once more, which disturbs other devices.
const MAX_PLAN_CHANGES: u32 = 3;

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
    if engine.state().devices.resets.get(&card).is_some_and(|it| it.stage != ResetStage::Waiting) {
        outage.mark_begun();
    }
    let task = tokio::spawn(run(engine.clone(), card.clone(), outage));
    engine.state().devices.resets.running.insert(card, (outage_id, task.abort_handle()));
}

async fn run(engine: Arc<Engine>, card: DeviceId, mut outage: Outage) {
    // It is read anew after each wait, since an operator may have taken an automatic reset over.
    let ordered = || engine.state().devices.resets.get(&card).cloned();
    let mut plan_changes = 0;
    let result = loop {
        let Some(Reset { method: old, stage, .. }) = ordered() else { return };
        let (idle, planned) = if stage == ResetStage::Resetting {
            // Lines from the middle of the interrupted step are still in the log, and must not be
            // judged. The card may not be listed, so its plan is kept.
            let ids = engine.state().reached(&old);
            let _pause = engine.pause_checks(ids, crate::PauseCause::Resetting);
            (outage.wait_until_free(&old.services).await, Ok(old.clone()))
        } else {
            // The wait may be long, and the companions may change meanwhile.
            outage.wait_and_ask(&old.services, || replan(&engine, &old)).await
        };
        withdraw_needless(&mut engine.state());
        let Some(reset) = ordered() else { return };
        let method = match planned {
            Ok(method) if is_covered(&method, &old) => {
                break carry_out(&engine, &outage, idle, Reset { method, ..reset }).await;
            }
            Ok(_) if plan_changes == MAX_PLAN_CHANGES => {
                break Err("its plan keeps changing".into());
            }
            Ok(method) => method,
            Err(why) => break Err(why),
        };
        plan_changes += 1;
        drop(idle);
        if let Err(refusal) = engine.state().order_reset(method.clone(), reset.user) {
            break Err(refusal.error);
        }
        outage = Outage::begin(&engine, &method.devices(), PURPOSE);
        let running = &mut engine.state().devices.resets.running;
        running.entry(card.clone()).and_modify(|(id, _)| *id = outage.id);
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
    mut idle: Idle<'_>,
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
    let mut step = pin!(async {
        let result = off_thread(move || resetter.reset(&devices, &attributes)).await;
        // An action that was given up at the deadline may yet reset the card, under its next job.
        while method.devices().iter().any(|device| engine.machine.has_stuck_action(device)) {
            sleep(POLL_INTERVAL).await;
        }
        result.map_err(|error| error.to_string())
    });
    let limit = Duration::from_millis(plugin.config().limits.step_ms.get().into()) + STUCK_AFTER;
    let result = match timeout(limit, &mut step).await {
        Ok(result) => result,
        Err(_) => {
            let stuck = format!("plugin {}, whose step is stuck in the kernel", method.plugin);
            outage.set_waits_for(Some(stuck));
            idle.step_aside().await;
            step.await.and(Err("its step ran past its time limit".into()))
        }
    };
    if result.is_ok() {
        engine.state().count_reset(&method);
    }
    idle.finish(result.is_ok()).await;
    result?;
    engine.state().doubt_after_reset(&method.card, was_split).map_or(Ok(()), Err)
}
