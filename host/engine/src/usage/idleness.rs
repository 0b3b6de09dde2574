//! Applies each lease's idle policy to its readings.

use std::collections::BTreeMap;

use hostler_core::{
    DeviceId, Idle, IdleFinding, IdleResponse, IdleWatch, Inventory, Lease, Ledger, Now, Outcome,
    Spare,
};
use hostler_linux::boot;
use humantime::format_duration;

use super::{Response, Usage};

impl Usage {
    fn finding(&self, lease: &Lease, ledger: &Ledger) -> IdleFinding {
        let has_jobs = ledger.inner(lease.id).next().is_some();
        let threshold = self.settings.idle_rule(lease).threshold;
        IdleFinding::of(lease, has_jobs, threshold, |held| self.meter(lease.id, &held.id))
    }

    /// The idle devices that are reclaimed only if a request needs them, in the order in which
    /// they should be.
    pub(crate) fn spare(&self, ledger: &Ledger, now: Now) -> Vec<Spare> {
        let mut spare = Vec::new();
        for lease in ledger.holding().filter(|lease| lease.outcome.is_none()) {
            if let Some(used) = self.leases.get(&lease.id)
                && self.settings.reclaim(lease).is_some_and(|it| it.only_if_awaited)
            {
                let sets = used.idle.spare(&self.finding(lease, ledger), now);
                spare.extend(sets.into_iter().map(|set| (set.rank, lease.id, set.devices)));
            }
        }
        spare.sort_by_key(|&(rank, ..)| rank);
        spare.into_iter().map(|(_, id, devices)| (id, devices)).collect()
    }

    /// Returns a response only if there is something new to do. Waiters need the `awaited` devices.
    pub(crate) fn judge_idleness(
        &mut self,
        lease: &Lease,
        ledger: &Ledger,
        awaited: &[Spare],
        now: Now,
    ) -> Option<Response> {
        let (finding, reclaim) = (self.finding(lease, ledger), self.settings.reclaim(lease));
        let is_awaited =
            |device: &_| awaited.iter().any(|(id, set)| *id == lease.id && set.contains(device));
        let watch = &mut self.leases.get_mut(&lease.id)?.idle;
        Some(match watch.update(&finding, reclaim, is_awaited, now)? {
            IdleResponse::Warn => {
                let rule = self.settings.idle_rule(lease);
                let text = watch.describe(rule, ledger.inventory(), now.uptime)?;
                match watch.idle() {
                    Some(_) => Response::Warn(Outcome::Idle, text),
                    None => Response::WarnIdle(text, watch.devices().into_keys().collect()),
                }
            }
            IdleResponse::End(grace) => {
                let why = format!("was still idle {} after a warning", format_duration(grace));
                Response::End(Outcome::Idle, why)
            }
            IdleResponse::GiveBack(devices, grace) => {
                let (id, grace) = (lease.id, format_duration(grace));
                let why = format!(
                    "was the part of lease {id} that was still idle {grace} after a warning"
                );
                Response::GiveBack(why, devices)
            }
        })
    }

    /// What a running lease has been told, unless the readings behind that are stale.
    fn watch(&self, lease: &Lease) -> Option<&IdleWatch> {
        let watch = &self.leases.get(&lease.id)?.idle;
        let current = watch.devices().keys().all(|device| self.meter(lease.id, device).is_some());
        (current && lease.outcome.is_none()).then_some(watch)
    }

    /// Set if a lease as a whole is idle.
    pub fn idle(&self, lease: &Lease) -> Option<Idle> {
        self.watch(lease)?.idle()
    }

    /// The idle devices that a lease has been warned of, whether or not it works on others.
    pub fn idle_devices(&self, lease: &Lease) -> BTreeMap<DeviceId, Idle> {
        self.watch(lease).map(IdleWatch::devices).unwrap_or_default()
    }

    /// Describes a lease's idle devices, in words that follow "it".
    pub(super) fn idleness(&self, lease: &Lease, inventory: &Inventory) -> Option<String> {
        self.watch(lease)?.describe(self.settings.idle_rule(lease), inventory, boot::uptime())
    }
}
