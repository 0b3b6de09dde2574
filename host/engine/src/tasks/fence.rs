//! Keeps the fence in step with the machine's cgroups, users and displays.

use std::sync::Arc;
use std::time::Duration;

use hostler_core::Lease;
use hostler_linux::seats;

use crate::isolation::Exemptions;
use crate::polling::{NEARLY_A_SECOND, sleep_to_tick};
use crate::runtime::off_thread;
use crate::{Engine, Error};

/// This is short, because a compositor opens the GPU soon after its user has logged in.
const LEASED_DISPLAY_INTERVAL: Duration = Duration::from_millis(50);

/// Logs a failure unless it is the same as the last.
fn warn_once(last: &mut Option<String>, outcome: Result<(), Error>) {
    let error = outcome.err().map(|error| error.to_string());
    if let Some(text) = &error
        && error != *last
    {
        tracing::warn!("{text}");
    }
    *last = error;
}

/// Keeps a leased GPU open to the sessions on the display that it drives.
pub async fn follow_displays(engine: Arc<Engine>) {
    loop {
        let fenced = engine.fence.current().is_some();
        if fenced && !engine.state().isolation.displays.is_empty() {
            let users = off_thread(seats::users).await;
            engine.state().set_console_users(users);
        }
        let is_leased = {
            let state = engine.state();
            let mut held = state.ledger().holding().flat_map(Lease::devices);
            held.any(|it| state.isolation.displays.contains(&it.id))
        };
        if fenced && is_leased {
            tokio::time::sleep(LEASED_DISPLAY_INTERVAL).await;
        } else {
            sleep_to_tick(NEARLY_A_SECOND).await;
        }
    }
}

pub async fn follow_cgroups(engine: Arc<Engine>) {
    let mut last_error = None;
    loop {
        if engine.fence.current().is_some() {
            let (has_pods, jobs) = {
                let state = engine.state();
                let jobs = state.ledger().holding().filter_map(|it| state.isolation.job(it.id));
                let mut claims = state.ledger().external_leases().filter_map(|it| it.claim());
                let has_external = claims.any(|claim| !claim.as_user);
                (state.settings.has_pods || has_external, Vec::from_iter(jobs.cloned()))
            };
            let engine = engine.clone();
            let outcome = off_thread(move || engine.fence.refresh(has_pods, &jobs)).await;
            warn_once(&mut last_error, outcome);
        }
        sleep_to_tick(NEARLY_A_SECOND).await;
    }
}

/// This is a separate task, so that a user database that hangs leaves no cgroup unfenced.
pub async fn follow_users(engine: Arc<Engine>) {
    let (mut exemptions, mut last_error) = (Exemptions::default(), None);
    loop {
        sleep_to_tick(NEARLY_A_SECOND).await;
        if engine.fence.current().is_none() {
            engine.fence.forget_denials();
            last_error = None;
            continue;
        }
        let engine = engine.clone();
        let outcome;
        (outcome, exemptions) =
            off_thread(move || (engine.fence.follow_users(&mut exemptions), exemptions)).await;
        warn_once(&mut last_error, outcome);
    }
}
