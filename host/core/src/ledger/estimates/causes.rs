//! Why a waiter has no estimated start.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::ledger::{Conflict, Ledger, QueuePosition};
use crate::{Lease, LeaseId, LeaseState};

/// As text, it follows "there is no estimate, because". Leases are named like `lease 4 (bob)`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoEstimate {
    #[error("{0} has no time limit")]
    NoTimeLimit(Arc<str>),
    #[error("a process outside {0} still uses its devices")]
    Lingering(Arc<str>),
    /// With the device's label.
    #[error("a process without a lease uses {0}")]
    Occupied(Arc<str>),
    /// With the device's label.
    #[error("nothing tells when {0} is back from its reset")]
    Resetting(Arc<str>),
    #[error("the node is in maintenance")]
    Maintenance,
    #[error("it would run into scheduled maintenance that has no end yet")]
    ScheduledMaintenance,
    #[error("the node cannot meet its request for now")]
    Stranded,
    #[error("estimates do not foresee changes of cards")]
    Repartition,
    #[error("its process is stopped")]
    Stopped,
    #[error("it will give up waiting before its turn comes")]
    GivesUp,
    #[error("lease {0}, which it runs within, will end before its turn comes")]
    OuterEnds(LeaseId),
    #[error("a request that is ahead of it has none")]
    Behind,
    #[error("it is too far back in the queue")]
    TooFar,
    #[error("the daemon cannot write to its store")]
    StoreFailing,
}

impl Ledger {
    pub(super) fn why_in_no_line(&self, waiter: &Lease) -> NoEstimate {
        match waiter.within {
            _ if self.is_stopped(waiter.id) => NoEstimate::Stopped,
            Some(outer) if self.state(outer) == Some(LeaseState::Releasing) => {
                NoEstimate::OuterEnds(outer)
            }
            None if self.maintenance.is_some() => NoEstimate::Maintenance,
            _ if self.could_repartition_for(waiter) => NoEstimate::Repartition,
            _ => NoEstimate::Stranded,
        }
    }

    /// Why a waiter still waits once every lease that will end has ended.
    pub(super) fn why_blocked(
        &self,
        mut id: LeaseId,
        positions: &BTreeMap<LeaseId, QueuePosition>,
    ) -> NoEstimate {
        // Each step leads to a waiter that is further ahead, so this ends.
        while let Some(first) = positions.get(&id).and_then(|it| it.held_back_for) {
            id = first;
        }
        let (Some(waiter), Some(position)) = (self.get(id), positions.get(&id)) else {
            return NoEstimate::Stranded;
        };
        if position.conflict == Some(Conflict::Maintenance) {
            return NoEstimate::ScheduledMaintenance;
        }
        let under_limit = position.limited.iter().flat_map(|limited| {
            let accounts = self.granted.iter().filter(|(account, _)| {
                account.queue == limited.queue
                    && (!limited.per_user || account.uid == waiter.user.uid)
            });
            let holders = accounts.flat_map(|(_, ids)| ids).filter_map(|&id| self.get(id));
            holders.filter(|holder| {
                let mut devices = holder.devices().iter();
                devices.any(|it| it.class == limited.key || it.resource == limited.key)
            })
        });
        let on_devices = position.holders.iter().filter_map(|&id| self.get(id));
        let occupied = || {
            let at = position.usable.iter().find(|&&at| self.is_detained(at))?;
            let cause =
                if self.is_occupied(*at) { NoEstimate::Occupied } else { NoEstimate::Resetting };
            Some(cause(self.inventory.devices()[*at].label().into()))
        };
        let holder = under_limit.chain(on_devices).find_map(|it| self.why_endless(it));
        holder.or_else(occupied).unwrap_or(NoEstimate::Behind)
    }

    /// Why nothing tells when one of the leases ends whose devices a waiter could use.
    pub(super) fn endless_holder(&self, waiter: &Lease) -> Option<NoEstimate> {
        let requirements = self.requirements(waiter);
        let holders = requirements.usable.iter().flat_map(|&at| self.holders_in(waiter.within, at));
        holders.filter_map(|id| self.get(id)).find_map(|holder| self.why_endless(holder))
    }

    /// Why nothing tells when a granted lease frees its devices. `None` if something does.
    pub(super) fn why_endless(&self, lease: &Lease) -> Option<NoEstimate> {
        let label = || match lease.terms.job {
            // A submitted job may have no lease yet.
            Some(job) => format!("job {job} ({})", lease.holder()).into(),
            None => lease.label().into(),
        };
        if self.lingering.contains(&lease.id) {
            return Some(NoEstimate::Lingering(label()));
        }
        let is_endless = lease.outcome.is_none() && lease.until().is_none();
        is_endless.then(|| NoEstimate::NoTimeLimit(label()))
    }
}
