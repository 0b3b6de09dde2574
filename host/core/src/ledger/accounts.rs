//! What each user holds in each queue, and has held.

use std::collections::BTreeSet;
use std::time::SystemTime;

use super::{AccountId, Ledger};
use crate::{Amount, Grant, Holdings, Lease, PastUse};

impl Ledger {
    /// The account whose limits a lease counts against. An inner lease counts against none.
    pub fn account(&self, lease: &Lease) -> AccountId {
        match lease.within {
            Some(_) => AccountId::default(),
            None => AccountId {
                queue: self.queues.get(&lease.terms.queue).name.clone(),
                uid: lease.user.uid,
            },
        }
    }

    pub fn holdings(&self, account: &AccountId) -> Holdings {
        let mut holdings = Holdings::default();
        self.grants(account).for_each(|grant| holdings.add_allocations(&grant.devices));
        holdings
    }

    /// All that the node can lease to users, which excludes the cluster managers' devices.
    pub fn capacity(&self) -> Holdings {
        let mut capacity = Holdings::default();
        for (at, device) in self.inventory.devices().iter().enumerate() {
            if self.capacity_for(None, None, at) > 0 {
                capacity.add(&device.resource, &device.class, Amount::ONE);
            } else if device.withheld.is_some()
                && self.inventory.on_demand().contains(&at)
                && self.is_for(None, None, at)
            {
                capacity.add_split(&device.resource, &device.class, Amount::ONE);
            }
        }
        capacity
    }

    /// The [`capacity`](Self::capacity), and the other devices that users still hold, such as those
    /// that were drained or have gone. Users never hold more than this.
    pub fn capacity_with_held(&self) -> Holdings {
        let (mut capacity, mut added) = (self.capacity(), BTreeSet::new());
        let users = self.granted.keys().filter(|it| self.queues.manager_of(&it.queue).is_none());
        for held in users.flat_map(|account| self.grants(account)).flat_map(|it| &it.devices) {
            let is_counted = self.inventory.position(&held.id).is_some_and(|at| {
                let device = &self.inventory.devices()[at];
                self.capacity_for(None, None, at) > 0
                    && (&device.resource, &device.class) == (&held.resource, &held.class)
            });
            if !is_counted && added.insert(&held.id) {
                capacity.add(&held.resource, &held.class, Amount::ONE);
            }
        }
        capacity
    }

    /// An account's use up to `now`, including the leases that it still has.
    pub fn use_until(&self, account: &AccountId, now: SystemTime) -> PastUse {
        self.charged(account, self.grants(account), now)
    }

    /// The past use of a lease's account if the lease ends now. `None` if that changes nothing.
    pub fn use_after(&self, lease: &Lease, now: SystemTime) -> Option<(AccountId, PastUse)> {
        let grant = lease.grant.as_ref().filter(|grant| !grant.devices.is_empty())?;
        let account = lease.within.is_none().then(|| self.account(lease))?;
        let past = self.charged(&account, [grant].into_iter(), now);
        Some((account, past))
    }

    /// Sets the use by an account's leases that have ended.
    pub fn set_past_use(&mut self, account: AccountId, past: PastUse) {
        self.past.insert(account, past);
    }

    fn charged<'a>(
        &self,
        account: &AccountId,
        grants: impl Iterator<Item = &'a Grant>,
        now: SystemTime,
    ) -> PastUse {
        let (none, half_life) = (PastUse::default(), self.queues.half_life);
        let mut past = self.past.get(account).unwrap_or(&none).aged(now, half_life);
        grants.for_each(|grant| past.charge(grant, now, half_life));
        past
    }

    fn grants(&self, account: &AccountId) -> impl Iterator<Item = &Grant> {
        let ids = self.granted.get(account).into_iter().flatten();
        ids.filter_map(|&id| self.get(id)?.grant.as_ref())
    }
}
