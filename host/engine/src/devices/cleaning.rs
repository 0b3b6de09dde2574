//! The clean-ups that no lease's own teardown will do, such as that of a shared device.

use std::collections::BTreeMap;

use hostler_core::{Allocation, DeviceId, LeaseId, Ledger};

use crate::store::{self, Store};

/// The devices that have been used since their last clean-up, each with the lease that used it.
pub(crate) struct Unclean(pub BTreeMap<DeviceId, (LeaseId, Allocation)>);

impl Unclean {
    pub fn restore(store: &Store) -> Result<Self, store::Error> {
        store.json_fact("unclean").map(Self)
    }

    pub fn save(&self, store: &Store) -> Result<(), store::Error> {
        store.set_json_fact("unclean", &self.0)
    }

    /// Whether nobody may have the device at a position before it is cleaned.
    pub fn is_due(&self, ledger: &Ledger, position: usize) -> bool {
        self.0.contains_key(&ledger.inventory().devices()[position].id)
            && ledger.holders(position).next().is_none()
    }

    /// A lease, and all the devices to clean now on which it was the last to run.
    pub fn next_due(&self, ledger: &Ledger) -> Option<(LeaseId, Vec<Allocation>)> {
        let is_due = |id| ledger.inventory().position(id).is_some_and(|at| self.is_due(ledger, at));
        let due = || self.0.iter().filter(|(id, _)| is_due(id)).map(|(_, owed)| owed);
        let &(lease, _) = due().next()?;
        let of_lease = due().filter(|(last, _)| *last == lease);
        Some((lease, of_lease.map(|(_, held)| held.clone()).collect()))
    }
}
