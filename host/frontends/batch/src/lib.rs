//! The queue of submitted jobs: arrays, dependencies, retries and holds.
//!
//! Each attempt of a job is one lease. The daemon never runs a user's command, so when a lease is
//! granted, a runner of that user's starts a process, which enters the lease and becomes the job.

mod attempts;
mod backlog;
mod control;
mod dependencies;
mod queue;
mod runners;
mod scheduler;
mod submit;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

pub use backlog::Unleased;
use hostler_core::{Code, JobId, Lease, Refusal};
use hostler_engine::runtime::lock;
use hostler_engine::{Engine, Error, NodeState};
use scheduler::Scheduler;
use tokio::sync::{Notify, watch};
use tokio::task::yield_now;
use tokio::time::sleep;

/// How long the runners have to find a new daemon, before their jobs leave the ledger.
const RECONNECT_TIME: Duration = Duration::from_secs(10);
/// How soon a pass is repeated that the store failed, or that waits for a runner's report.
const RETRY: Duration = Duration::from_secs(1);
const TIDY_INTERVAL: Duration = Duration::from_hours(1);
/// How long a failed job waits for the health of its devices to be checked.
const CHECK_TIME: Duration = Duration::from_secs(10);

pub struct Batch {
    engine: Arc<Engine>,
    /// It is locked after the engine's state, and never before.
    scheduler: Mutex<Scheduler>,
    /// Wakes the clients that wait, after each pass.
    changed: watch::Sender<()>,
    needs_pass: Notify,
    needs_check: Notify,
}

impl Batch {
    pub fn new(engine: &Arc<Engine>) -> Result<Arc<Self>, Error> {
        let scheduler = Scheduler::load(&mut engine.state());
        Ok(Arc::new(Self {
            engine: engine.clone(),
            scheduler: Mutex::new(scheduler.map_err(|refusal| Error::Unusable(refusal.error))?),
            changed: watch::Sender::new(()),
            needs_pass: Notify::new(),
            needs_check: Notify::new(),
        }))
    }

    pub fn start_tasks(self: &Arc<Self>) {
        tokio::spawn(self.clone().follow_leases());
        let this = self.clone();
        tokio::spawn(async move {
            loop {
                this.needs_check.notified().await;
                let began = Instant::now();
                this.engine.check_now(CHECK_TIME).await;
                this.scheduler().checked = Some(began);
                this.needs_pass.notify_one();
            }
        });
        let this = self.clone();
        tokio::spawn(async move {
            sleep(RECONNECT_TIME).await;
            this.scheduler().expected.clear();
            loop {
                // A failure is logged, and the next round makes up for it.
                drop(this.change(|state, scheduler| scheduler.close_abandoned(state)));
                sleep(TIDY_INTERVAL).await;
            }
        });
    }

    /// Changes whenever the jobs or their runners do.
    pub fn revision(&self) -> u64 {
        self.scheduler().queue.revision
    }

    /// Returns once a job, or every job of an array, has ended.
    pub async fn ended(&self, id: JobId) {
        let mut changes = self.changed.subscribe();
        let has_ended = || {
            let state = self.engine.state();
            !dependencies::is_live(&self.scheduler().queue, &state, id)
        };
        while !has_ended() && changes.changed().await.is_ok() {}
    }

    async fn follow_leases(self: Arc<Self>) {
        let mut events = self.engine.state().journal.changes();
        let mut availability = self.engine.state().wakers.availability_changes();
        let mut inventory = self.engine.state().wakers.inventory_changes();
        loop {
            let pending = {
                let mut state = self.engine.state();
                self.scheduler().pass(&mut state)
            };
            self.changed.send_replace(());
            if pending.as_ref().is_ok_and(|it| it.check) {
                self.needs_check.notify_one();
            }
            if pending.as_ref().is_ok_and(|it| it.work) {
                yield_now().await;
                continue;
            }
            let retries = pending.map_or(true, |it| it.report);
            let readmit = self.scheduler().readmit.map(|due| due.duration_since(Instant::now()));
            tokio::select! {
                // The answer to the call that caused the event goes first.
                _ = events.changed() => yield_now().await,
                () = self.needs_pass.notified() => {}
                _ = availability.changed() => self.scheduler().refusals.clear(),
                _ = inventory.changed() => self.scheduler().refusals.clear(),
                () = sleep(RETRY), if retries => {}
                () = sleep(readmit.unwrap_or_default().max(RETRY)), if readmit.is_some() => {}
            }
        }
    }

    fn scheduler(&self) -> MutexGuard<'_, Scheduler> {
        lock(&self.scheduler)
    }

    /// Makes a change, and a pass under the same lock, so that its client sees what follows from it.
    fn change<T>(
        &self,
        change: impl FnOnce(&mut NodeState, &mut Scheduler) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut state = self.engine.state();
        let mut scheduler = self.scheduler();
        let answer = change(&mut state, &mut scheduler)?;
        scheduler.queue.revision += 1;
        // The task's own pass does whatever this one fails to do or leaves.
        drop(scheduler.pass(&mut state));
        self.needs_pass.notify_one();
        Ok(answer)
    }
}

/// Refuses the lease of a submitted job, whose attempt would otherwise go uncounted.
pub fn require_not_submitted(lease: &Lease) -> Result<(), Refusal> {
    let Some(job) = lease.terms.job else { return Ok(()) };
    Err(Refusal::new(Code::Forbidden, format!("only job {job} may enter lease {}", lease.id)))
}
