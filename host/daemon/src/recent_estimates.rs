//! The latest estimated starts. Every waiting client asks after its lease again and again, so all
//! clients share one set.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_core::{Estimate, JobId, LeaseId};

/// How long estimates are reused while nothing changes but the time.
const MAX_AGE: Duration = Duration::from_secs(5);
/// The estimates for waiting clients get one part in this many of a core.
const SHARE_DIVISOR: u32 = 50;
/// How far they may be ahead of that share, so that a few requests in a row each get a new one.
const BURST: Duration = Duration::from_secs(2);
/// Reports renew the estimates whatever the share, and must not leave polls without any for long.
const MAX_DEBT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Estimates {
    /// By waiting lease, and by job for the submitted jobs that have no lease yet.
    pub starts: BTreeMap<LeaseId, Estimate>,
    /// Those submitted jobs, in order.
    pub unleased: Vec<JobId>,
    /// The first of them in each submission.
    pub next_jobs: BTreeMap<JobId, JobId>,
}

#[derive(Clone)]
pub struct Recent {
    pub estimates: Arc<Estimates>,
    /// The revisions of the ledger and of the submitted jobs when they were made.
    revision: [u64; 2],
    made: Instant,
    /// When the time spent on estimates so far will have been earned.
    earned_at: Instant,
}

impl Recent {
    /// Follows the `last` with estimates that took this much processor time.
    pub fn after(
        last: Option<Self>,
        estimates: Arc<Estimates>,
        revision: [u64; 2],
        made: Instant,
        cost: Duration,
    ) -> Self {
        let earned_at = last.map_or(made, |last| last.earned_at.max(made)) + cost * SHARE_DIVISOR;
        Self { estimates, revision, made, earned_at: earned_at.min(made + MAX_DEBT) }
    }

    pub fn is_current(&self, revision: [u64; 2], now: Instant) -> bool {
        revision == self.revision && now < self.made + MAX_AGE
    }

    pub fn will_do_for_a_poll(&self, revision: [u64; 2], now: Instant) -> bool {
        self.is_current(revision, now) || self.earned_at > now + BURST
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimates_are_made_again_after_a_change_or_a_while_unless_they_have_used_their_share() {
        let (made, same, other) = (Instant::now(), [1, 1], [1, 2]);
        let recent = |cost| Recent::after(None, Arc::default(), same, made, cost);
        let cheap = recent(Duration::ZERO);
        assert!(cheap.will_do_for_a_poll(same, made) && !cheap.will_do_for_a_poll(other, made));
        assert!(!cheap.will_do_for_a_poll(same, made + MAX_AGE));
        let costly = recent(2 * BURST / SHARE_DIVISOR);
        assert!(costly.will_do_for_a_poll(other, made) && !costly.is_current(other, made));
        assert!(!costly.will_do_for_a_poll(other, made + BURST));
    }
}
