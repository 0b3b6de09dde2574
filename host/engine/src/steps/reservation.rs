//! The steps of a reservation: warning its user while it lasts, and closing the fence when it ends.

use hostler_core::{DeviceUse, Input, Lease, LeaseId, Outcome, span};
use hostler_linux::{Process, ProcessId};
use tokio::time::{sleep, timeout};

use super::reservation_processes;
use crate::notice::Notice;
use crate::processes::{POLL_INTERVAL, ends};
use crate::{Engine, clock, reservations};

/// Returns when the reservation has ended.
pub async fn watch(engine: &Engine, id: LeaseId) {
    tokio::select! {
        () = send_alerts(engine, id) => {}
        () = abandoned(engine, id) => {
            while engine.state().release(id, Outcome::Exited).is_err() {
                sleep(POLL_INTERVAL).await;
            }
        }
    }
}

/// Nothing is freed while the fence is still open to its user.
pub async fn notify(engine: &Engine, lease: &Lease) {
    while engine.state().update_fence().is_err() {
        sleep(POLL_INTERVAL).await;
    }
    if lease.outcome != Some(Outcome::Released) {
        let text = format!("lease {} has ended: it {}", lease.id, lease.ending());
        let state = engine.state();
        Notice::new(state.ledger(), &state.isolation, lease, &text).deliver();
    }
}

fn live(engine: &Engine, id: LeaseId) -> Option<Lease> {
    engine.state().leases.live(id).ok().cloned()
}

/// Sends the reservation's user each alert once, when it arises.
async fn send_alerts(engine: &Engine, id: LeaseId) {
    let mut sent = Vec::new();
    while let Some(lease) = live(engine, id) {
        let alerts = reservations::alerts(engine, engine.state().ledger(), &lease);
        for alert in alerts.iter().filter(|alert| !sent.contains(*alert)) {
            engine.state().warn_user(&lease, alert.clone(), None);
        }
        sent = alerts;
        lapse_if_unused(engine, &lease).await;
        let _ = timeout(POLL_INTERVAL, engine.lease_changes(id, lease.state())).await;
    }
}

/// Ends a booking that has not been used in time.
async fn lapse_if_unused(engine: &Engine, lease: &Lease) {
    let is_due = || {
        let state = engine.state();
        let lapses = state.ledger().get(lease.id).and_then(|it| state.ledger().lapse_of(it));
        lapses.is_some_and(|time| time <= clock::now()) && state.ledger().maintenance().is_none()
    };
    if !is_due() {
        return;
    }
    // Its user's processes can use the devices without ever asking the daemon.
    let has_worked = |it: &DeviceUse| it.used_seconds > 0.0 || it.peak_memory > Some(0);
    let has_worked = engine.state().usage.of(lease).iter().any(has_worked);
    if has_worked || reservation_processes::any(engine, lease).await {
        engine.state().send(Input::Used(lease.id));
    } else if is_due() {
        let time = span(engine.state().ledger().queues().booking.lapse_after);
        let why = format!("it was not used within {time} of its start");
        engine.state().send(Input::End(lease.id, Outcome::Lapsed, Some(why)));
    }
}

/// Returns only if the requesting process ends before the reservation is active.
async fn abandoned(engine: &Engine, id: LeaseId) {
    let requester = || live(engine, id)?.reservation()?.requester;
    if let Some((pid, started)) = requester() {
        if let Ok(Some(process)) = Process::reopen(ProcessId { pid, started }) {
            ends(&process).await;
        }
        if requester().is_some() {
            return;
        }
    }
    std::future::pending().await
}
