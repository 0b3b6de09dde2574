//! Gathers the facts that a policy wants.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::{Holder, Ledger, Tenure};
use crate::{Facts, FactsWanted, Holding, Lease, LocalTime, Requester};

impl Ledger {
    /// All but the readings, which the ledger does not know. `now` is by the clock of leases.
    pub fn facts<'a>(
        &self,
        wanted: FactsWanted,
        asking: impl IntoIterator<Item = &'a Lease>,
        now: SystemTime,
    ) -> Facts {
        let mut facts = Facts::default();
        if wanted.requesters {
            facts.requesters.extend(asking.into_iter().map(Requester::of));
        }
        if wanted.now {
            facts.now = self.local_time(now);
        }
        if wanted.devices {
            facts.inventory = Some(self.inventory.clone());
        }
        if wanted.holdings {
            for at in 0..self.holders.len() {
                let holders = self.present_holders(None, at);
                facts.holdings.extend(holders.filter_map(|it| self.holding_of(at, it, now)));
            }
        }
        facts
    }

    /// Says what each ordering policy wants, so that its situations come with that.
    pub fn inform_orderings(&mut self, wanted: BTreeMap<String, FactsWanted>) {
        self.informed_orderings = wanted;
    }

    pub(super) fn local_time(&self, time: SystemTime) -> LocalTime {
        LocalTime::new(self.clock.from_lease_time(time), &self.clock.zone)
    }

    fn holding_of(&self, device: usize, holder: &Holder, now: SystemTime) -> Option<Holding> {
        let lease = self.get(holder.lease)?;
        Some(Holding {
            device,
            lease: lease.id,
            user: lease.user.name.clone(),
            queue: lease.terms.queue.clone(),
            share: holder.share,
            time_left: holder.until.map(|until| until.duration_since(now).unwrap_or_default()),
            preemptible: holder.tenure == Tenure::Preemptible,
        })
    }
}
