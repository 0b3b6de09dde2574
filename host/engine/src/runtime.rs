//! Helpers for sharing state among tasks, and for work that may block.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;

/// Ignores poisoning. A panic aborts the daemon, so no thread sees a half-made change.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs blocking work on the thread pool, where it delays no request.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    start_off_thread(work).await
}

/// Like [`off_thread`], but the work begins before the result is awaited.
pub fn start_off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> {
    // Without the box, the binary would hold a copy of the runtime's task code for each caller.
    let work: Box<dyn FnOnce() -> T + Send> = Box::new(work);
    let task = tokio::task::spawn_blocking(work);
    async {
        match task.await {
            Ok(result) => result,
            // The task is cancelled only when the daemon is stopping.
            Err(_) => std::future::pending().await,
        }
    }
}

/// Counts as one piece of outstanding work for as long as it exists.
pub(crate) struct Pending(watch::Sender<usize>);

impl Pending {
    pub fn new(count: &watch::Sender<usize>) -> Self {
        count.send_modify(|count| *count += 1);
        Self(count.clone())
    }

    /// Returns when no work is outstanding.
    pub async fn all(count: &watch::Sender<usize>) {
        // The wait cannot fail, because `count` is a sender.
        let _ = count.subscribe().wait_for(|&left| left == 0).await;
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}
