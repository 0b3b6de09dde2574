//! The ledger as it was at one instant, for reports that are made without the engine's lock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use hostler_core::{
    Estimate, LaterJobs, Lease, LeaseId, Ledger, Now, Policies, QueuePosition, Readings,
};
use hostler_linux::Job;

use super::NodeState;
use crate::clock;
use crate::placement::Placement;
use crate::plugins::ReportPolicies;
use crate::preparations::Preparations;
use crate::runtime::lock;

pub struct Snapshot {
    pub ledger: Ledger,
    /// The id that the next request would have got.
    pub next_id: LeaseId,
    pub jobs: HashMap<LeaseId, Arc<Job>>,
    /// What is wrong with a lease's job.
    pub warnings: HashMap<LeaseId, String>,
    pub is_store_failing: bool,
    now: Now,
    policies: ReportPolicies,
    preparations: Preparations,
    readings: Option<Readings>,
}

impl NodeState {
    /// Copies no lease, so a long queue adds little to its cost.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            ledger: self.ledger().snapshot(),
            next_id: self.next_id(),
            jobs: self.isolation.jobs.clone(),
            warnings: self.notes.warnings().clone(),
            is_store_failing: self.journal.store_error().is_some(),
            now: clock::read(),
            policies: self.plugins.for_reports.clone(),
            preparations: self.preparations.clone(),
            readings: self.readings_for_policies(),
        }
    }
}

impl Snapshot {
    /// The position of every waiter that could be served.
    pub fn positions(&self) -> BTreeMap<LeaseId, QueuePosition> {
        self.with_policies(|policies| {
            self.ledger.positions(self.now.time, &mut |queue, it| policies.rank(queue, it))
        })
    }

    /// Where a lease stands in the queue, or would if it waited.
    pub fn position_of(&self, lease: &Lease) -> QueuePosition {
        self.with_policies(|policies| {
            self.ledger.position_of(lease, self.now.time, &mut |queue, it| policies.rank(queue, it))
        })
    }

    /// When each waiting lease and each of the `later` jobs will start, on the engine's clock, if
    /// every job runs to its time limit. With a long queue this takes some tens of milliseconds.
    pub fn estimates(&self, later: &[LaterJobs]) -> BTreeMap<LeaseId, Estimate> {
        self.with_policies(|it| it.estimates(&self.ledger, later, self.is_store_failing))
    }

    fn with_policies<T>(&self, ask: impl FnOnce(&Placement<'_>) -> T) -> T {
        let (policies, readings) = (lock(&self.policies), self.readings.clone());
        ask(&Placement { policies: &policies, preparations: &self.preparations, readings })
    }
}
