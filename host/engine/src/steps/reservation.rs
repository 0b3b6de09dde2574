//! The steps of a reservation: warning its user while it lasts, and closing the fence when it ends.

use hostler_core::{Lease, LeaseId, Outcome};
use hostler_linux::{Process, ProcessId};
use tokio::time::{sleep, timeout};

use crate::notice::Notice;
use crate::processes::{POLL_INTERVAL, ends};
use crate::{Engine, reservations};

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
        let _ = timeout(POLL_INTERVAL, engine.lease_changes(id, lease.state())).await;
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
