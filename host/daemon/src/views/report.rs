//! One consistent view of the leases and the submitted jobs, from which another thread builds an
//! answer.

use std::collections::HashMap;
use std::sync::Arc;

use hostler_api as api;
use hostler_core::{Lease, LeaseId, LeaseState, Ledger, QueuePosition};
use hostler_engine::{NodeState, Snapshot};

use super::estimates::{self, Forecast};
use super::leases::{Known, Observed, view};
use crate::daemon::Daemon;
use crate::recent_estimates::Estimates;

pub struct Report {
    daemon: Daemon,
    forecast: Forecast,
    /// There is nothing to observe of a waiter, so this does not grow with the queue.
    observed: HashMap<LeaseId, Observed>,
}

impl Report {
    pub fn new(daemon: &Daemon, state: &NodeState) -> Self {
        let observe = |lease: &Lease| (lease.id, Observed::of(&daemon.engine, state, lease));
        Self {
            daemon: daemon.clone(),
            forecast: Forecast::new(daemon, state),
            observed: state.ledger().not_waiting().map(observe).collect(),
        }
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.forecast.snapshot
    }

    pub fn ledger(&self) -> &Ledger {
        &self.snapshot().ledger
    }

    /// Without estimates.
    pub fn backlog(&self) -> Vec<api::Backlog> {
        self.forecast.unleased.backlog(self.ledger())
    }

    /// Without estimates.
    pub fn leases(&self) -> Vec<api::Lease> {
        let mut positions = self.snapshot().positions();
        let mut leases = Vec::with_capacity(self.ledger().lease_count());
        leases.extend(self.ledger().leases().map(|lease| {
            let place = || positions.remove(&lease.id).unwrap_or_default();
            self.lease(lease, (lease.state() == LeaseState::Waiting).then(place))
        }));
        leases
    }

    pub fn lease(&self, lease: &Lease, place: Option<QueuePosition>) -> api::Lease {
        let Snapshot { ledger, jobs, warnings, is_store_failing, .. } = self.snapshot();
        let known = Known {
            ledger,
            job: jobs.get(&lease.id),
            warning: warnings.get(&lease.id),
            is_store_failing: *is_store_failing,
            observed: self.observed.get(&lease.id).cloned().unwrap_or_default(),
        };
        view(&self.daemon.engine, known, lease, place)
    }

    pub fn estimates(&self) -> Arc<Estimates> {
        self.forecast.estimates()
    }

    pub fn add_estimates(&self, leases: &mut [api::Lease], backlog: &mut [api::Backlog]) {
        // With nothing waiting this costs nothing, and frees the estimates of the last queue.
        let estimates = self.estimates();
        leases.iter_mut().for_each(|lease| estimates::set(self.ledger(), lease, &estimates));
        for jobs in backlog {
            let next = estimates.next_jobs.get(&jobs.id).and_then(|job| estimates.starts.get(job));
            (jobs.estimated_start, jobs.no_estimate) = estimates::shown(next);
        }
    }
}

pub fn leases(daemon: &Daemon) -> impl FnOnce() -> Vec<api::Lease> + use<> {
    let report = Report::new(daemon, &daemon.engine.state());
    move || {
        let mut leases = report.leases();
        report.add_estimates(&mut leases, &mut []);
        leases
    }
}
