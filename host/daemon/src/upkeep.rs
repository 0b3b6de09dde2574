//! What the daemon does unasked: deadlines, the fence and the store's log.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hostler_linux::Fence;
use tokio::time::{sleep, timeout};

use crate::node::{Node, lock, off_thread};
use crate::store::Store;

const ROUND: Duration = Duration::from_secs(1);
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

/// A slice comes and goes with its first and last user, and a fence goes with its cgroup.
pub async fn keep_fence(node: Arc<Node>) {
    loop {
        sleep(ROUND).await;
        let node = node.clone();
        off_thread(move || node.fence().map(|mut fence| mend(&mut fence))).await;
    }
}

pub fn mend(fence: &mut Fence) {
    if !fence.mend() {
        return;
    }
    for (cgroup, trouble) in fence.cgroups() {
        match trouble {
            None => tracing::info!(cgroup, "fenced"),
            Some(trouble) => tracing::warn!(cgroup, "not fenced: {trouble}"),
        }
    }
}

/// `second` is a connection of its own, since a checkpoint waits for the disk.
pub async fn keep_store(node: Arc<Node>, second: Store) {
    let second = Arc::new(Mutex::new(second));
    let (mut tidied, mut tidied_at) = (0, Instant::now());
    loop {
        sleep(ROUND).await;
        let (changes, failing) = {
            let books = node.books();
            (books.store().changes(), books.store().trouble().is_some())
        };
        let stale = changes > tidied && tidied_at.elapsed() > CHECKPOINT_WITHIN;
        // On a full disk, a log that has been moved can be written over.
        if failing || stale || changes - tidied >= CHANGES_PER_CHECKPOINT {
            (tidied, tidied_at) = (changes, Instant::now());
            let second = second.clone();
            if let Err(error) = off_thread(move || lock(&second).checkpoint()).await {
                tracing::warn!("{error}");
            }
        }
    }
}
