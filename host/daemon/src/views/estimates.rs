//! Adds the estimated starts to the leases and submitted jobs that wait.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use hostler_api::{self as api, Obstacle};
use hostler_core::{Estimate, LeaseState};
use hostler_engine::runtime::lock;
use hostler_engine::{NodeState, clock};
use hostler_linux::boot::thread_time;

use crate::daemon::Daemon;
use crate::recent_estimates::{Estimates, Recent};

/// For a report, which its client's share of the thread pays for.
pub fn current(daemon: &Daemon, state: &NodeState) -> Arc<Estimates> {
    shared(daemon, state, Recent::is_current)
}

fn shared(
    daemon: &Daemon,
    state: &NodeState,
    will_do: fn(&Recent, [u64; 2], Instant) -> bool,
) -> Arc<Estimates> {
    let (batch, mut recent) = (&daemon.front_ends.batch, lock(&daemon.estimates));
    let (revision, now, used) =
        ([state.ledger().revision(), batch.revision()], Instant::now(), thread_time());
    if let Some(last) = recent.as_ref().filter(|last| will_do(last, revision, now)) {
        return last.estimates.clone();
    }
    let later = batch.later(state);
    let mut unleased = Vec::from_iter(later.iter().flat_map(|it| &it.ids).copied());
    unleased.sort_unstable();
    let estimates = Arc::new(Estimates {
        starts: state.estimates(&later),
        next_jobs: later
            .iter()
            .filter_map(|it| Some((it.like.terms.job?, *it.ids.first()?)))
            .collect(),
        unleased,
    });
    let cost = thread_time().saturating_sub(used);
    *recent = Some(Recent::after(recent.take(), estimates.clone(), revision, now, cost));
    estimates
}

pub fn add_estimates(
    daemon: &Daemon,
    state: &NodeState,
    leases: &mut [api::Lease],
    backlog: &mut [api::Backlog],
) {
    // With nothing waiting this costs nothing, and frees the estimates of the last queue.
    let estimates = current(daemon, state);
    leases.iter_mut().for_each(|lease| set(state, lease, &estimates));
    for jobs in backlog {
        let next = estimates.next_jobs.get(&jobs.id).and_then(|job| estimates.starts.get(job));
        (jobs.estimated_start, jobs.no_estimate) = shown(next);
    }
}

/// For the answer to a client's request for a lease, or its poll of one. While a long queue changes
/// quickly, the estimate may be a few seconds old, or not known yet.
pub fn add_estimate(daemon: &Daemon, lease: &mut api::Lease) {
    if lease.state == LeaseState::Waiting {
        let state = daemon.engine.state();
        set(&state, lease, &shared(daemon, &state, Recent::will_do_for_a_poll));
    }
}

fn set(state: &NodeState, lease: &mut api::Lease, estimates: &Estimates) {
    let (ledger, estimate) = (state.ledger(), estimates.starts.get(&lease.id));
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
