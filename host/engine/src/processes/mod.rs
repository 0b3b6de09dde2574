//! Finds the processes on a device and their leases, waits for them, and writes to them.

pub mod compute_query;
pub mod outsiders;
pub mod owners;
pub mod stderr;

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::time::Duration;

use hostler_linux::Process;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{sleep, timeout};

/// How often to poll what sends no notification, and to retry after a failure.
pub const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Returns when a process has ended.
#[allow(unsafe_code)]
pub async fn ends(process: &Process) {
    // SAFETY: the borrow keeps the descriptor open and unchanged, and the watch is not leaked.
    let watch = unsafe { AsyncFd::register_with_interest(process.as_fd(), Interest::READABLE) };
    while !process.has_ended() {
        match &watch {
            Ok(watch) if let Ok(mut ready) = watch.readable().await => ready.clear_ready(),
            _ => sleep(POLL_INTERVAL).await,
        }
    }
}

/// Waits at most `limit` for the first of these processes to end. Returns true if it ended.
pub async fn pause(pids: &BTreeSet<i32>, limit: Duration) -> bool {
    match pids.first().and_then(|&pid| Process::open(pid).ok()?) {
        Some(process) => timeout(limit, ends(&process)).await.is_ok(),
        None => {
            sleep(limit).await;
            false
        }
    }
}
