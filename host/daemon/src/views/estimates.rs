//! Adds the estimated starts to leases that wait.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use hostler_api as api;
use hostler_core::{Estimate, LeaseId, LeaseState};
use hostler_engine::runtime::lock;
use hostler_engine::{NodeState, clock};
use hostler_linux::boot::thread_time;

use crate::daemon::Daemon;

/// How long estimates are reused while the ledger stays the same. Submitted jobs that have no lease
/// come and go without changing it.
const MAX_AGE: Duration = Duration::from_secs(5);
/// The estimates for waiting clients get one part in this many of the thread's time.
const SHARE_DIVISOR: u32 = 50;
/// How far they may be ahead of that share, so that a few requests in a row each get a new one.
const BURST: Duration = Duration::from_secs(2);

/// Every waiting client asks after its lease again and again, so they share one set of estimates.
static RECENT: Mutex<Option<Recent>> = Mutex::new(None);

struct Recent {
    estimates: BTreeMap<LeaseId, Estimate>,
    /// The ledger's revision when they were made.
    revision: u64,
    made: Instant,
    /// When the time spent on estimates so far will have been earned.
    earned_at: Instant,
}

impl Recent {
    fn will_do(&self, revision: u64, now: Instant) -> bool {
        (revision == self.revision && now < self.made + MAX_AGE) || self.earned_at > now + BURST
    }

    /// Returns the `last` estimates if they will do, and otherwise makes new ones.
    fn renewed(
        last: Option<Self>,
        revision: u64,
        make: impl FnOnce() -> BTreeMap<LeaseId, Estimate>,
    ) -> Self {
        let (now, used) = (Instant::now(), thread_time());
        let earned_at = match last {
            Some(last) if last.will_do(revision, now) => return last,
            Some(last) => last.earned_at.max(now),
            None => now,
        };
        let estimates = make();
        let earned_at = earned_at + thread_time().saturating_sub(used) * SHARE_DIVISOR;
        Self { estimates, revision, made: now, earned_at }
    }
}

/// For a list of leases, whose cost grows with the queue anyway.
pub fn add_estimates(
    daemon: &Daemon,
    state: &NodeState,
    leases: &mut [api::Lease],
    backlog: &mut [api::Backlog],
) {
    if backlog.is_empty() && leases.iter().all(|lease| lease.state != LeaseState::Waiting) {
        return;
    }
    let later = daemon.front_ends.batch.later(state);
    let estimates = state.estimates(&later);
    leases.iter_mut().for_each(|lease| set(lease, &estimates));
    let next =
        later.iter().filter_map(|it| Some((it.like.terms.job?, estimates.get(it.ids.first()?)?)));
    let next = BTreeMap::from_iter(next);
    for jobs in backlog {
        (jobs.estimated_start, jobs.no_estimate) = shown(next.get(&jobs.id).copied());
    }
}

/// For the answer to a client's request for a lease, or its poll of one. While a long queue changes
/// quickly, the estimate may be a few seconds old, or not known yet.
pub fn add_estimate(daemon: &Daemon, lease: &mut api::Lease) {
    if lease.state == LeaseState::Waiting {
        let (state, mut recent) = (daemon.engine.state(), lock(&RECENT));
        let make = || state.estimates(&daemon.front_ends.batch.later(&state));
        let renewed = Recent::renewed(recent.take(), state.ledger().revision(), make);
        set(lease, &recent.insert(renewed).estimates);
    }
}

fn set(lease: &mut api::Lease, estimates: &BTreeMap<LeaseId, Estimate>) {
    (lease.estimated_start, lease.no_estimate) = shown(estimates.get(&lease.id));
}

/// The API's `estimated_start` and `no_estimate`.
pub fn shown(estimate: Option<&Estimate>) -> (Option<SystemTime>, Option<String>) {
    match estimate {
        Some(Ok(start)) => (Some(clock::shown(*start)), None),
        Some(Err(why)) => (None, Some(why.to_string())),
        None => (None, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimates_are_made_again_after_a_change_or_a_while_unless_they_have_used_their_share() {
        let made = Instant::now();
        let recent =
            |earned_at| Recent { estimates: BTreeMap::new(), revision: 1, made, earned_at };
        assert!(recent(made).will_do(1, made));
        assert!(!recent(made).will_do(2, made) && !recent(made).will_do(1, made + MAX_AGE));
        let costly = recent(made + 2 * BURST);
        assert!(costly.will_do(2, made) && !costly.will_do(2, made + BURST));
    }
}
