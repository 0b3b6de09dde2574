//! Estimates when each waiter will start.
//!
//! The estimate comes from running the scheduler itself on a copy of the ledger, in which every job
//! lasts for its time limit and nobody else arrives. A job without a limit never ends there.

mod causes;
mod pending;
mod simulation;

use std::collections::BTreeMap;
use std::time::SystemTime;

pub use causes::NoEstimate;
use simulation::Simulation;

use super::{LaterJobs, Ledger, Order, Place};
use crate::{LeaseId, LeaseState, Uptime};

/// When a waiter will start, or why that cannot be told.
pub type Estimate = Result<SystemTime, NoEstimate>;

/// What the ledger needs from outside to make estimates.
pub struct EstimateContext<'a> {
    pub now: SystemTime,
    pub uptime: Uptime,
    pub order: Order<'a>,
    pub place: Place<'a>,
    /// Whether `order` and `place` may be called further. A site's policy can be slow.
    pub has_time: &'a dyn Fn() -> bool,
}

impl Ledger {
    /// An estimate for each waiting lease, and for each of the `later` jobs. The work on the
    /// schedule is bounded, so those that are far back in a long queue get none.
    pub fn estimates(
        &self,
        later: &[LaterJobs],
        cx: EstimateContext<'_>,
    ) -> BTreeMap<LeaseId, Estimate> {
        if later.is_empty() && self.leases().all(|it| it.state() != LeaseState::Waiting) {
            return BTreeMap::new();
        }
        let mut estimates = Simulation::new(self, later, cx).run();
        // The remaining waiters are in no line.
        for lease in self.leases().filter(|it| it.state() == LeaseState::Waiting) {
            let estimate = estimates.entry(lease.id).or_insert(Err(NoEstimate::Stranded));
            // The simulation changes no card, so it takes a waiter that needs that to be stranded.
            if *estimate == Err(NoEstimate::Stranded) {
                *estimate = Err(self.why_in_no_line(lease));
            }
        }
        for LaterJobs { ids, .. } in later.iter().filter(|it| self.could_repartition_for(&it.like))
        {
            for id in ids {
                let stranded = estimates.get_mut(id).filter(|it| **it == Err(NoEstimate::Stranded));
                stranded.into_iter().for_each(|it| *it = Err(NoEstimate::Repartition));
            }
        }
        estimates
    }
}
