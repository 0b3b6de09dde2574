//! What the queue of submitted jobs needs of the state, beside leases.

use hostler_core::{Condition, Lease, LeaseId, Refusal};

use super::NodeState;
use crate::error::failed;
use crate::store::{self, Store};

impl NodeState {
    /// Reads the store. The query must be quick, since the lock is held.
    pub fn read<T>(
        &self,
        query: impl FnOnce(&Store) -> Result<T, store::Error>,
    ) -> Result<T, Refusal> {
        query(self.journal.store()).map_err(failed)
    }

    /// Stores a change, all or nothing. It is synced to the disk soon afterwards.
    pub fn write(
        &mut self,
        change: impl FnOnce(&Store) -> Result<(), store::Error>,
    ) -> Result<(), Refusal> {
        self.journal.commit(&[], change)?;
        self.journal.unsynced = true;
        Ok(())
    }

    /// Keeps later requests from the ids up to this one. The caller stores that it has used them.
    pub fn reserve_ids_through(&mut self, last: LeaseId) {
        self.leases.reserve_id(last);
    }

    /// Whether a process is on its way into a lease.
    pub fn is_being_entered(&self, id: LeaseId) -> bool {
        self.isolation.entering.contains(&id)
    }

    /// Describes a fault of one of a lease's devices that keeps the device from further leases.
    pub fn fault_under(&self, lease: &Lease) -> Option<String> {
        let (inventory, health) = (self.ledger().inventory(), &self.devices.health);
        lease.devices().iter().find_map(|held| match inventory.position(&held.id) {
            Some(at) if health.of(at).condition == Condition::Unhealthy => {
                health.fault_of(inventory, at)
            }
            Some(_) => None,
            None => Some(format!("{} has vanished", held.id)),
        })
    }
}
