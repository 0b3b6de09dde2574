//! The clean-up of a shared device, which must wait until its last lease has gone.

use std::sync::Arc;

use hostler_core::{DeviceId, Held, Lease, LeaseId, WHOLE};
use tokio::sync::Notify;

use super::Books;

impl Books {
    /// Notes the shares of a lease whose job has run.
    pub fn soiled(&mut self, lease: &Lease) {
        for held in lease.devices().iter().filter(|held| held.steps.clean_up && held.share < WHOLE)
        {
            self.unclean.insert(held.id.clone(), (lease.id, held.clone()));
            self.store_unclean();
        }
    }

    /// Whether nobody may have the device at a position before it is cleaned.
    pub fn awaits_clean_up(&self, position: usize) -> bool {
        self.unclean.contains_key(&self.ledger.inventory().devices()[position].id)
            && self.ledger.holders(position).next().is_none()
    }

    /// For when a lease has gone, and before any waiter is served.
    pub(super) fn withhold_unclean(&mut self) {
        if self.to_clean().is_some() {
            let events = self.assess(None);
            self.announce(&events);
        }
    }

    /// A device to clean now, and the last lease that ran on it.
    pub fn to_clean(&self) -> Option<(LeaseId, Held)> {
        let inventory = self.ledger.inventory();
        let due = |id| inventory.position(id).is_some_and(|at| self.awaits_clean_up(at));
        self.unclean.iter().find(|(id, _)| due(id)).map(|(_, owed)| owed.clone())
    }

    /// Rung when there may be one.
    pub fn cleaning_bell(&self) -> Arc<Notify> {
        self.cleaning_bell.clone()
    }

    pub fn cleaned(&mut self, device: &DeviceId) {
        self.unclean.remove(device);
        self.store_unclean();
        self.reassess();
    }

    fn store_unclean(&mut self) {
        let unclean = self.unclean.clone();
        // It is cleaned even if this fails, unless the daemon dies too.
        drop(self.chronicle(&[], |store| store.set_json_fact("unclean", &unclean)));
    }
}
