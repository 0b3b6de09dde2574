//! Follows one reservation until its devices can safely go to the next lease.

mod leftovers;

use std::sync::Arc;
use std::time::Duration;

use hostler_core::{Lease, LeaseId, LeaseState, Outcome};
use hostler_linux::{Process, ProcessId};
use tokio::time::{sleep, timeout};

use crate::books::fate;
use crate::error::failed;
use crate::node::Node;
use crate::supervision::{LOOK_AGAIN, changes, ends, leaves, release};
use crate::{outsiders, steps, views};

const LOOK_IN: Duration = Duration::from_secs(1);

pub async fn supervise(node: Arc<Node>, id: LeaseId) {
    tokio::select! {
        () = attend(&node, id) => {}
        () = abandoned(&node, id) => release(&node, id, Outcome::Exited).await,
    }
    // One that was never granted is gone already.
    let Some(lease) = current(&node, id) else { return };
    while node.books().open_fence(None).map_err(failed).is_err() {
        sleep(LOOK_AGAIN).await;
    }
    let inner = Vec::from_iter(node.books().ledger().inner(id));
    if lease.outcome != Some(Outcome::Released) {
        let text = format!("lease {id} has ended: it {}", fate(&lease));
        node.books().notice(&lease, &text).deliver();
    }
    let jobs = async {
        for &inner in &inner {
            release(&node, inner, Outcome::Released).await;
        }
        for &inner in &inner {
            leaves(&node, inner, LeaseState::Releasing).await;
        }
    };
    if lease.grant.as_ref().is_some_and(|grant| !grant.preparing) {
        tokio::join!(jobs, leftovers::end(&node, &lease));
        outsiders::outlast(&node, &lease).await;
        steps::clean_up(&node, &lease).await;
    } else {
        jobs.await;
    }
    while node.books().close(id).is_err() {
        sleep(LOOK_AGAIN).await;
    }
}

fn current(node: &Node, id: LeaseId) -> Option<Lease> {
    node.books().ledger().get(id).cloned()
}

/// Tells its user what they must act on, once each time, and returns when it is over.
async fn attend(node: &Node, id: LeaseId) {
    let mut told = Vec::new();
    while let Some(lease) = current(node, id).filter(|lease| lease.outcome.is_none()) {
        let alerts = views::alerts(node, &node.books(), &lease);
        for what in alerts.iter().filter(|what| !told.contains(*what)) {
            let mut books = node.books();
            let text = books.tell(&lease, what);
            books.notice(&lease, &text).deliver();
        }
        told = alerts;
        // Either way it is time to look again.
        let _ = timeout(LOOK_IN, changes(node, id, lease.state())).await;
    }
}

/// Returns if the process that asked for it ends before it is active.
async fn abandoned(node: &Node, id: LeaseId) {
    let asker = || current(node, id)?.terms.reservation?.asker;
    if let Some((pid, started)) = asker() {
        if let Ok(Some(process)) = Process::reopen(ProcessId { pid, started }) {
            ends(&process).await;
        }
        if asker().is_some() {
            return;
        }
    }
    std::future::pending().await
}
