//! What the daemon does unasked: deadlines and the store's log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_api::Refusal;
use tokio::time::{sleep, timeout};

use crate::beat::{NEARLY_A_SECOND, rest};
use crate::error::failed;
use crate::node::{Node, off_thread};
use crate::store;

/// About four megabytes of log.
const CHANGES_PER_CHECKPOINT: u64 = 400;
const CHECKPOINT_WITHIN: Duration = Duration::from_secs(60);
/// Uptime runs on while the machine sleeps, and timers do not.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub async fn keep_deadlines(node: Arc<Node>) {
    let alarm = node.books().alarm();
    loop {
        let next = node.books().attend();
        tokio::task::yield_now().await;
        // Either way it is time to look again.
        let _ = timeout(next.unwrap_or(LONGEST_SLEEP).min(LONGEST_SLEEP), alarm.notified()).await;
    }
}

/// At most a minute of what leases have held and used is lost in a crash.
pub async fn keep_tallies(node: Arc<Node>) {
    loop {
        sleep(Duration::from_secs(60)).await;
        node.books().store_uses();
    }
}

pub async fn keep_store(node: Arc<Node>) {
    let (mut tidied, mut tidied_at) = (0, Instant::now());
    loop {
        rest(NEARLY_A_SECOND).await;
        let (changes, urgent) = {
            let mut books = node.books();
            // On a full disk, a log that has been moved can be written over.
            (books.store().changes(), books.take_unsynced() || books.store().trouble().is_some())
        };
        let stale = changes > tidied && tidied_at.elapsed() > CHECKPOINT_WITHIN;
        if urgent || stale || changes - tidied >= CHANGES_PER_CHECKPOINT {
            drop(node.books().store().prune_events().map_err(failed));
            (tidied, tidied_at) = (node.books().store().changes(), Instant::now());
            drop(checkpoint(&node).await.map_err(failed));
        }
    }
}

/// Returns once all that has been stored is on the disk.
pub async fn sync(node: &Arc<Node>) -> Result<(), Refusal> {
    let unsafe_yet =
        |error| failed(format!("that is done, but a power cut could undo it: {error}"));
    checkpoint(node).await.map_err(unsafe_yet)
}

async fn checkpoint(node: &Arc<Node>) -> Result<(), store::Error> {
    let node = node.clone();
    off_thread(move || node.second_store().checkpoint()).await
}
