//! Adds the estimated starts to the leases and submitted jobs that wait.

use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use hostler_api::{self as api, Obstacle};
use hostler_batch::Unleased;
use hostler_core::{Estimate, LeaseState, Ledger};
use hostler_engine::reporter::Reporter;
use hostler_engine::runtime::lock;
use hostler_engine::{NodeState, Snapshot, clock};
use hostler_linux::boot::thread_time;

use crate::daemon::Daemon;
use crate::recent_estimates::{Estimates, Recent};

/// With more leases than this, a client's request for one does not wait for new estimates.
const SHORT_QUEUE: usize = 1000;

/// All that the estimates depend on, as it was at one instant.
pub struct Forecast {
    pub snapshot: Snapshot,
    pub unleased: Unleased,
    revision: [u64; 2],
    recent: Arc<Mutex<Option<Recent>>>,
}

impl Forecast {
    pub fn new(daemon: &Daemon, state: &NodeState) -> Self {
        Self {
            snapshot: state.snapshot(),
            unleased: daemon.front_ends.batch.unleased(),
            revision: revision(daemon, state),
            recent: daemon.estimates.clone(),
        }
    }

    /// Makes the estimates, unless the recent ones are of the same state.
    pub fn estimates(&self) -> Arc<Estimates> {
        let (now, used) = (Instant::now(), thread_time());
        if let Some(last) = &*lock(&self.recent)
            && last.is_current(self.revision, now)
        {
            return last.estimates.clone();
        }
        let later = self.unleased.later(&self.snapshot);
        let mut unleased = Vec::from_iter(later.iter().flat_map(|it| &it.ids).copied());
        unleased.sort_unstable();
        let estimates = Arc::new(Estimates {
            starts: self.snapshot.estimates(&later),
            next_jobs: later
                .iter()
                .filter_map(|it| Some((it.like.terms.job?, *it.ids.first()?)))
                .collect(),
            unleased,
        });
        let cost = thread_time().saturating_sub(used);
        // The last estimates are freed after the lock is released, because requests take it too.
        let last = lock(&self.recent).clone();
        let next = Recent::after(last.clone(), estimates.clone(), self.revision, now, cost);
        *lock(&self.recent) = Some(next);
        estimates
    }
}

fn revision(daemon: &Daemon, state: &NodeState) -> [u64; 2] {
    [state.ledger().revision(), daemon.front_ends.batch.revision()]
}

/// For the answer to a client's request for a lease, or its poll of one. While a queue is long or
/// changes quickly, the estimate may be an earlier one, or not known yet.
pub async fn add_estimate(daemon: &Daemon, lease: &mut api::Lease) {
    if lease.state != LeaseState::Waiting {
        return;
    }
    if is_due(daemon) {
        let is_short = daemon.engine.state().ledger().lease_count() <= SHORT_QUEUE;
        if is_short {
            let _estimating = daemon.estimating.lock().await;
            renew(daemon).await;
        } else if let Ok(estimating) = daemon.estimating.clone().try_lock_owned() {
            let daemon = daemon.clone();
            tokio::spawn(async move {
                renew(&daemon).await;
                drop(estimating);
            });
        }
    }
    let estimates = lock(&daemon.estimates).as_ref().map(|recent| recent.estimates.clone());
    set(daemon.engine.state().ledger(), lease, &estimates.unwrap_or_default());
}

fn is_due(daemon: &Daemon) -> bool {
    let revision = revision(daemon, &daemon.engine.state());
    let recent = lock(&daemon.estimates);
    recent.as_ref().is_none_or(|recent| !recent.will_do_for_a_poll(revision, Instant::now()))
}

/// Does nothing if another client or a report has renewed the estimates meanwhile.
async fn renew(daemon: &Daemon) {
    if !is_due(daemon) {
        return;
    }
    let reporter = Reporter::acquire().await;
    if is_due(daemon) {
        let forecast = Forecast::new(daemon, &daemon.engine.state());
        reporter.run(move || drop(forecast.estimates())).await;
    }
}

pub(super) fn set(ledger: &Ledger, lease: &mut api::Lease, estimates: &Estimates) {
    let estimate = estimates.starts.get(&lease.id);
    (lease.estimated_start, lease.no_estimate) = shown(estimate);
    if let Some(window) = ledger.maintenance_window()
        && matches!(lease.obstacle, Some(Obstacle::Leases | Obstacle::Limit | Obstacle::Occupant))
        && ledger
            .get(lease.id)
            .is_some_and(|it| ledger.is_delayed_by_maintenance(it, estimate, clock::now()))
    {
        let start = ledger.clock().show(window.start);
        lease.reason =
            format!("it would run into scheduled maintenance at {start}; {}", lease.reason);
        lease.obstacle = Some(Obstacle::Booking);
    }
    let earlier = estimates.unleased.partition_point(|&job| job < lease.id);
    if earlier > 0 && lease.obstacle == Some(Obstacle::Leases) && lease.within.is_none() {
        let jobs = if earlier == 1 { "job has" } else { "jobs have" };
        lease.reason += &format!("; {earlier} earlier submitted {jobs} no position yet");
    }
}

/// The API's `estimated_start` and `no_estimate`.
pub fn shown(estimate: Option<&Estimate>) -> (Option<SystemTime>, Option<String>) {
    match estimate {
        Some(Ok(start)) => (Some(clock::shown(*start)), None),
        Some(Err(why)) => (None, Some(why.to_string())),
        None => (None, None),
    }
}
