//! Shares the daemon's time among clients, by deciding when each request may run.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hostler_linux::boot::thread_time;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};

use crate::runtime::lock;

/// One client's reports get one part in this many of a core.
const SHARE_DIVISOR: u32 = 4;
/// How far a client may be ahead of its share, so that a few reports in a row are not delayed.
const BURST: Duration = Duration::from_millis(100);
/// A poll is charged its wall time, because others waited that long. The charge is capped at this
/// multiple of its processor time, because the daemon may have been stopped during the poll.
const MAX_SLOWDOWN: u32 = 8;
/// Each change may occupy a pool thread, or the kernel's global lock for moves between cgroups.
const MAX_CONCURRENT_CHANGES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A ping, or a request for one lease. A job's start depends on these.
    Lookup,
    Change,
    /// A read whose cost grows with the node, the queue or the history.
    Report,
    /// A report that may take minutes, and so must not hold up its client's other reports.
    LongReport,
}

/// The share of a core that reports draw on.
pub struct Budget {
    /// When the time spent so far will have been earned.
    earned_at: Mutex<Instant>,
    /// Keeps waiting requests in order when several clients share the budget.
    queue: tokio::sync::Mutex<()>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { earned_at: Mutex::new(Instant::now()), queue: tokio::sync::Mutex::new(()) }
    }
}

impl Budget {
    fn spend(&self, time: Duration) {
        let mut earned_at = lock(&self.earned_at);
        *earned_at = Instant::now().max(*earned_at + time) + time * (SHARE_DIVISOR - 1);
    }

    pub fn is_overdrawn(&self) -> bool {
        *lock(&self.earned_at) > Instant::now() + BURST
    }

    async fn available(&self) {
        let _first = self.queue.lock().await;
        while self.is_overdrawn() {
            let earned_at = *lock(&self.earned_at);
            sleep_until(earned_at - BURST).await;
        }
    }
}

/// Where the requests of one client wait.
pub struct Throttle {
    starts: Arc<tokio::sync::Mutex<()>>,
    changes: Arc<Semaphore>,
    reports: Arc<Semaphore>,
    long_reports: Arc<Semaphore>,
    pub budget: Arc<Budget>,
}

/// A request's permission to run.
struct Turn {
    throttle: Arc<Throttle>,
    kind: Kind,
    permit: Mutex<Option<OwnedSemaphorePermit>>,
}

tokio::task_local! {
    static TURN: Arc<Turn>;
}

impl Throttle {
    pub fn new(budget: Arc<Budget>) -> Arc<Self> {
        Arc::new(Self {
            starts: Arc::default(),
            changes: Arc::new(Semaphore::new(MAX_CONCURRENT_CHANGES)),
            reports: Arc::new(Semaphore::new(1)),
            long_reports: Arc::new(Semaphore::new(1)),
            budget,
        })
    }

    /// Runs a request's handler when it is its turn.
    pub async fn run<T>(self: Arc<Self>, kind: Kind, handler: impl Future<Output = T>) -> T {
        let turn = Arc::new(Turn { throttle: self, kind, permit: Mutex::new(None) });
        turn.take().await;
        let mut handler = pin!(TURN.scope(turn.clone(), handler));
        if !turn.is_charged() {
            return handler.await;
        }
        // Each poll is charged, so that a client that hangs up before the answer pays too.
        std::future::poll_fn(|context| {
            let (began, used_before) = (Instant::now(), thread_time());
            let step = handler.as_mut().poll(context);
            let used = thread_time().saturating_sub(used_before);
            turn.throttle.budget.spend(began.elapsed().min(used * MAX_SLOWDOWN));
            step
        })
        .await
    }
}

impl Turn {
    fn is_charged(&self) -> bool {
        matches!(self.kind, Kind::Report | Kind::LongReport)
    }

    async fn take(&self) {
        let Throttle { starts, changes, reports, long_reports, budget } = &*self.throttle;
        let slots = match self.kind {
            Kind::Lookup => None,
            Kind::Change => Some(changes),
            Kind::Report => Some(reports),
            Kind::LongReport => Some(long_reports),
        };
        if let Some(slots) = slots {
            let permit = slots.clone().acquire_owned().await.ok();
            *lock(&self.permit) = permit;
        }
        // A client starts one request per pass of the event loop, so other clients get in between.
        let start = starts.clone().lock_owned().await;
        tokio::spawn(async move {
            tokio::task::yield_now().await;
            drop(start);
        });
        if self.is_charged() {
            budget.available().await;
        }
    }
}

/// Wraps work for another thread, so that it counts as part of the calling request: the request
/// keeps its turn until the work is over, and a report pays for the work's processor time.
pub(crate) fn charged<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let turn = TURN.try_with(Arc::clone).ok();
    move || {
        let (used_before, result) = (thread_time(), work());
        if let Some(turn) = turn.filter(|turn| turn.is_charged()) {
            turn.throttle.budget.spend(thread_time().saturating_sub(used_before));
        }
        result
    }
}

/// Waits without holding up the client's other requests, and then waits for a new turn. Whatever
/// may take seconds must wait this way. Otherwise a few such requests would take all of their
/// client's turns, and one change would make all of its watchers run at once.
pub async fn long_poll<T>(event: impl Future<Output = T>) -> T {
    // A front end that is not served over HTTP has no turn.
    let Ok(turn) = TURN.try_with(Arc::clone) else { return event.await };
    drop(lock(&turn.permit).take());
    let output = event.await;
    turn.take().await;
    output
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::sync::{mpsc, oneshot};

    use super::*;

    fn work(time: Duration) {
        let began = thread_time();
        while thread_time() - began < time {}
    }

    #[tokio::test]
    async fn costly_report_delays_only_its_own_clients_next_report() {
        let [own, other] = [(); 2].map(|()| Throttle::new(Arc::default()));
        let began = Instant::now();
        own.clone().run(Kind::Report, async { work(BURST * 2) }).await;
        let (ran, mut order) = mpsc::unbounded_channel();
        for (name, throttle, kind) in [
            ("own report", &own, Kind::Report),
            ("own change", &own, Kind::Change),
            ("other's report", &other, Kind::Report),
        ] {
            let ran = ran.clone();
            tokio::spawn(throttle.clone().run(kind, async move { ran.send(name) }));
        }
        let order = [order.recv().await, order.recv().await, order.recv().await];
        assert_eq!(order[2], Some("own report"));
        assert!(began.elapsed() >= BURST * 2 * SHARE_DIVISOR - BURST);
    }

    #[tokio::test]
    async fn long_poll_gives_up_its_turn_and_waits_for_another() {
        let throttle = Throttle::new(Arc::default());
        let ((wake, woken), (start, started)) = (oneshot::channel(), oneshot::channel());
        let watcher = tokio::spawn(throttle.clone().run(Kind::Report, long_poll(woken)));
        let other = tokio::spawn(throttle.run(Kind::Report, async {
            start.send(()).unwrap();
            pending::<()>().await;
        }));
        started.await.unwrap();
        wake.send(()).unwrap();
        for _ in 0..10 {
            tokio::task::yield_now().await;
        }
        assert!(!watcher.is_finished());
        other.abort();
        watcher.await.unwrap().unwrap();
    }
}
