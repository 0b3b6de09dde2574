//! Shares that use more memory than they have booked.

use hostler_core::{Allocation, Inventory, Lease, LeaseId, Outcome, and_list};

use super::{Response, Usage};
use crate::settings::Overrun;

impl Usage {
    /// Returns a response only if there is something new to do.
    pub(crate) fn judge_memory(
        &mut self,
        lease: &Lease,
        inventory: &Inventory,
    ) -> Option<Response> {
        let overrun = self.overrun(lease, inventory);
        let used = self.leases.get_mut(&lease.id)?;
        let was_warned = std::mem::replace(&mut used.overruns, overrun.is_some());
        match (overrun?, self.settings.sharing.overrun) {
            // Only its manager can end an external lease's processes.
            (overrun, Overrun::End) if !lease.is_external() => {
                Some(Response::End(Outcome::Overran, overrun))
            }
            (overrun, _) => (!was_warned).then_some(Response::Warn(Outcome::Overran, overrun)),
        }
    }

    /// The bytes that a lease uses and those that it has booked, if it uses more.
    pub(super) fn excess(&self, id: LeaseId, held: &Allocation) -> Option<(u64, u64)> {
        let booked = held.memory?;
        Some((self.meter(id, &held.id)?.latest.memory?, booked)).filter(|&(used, _)| used > booked)
    }

    /// Describes a lease's excess memory, in words that follow "it".
    pub(super) fn overrun(&self, lease: &Lease, inventory: &Inventory) -> Option<String> {
        let excess = |held: &Allocation| {
            let (used, booked) = self.excess(lease.id, held)?;
            let (used, booked) = (used.div_ceil(1 << 20), booked >> 20);
            let label = inventory.get(&held.id)?.label();
            Some(format!("{used} MiB of {label} where its share is {booked} MiB"))
        };
        let excesses = Vec::from_iter(lease.devices().iter().filter_map(excess));
        (!excesses.is_empty()).then(|| format!("uses {}", and_list(excesses)))
    }
}
