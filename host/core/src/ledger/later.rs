//! Submitted jobs that the ledger does not have yet.

use crate::{Lease, LeaseId};

/// Equal jobs that have been submitted and have no lease yet. They become leases a few at a time,
/// under these ids, which give their places in the queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LaterJobs {
    /// The lease that each will have, but for its id.
    pub like: Lease,
    pub ids: Vec<LeaseId>,
    /// How many of `ids` and `array` together may run at a time.
    pub at_once: Option<u32>,
    /// The present leases of their array.
    pub array: Vec<LeaseId>,
}
