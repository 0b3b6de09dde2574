//! How much of each device a request can get: ever, once its jobs have ended, or now.

use std::collections::BTreeSet;

use super::{Holder, Ledger, Pool, Tenure};
use crate::{Amount, Device, Holdings, Lease, LeaseId, LeaseState, Manager, Shares, WHOLE};

impl Ledger {
    /// Whether the devices would be enough for a new lease once the `gone` leases have ended.
    /// Earlier waiters and limits are not considered.
    pub fn fits_without(&self, lease: &Lease, gone: &BTreeSet<LeaseId>) -> bool {
        let pool = lease.within;
        let room = |at: usize| {
            if pool.is_none() && (self.paused || self.is_detained(at)) {
                return 0;
            }
            self.room_beside(pool, at, |holder| !gone.contains(&holder.lease))
        };
        self.requirements(lease).fits(&room)
    }

    /// Whether a device belongs to this manager, or with `None` to no manager. That does not matter
    /// within a lease, since a job may share out whatever it has.
    pub(super) fn is_for(&self, pool: Pool, manager: Option<Manager>, position: usize) -> bool {
        pool.is_some() || self.inventory.owner(position) == manager
    }

    pub(super) fn capacity_for(
        &self,
        pool: Pool,
        manager: Option<Manager>,
        position: usize,
    ) -> u32 {
        if self.is_for(pool, manager, position) { self.capacity_of(pool, position) } else { 0 }
    }

    /// The thousandths of a device that belong to a pool.
    pub(super) fn share_of(&self, pool: Pool, device: &Device) -> u32 {
        let Some(outer) = pool else { return WHOLE };
        let outer = self.get(outer).filter(|outer| outer.state() == LeaseState::Active);
        let mut held = outer.into_iter().flat_map(Lease::devices);
        held.find(|held| held.id == device.id).map_or(0, |held| held.share)
    }

    /// The thousandths of a device that a request in this pool could get, now or once it is free.
    pub(super) fn capacity_of(&self, pool: Pool, position: usize) -> u32 {
        let device = &self.inventory.devices()[position];
        let usable =
            device.withheld.is_none() && (pool.is_some() || !self.availability[position].is_out());
        if usable { self.share_of(pool, device) } else { 0 }
    }

    /// The thousandths of a device that will be free once its jobs have ended. A process without a
    /// lease may never end, so a device that it uses counts as 0, as does one in a reset.
    pub(super) fn expected(&self, pool: Pool, position: usize) -> u32 {
        let lingers = || self.holders_in(None, position).any(|id| self.lingering.contains(&id));
        let taken = pool.is_none() && (self.is_detained(position) || lingers());
        if taken { 0 } else { self.capacity_of(pool, position) }
    }

    /// The thousandths of each device that can be granted now.
    pub(super) fn room(&self, pool: Pool) -> Vec<u32> {
        let ready = |at: usize| self.availability[at].is_leasable() && !self.has_previous_owner(at);
        let room = |at| {
            let is_open = pool.is_some() || (!self.paused && ready(at));
            if is_open { self.room_beside(pool, at, |_| true) } else { 0 }
        };
        (0..self.holders.len()).map(room).collect()
    }

    /// Whether these shares can be granted now. A nominated waiter comes after a booking.
    pub(super) fn is_free(&self, devices: &[(usize, u32)]) -> bool {
        devices.iter().all(|&(at, share)| {
            self.availability[at].is_leasable()
                && !self.has_previous_owner(at)
                && self.room_beside(None, at, |it| it.tenure != Tenure::Nominated) >= share
        })
    }

    /// Whether a lease of the device's previous owner still holds some of it. The new owner gets
    /// none of it until then.
    pub(super) fn has_previous_owner(&self, position: usize) -> bool {
        let owner = self.inventory.owner(position);
        self.holders[position].iter().any(|holder| holder.pool.is_none() && holder.manager != owner)
    }

    /// The thousandths of a device that are left in a pool beside the holders that `stay`.
    pub(super) fn room_beside(
        &self,
        pool: Pool,
        position: usize,
        stay: impl Fn(&Holder) -> bool,
    ) -> u32 {
        let holders = self.holders[position].iter().filter(|it| it.pool == pool && stay(it));
        self.capacity_of(pool, position).saturating_sub(holders.map(|it| it.share).sum())
    }

    pub(super) fn holders_in(&self, pool: Pool, position: usize) -> impl Iterator<Item = LeaseId> {
        self.present_holders(pool, position).map(|holder| holder.lease)
    }

    /// The holders of a device, without the waiters that have been nominated for it.
    pub(super) fn present_holders(
        &self,
        pool: Pool,
        position: usize,
    ) -> impl Iterator<Item = &Holder> {
        let holders = self.holders[position].iter();
        holders.filter(move |it| it.pool == pool && it.tenure != Tenure::Nominated)
    }

    /// The positions of those of some devices that the node lists, each with its share.
    pub(super) fn locate<'a>(&'a self, shares: &'a Shares) -> impl Iterator<Item = (usize, u32)> {
        shares.iter().filter_map(|(id, &share)| Some((self.inventory.position(id)?, share)))
    }

    pub(super) fn holdings_of(&self, shares: &Shares) -> Holdings {
        let mut holdings = Holdings::default();
        for (at, share) in self.locate(shares) {
            let device = &self.inventory.devices()[at];
            holdings.add(&device.resource, &device.class, Amount(share.into()));
            if let Some(card) = self.inventory.card_share(at) {
                holdings.add_split(&card.resource, &card.class, card.for_part(share));
            }
        }
        holdings
    }
}
