//! The thread that builds large answers, so that the thread that answers requests need not.
//!
//! It is one thread, so that reports take one core at most, and the memory of one report.

use std::sync::{LazyLock, mpsc};
use std::thread;

use tokio::sync::{Mutex, MutexGuard, oneshot};

use crate::runtime::off_thread;
use crate::throttle::charged;

type Work = Box<dyn FnOnce() + Send>;

/// Callers get it in the order in which they asked.
static IN_USE: Mutex<()> = Mutex::const_new(());

static THREAD: LazyLock<mpsc::Sender<Work>> = LazyLock::new(|| {
    let (sender, receiver) = mpsc::channel::<Work>();
    let serve = move || receiver.into_iter().for_each(|work| work());
    if let Err(error) = thread::Builder::new().name("reports".into()).spawn(serve) {
        tracing::warn!("cannot start the thread for reports, so they use the pool: {error}");
    }
    sender
});

/// The sole use of that thread. Whoever needs a copy of the node's state takes it only once they
/// have this, so that the copy is fresh and requests that wait hold none.
pub struct Reporter(MutexGuard<'static, ()>);

impl Reporter {
    pub async fn acquire() -> Self {
        Self(IN_USE.lock().await)
    }

    /// The work is finished, and charged to the caller's client, even if that client hangs up.
    pub async fn run<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (work, (sender, result)) = (charged(work), oneshot::channel());
        let work: Work = Box::new(move || {
            let (Self(_in_use), answer) = (self, work());
            drop(sender.send(answer));
        });
        if let Err(mpsc::SendError(work)) = THREAD.send(work) {
            off_thread(work).await;
        }
        match result.await {
            Ok(answer) => answer,
            // The work has panicked, which aborts the daemon.
            Err(_) => std::future::pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use hostler_linux::boot::thread_time;

    use super::*;
    use crate::throttle::{Kind, Throttle};

    #[tokio::test]
    async fn abandoned_report_blocks_no_task_but_is_finished_and_charged_before_the_next() {
        let (throttle, (begun, has_begun)) = (Throttle::new(Arc::default()), oneshot::channel());
        let (go_on, may_go_on) = mpsc::channel();
        let work = move || {
            begun.send(()).unwrap();
            may_go_on.recv().unwrap();
            let began = thread_time();
            while thread_time() - began < Duration::from_millis(300) {}
        };
        let report = async { Reporter::acquire().await.run(work).await };
        let client = tokio::spawn(throttle.clone().run(Kind::Report, report));
        has_begun.await.unwrap();
        client.abort();
        assert!(client.await.is_err() && IN_USE.try_lock().is_err());

        go_on.send(()).unwrap();
        let _next = Reporter::acquire().await;
        assert!(throttle.budget.is_overdrawn());
    }
}
