//! Begins and ends maintenance, during which the daemon does not use the driver.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hostler_core::{DeviceId, EventKind, Maintenance, MaintenanceWindow, Refusal};
use hostler_linux::boot;

use crate::Engine;
use crate::error::failed;
use crate::polling::{NEARLY_A_SECOND, sleep_to_tick};
use crate::runtime::off_thread;

/// How long to wait for discovery just after the driver was loaded, when the driver is slow.
pub const DRIVER_START_TIMEOUT: Duration = Duration::from_secs(30);

/// An admin who begins maintenance during a scheduled window takes it over: it no longer ends by
/// itself.
pub async fn begin(engine: &Engine, maintenance: Maintenance) -> Result<(), Refusal> {
    let _one_at_a_time = engine.changing_maintenance.lock().await;
    let stuck = suspend(engine, maintenance).await;
    let mut state = engine.state();
    if state.window_has_begun() && state.ledger().maintenance().is_some() {
        state.set_window(None, &[])?;
    }
    stuck
}

async fn suspend(engine: &Engine, maintenance: Maintenance) -> Result<(), Refusal> {
    engine.state().begin_maintenance(maintenance)?;
    engine.discovery().set_paused(true);
    let Some(pid) = suspend_driver(engine, true).await else { return Ok(()) };
    Err(failed(format!(
        "maintenance has begun, but the NVML worker ({pid}) is stuck in the driver"
    )))
}

pub async fn end(engine: &Engine, user: &str, reset: &BTreeSet<DeviceId>) -> Result<(), Refusal> {
    let _one_at_a_time = engine.changing_maintenance.lock().await;
    resume(engine, user, reset).await
}

/// Begins and ends the maintenance that is scheduled.
pub(crate) async fn follow_schedule(engine: Arc<Engine>) {
    loop {
        let scheduled = {
            let mut state = engine.state();
            let is_idle = state.ledger().maintenance_window().is_none();
            is_idle.then(|| state.journal.next_event(Some(EventKind::Operator), None))
        };
        match scheduled {
            Some(next_order) => drop(next_order.await),
            // A failure has been logged, and the next round tries again.
            None => {
                drop(keep_schedule(&engine).await);
                sleep_to_tick(NEARLY_A_SECOND).await;
            }
        }
    }
}

async fn keep_schedule(engine: &Engine) -> Result<(), Refusal> {
    let _one_at_a_time = engine.changing_maintenance.lock().await;
    let (window, began) = {
        let state = engine.state();
        let window = state.ledger().maintenance_window().filter(|_| state.window_has_begun());
        (window.cloned(), state.ledger().maintenance().map(|it| it.since))
    };
    let Some(MaintenanceWindow { user, note, start, end }) = window else { return Ok(()) };
    let is_over = end.is_some_and(|end| end <= boot::wall_clock());
    match began {
        None if !is_over => suspend(engine, Maintenance { user, note, since: start }).await,
        // Only maintenance that began by itself ends by itself.
        Some(since) if is_over && since == start => resume(engine, &user, &BTreeSet::new()).await,
        _ if is_over || end.is_none() => engine.state().set_window(None, &[]),
        _ => Ok(()),
    }
}

async fn resume(engine: &Engine, user: &str, reset: &BTreeSet<DeviceId>) -> Result<(), Refusal> {
    // The driver resumes first, so that no later check uses a snapshot from before the maintenance.
    suspend_driver(engine, false).await;
    let result = engine.state().end_maintenance(user, reset);
    if result.is_err() {
        let in_maintenance = engine.state().ledger().maintenance().is_some();
        suspend_driver(engine, in_maintenance).await;
        return result;
    }
    engine.discovery().set_paused(false);
    engine.rediscover(DRIVER_START_TIMEOUT).await;
    engine.state().resume();
    Ok(())
}

async fn suspend_driver(engine: &Engine, suspended: bool) -> Option<u32> {
    let machine = engine.machine.clone();
    off_thread(move || machine.suspend_driver(suspended)).await
}
