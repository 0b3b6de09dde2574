//! The devices that are kept for a waiter, which has preempted jobs for them or holds them back.

use std::collections::BTreeMap;

use hostler_core::{DeviceId, Lease, LeaseId, Request, Terms};
use hostler_engine::{Snapshot, clock};

use super::Placed;

/// Later than every real lease. The ledger takes the highest id for the end of its queue.
const NEWEST: LeaseId = LeaseId(u64::MAX - 1);

/// Each such device, with the waiter that it is kept for. `queue` is in the order of positions.
pub fn devices(snapshot: &Snapshot, queue: &[Placed<'_>]) -> BTreeMap<DeviceId, LeaseId> {
    let ledger = &snapshot.ledger;
    if ledger.maintenance().is_some() {
        return BTreeMap::new();
    }
    let kept_for = |at: usize, id: &DeviceId| {
        if ledger.booked(at) > 0 || !ledger.availability(at).is_leasable() {
            return None;
        }
        let could_use = |(lease, place): &&Placed<'_>| {
            lease.within.is_none()
                && !ledger.is_stopped(lease.id)
                && place.usable.binary_search(&at).is_ok()
        };
        // The ledger is asked what would block one more request for this device alone. That request
        // comes from the last waiter's user, so that it goes after every waiter.
        let (last, _) = queue.iter().rfind(could_use)?;
        let request = Request { devices: [id.clone()].into(), ..Request::default() };
        let terms = Terms { queue: last.terms.queue.clone(), ..Terms::default() };
        let next = Lease::new(NEWEST, last.user.clone(), request, terms, clock::now());
        snapshot.position_of(&next).held_back_for
    };
    let all = ledger.inventory().devices().iter().enumerate();
    let held_back = all.filter_map(|(at, it)| Some((it.id.clone(), kept_for(at, &it.id)?)));
    let mut kept = BTreeMap::from_iter(held_back);
    for (waiter, _) in queue {
        let promised = waiter.nomination.iter().flat_map(|it| it.devices.keys());
        kept.extend(promised.map(|id| (id.clone(), waiter.id)));
    }
    kept
}
