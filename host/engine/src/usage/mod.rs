//! What leases use of their devices, and what comes of using too little or too much.

mod idleness;
mod overrun;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use hostler_core::{
    Allocation, DeviceId, DeviceUse, IdleWatch, Inventory, Lease, LeaseId, LeaseShare, Meter,
    Outcome, Tally,
};
use hostler_linux::boot;

use crate::settings::Settings;
use crate::store::{self, Store};

pub struct Usage {
    pub(crate) settings: Arc<Settings>,
    leases: HashMap<LeaseId, LeaseUse>,
}

#[derive(Default)]
struct LeaseUse {
    meters: BTreeMap<DeviceId, Meter>,
    idle: IdleWatch,
    overruns: bool,
}

/// What to do about a lease's use of its devices. Each text follows "it".
pub(crate) enum Response {
    Warn(Outcome, String),
    /// About only these of its devices.
    WarnIdle(String, Vec<DeviceId>),
    End(Outcome, String),
    GiveBack(String, Vec<DeviceId>),
}

impl Usage {
    pub(crate) fn restore(store: &Store, settings: Arc<Settings>) -> Result<Self, store::Error> {
        let mut leases = HashMap::<_, LeaseUse>::new();
        for (lease, device, tally) in store.live_uses()? {
            leases.entry(lease).or_default().meters.insert(device, Meter::resume(tally));
        }
        Ok(Self { settings, leases })
    }

    /// Stores what a lease has used so far.
    pub(crate) fn save(&self, id: LeaseId, store: &Store) -> Result<(), store::Error> {
        let mut meters = self.leases.get(&id).into_iter().flat_map(|used| &used.meters);
        meters.try_for_each(|(device, meter)| store.save_use(id, device, meter.tally))
    }

    /// Stores the tallies of the devices that pass from one lease to another as the latter's.
    pub(crate) fn save_split(
        &self,
        from: LeaseId,
        to: &Lease,
        store: &Store,
    ) -> Result<(), store::Error> {
        self.save(from, store)?;
        to.devices().iter().try_for_each(|held| store.move_use(from, to.id, &held.id))
    }

    /// Follows a change that [`save_split`](Self::save_split) has stored.
    pub(crate) fn split(&mut self, from: LeaseId, to: &Lease) {
        let Some(used) = self.leases.get_mut(&from) else { return };
        let devices = Vec::from_iter(to.devices().iter().map(|held| held.id.clone()));
        used.idle.forget(&devices);
        let meters = used.meters.extract_if(.., |device, _| devices.contains(device)).collect();
        self.leases.insert(to.id, LeaseUse { meters, ..LeaseUse::default() });
    }

    pub(crate) fn forget(&mut self, id: LeaseId) {
        self.leases.remove(&id);
    }

    /// Keeps only the tallies. Nothing is measured during maintenance, so the latest readings would
    /// pass for current ones.
    pub(crate) fn forget_readings(&mut self) {
        let meters = self.leases.values_mut().flat_map(|used| used.meters.values_mut());
        meters.for_each(|meter| *meter = Meter::resume(meter.tally));
    }

    /// Records a reading, and returns the tally before and after it.
    pub(crate) fn record(
        &mut self,
        lease: &Lease,
        device: &DeviceId,
        share: LeaseShare,
        commands: BTreeSet<u32>,
    ) -> [Tally; 2] {
        let meters = &mut self.leases.entry(lease.id).or_default().meters;
        let meter = meters.entry(device.clone()).or_default();
        let before = meter.tally;
        let settings = &self.settings;
        meter.record(boot::uptime(), share, settings.reading_lifetime(), settings.idle_rule(lease));
        meter.commands = commands;
        [before, meter.tally]
    }

    /// Returns a device's meter, unless its latest reading is stale.
    fn meter(&self, id: LeaseId, device: &DeviceId) -> Option<&Meter> {
        let meter = self.leases.get(&id)?.meters.get(device)?;
        (meter.age(boot::uptime())? <= self.settings.reading_lifetime()).then_some(meter)
    }

    /// What a lease uses of each of its devices.
    pub fn of(&self, lease: &Lease) -> Vec<DeviceUse> {
        let of = |held: &Allocation| {
            let ever = self.leases.get(&lease.id).and_then(|used| used.meters.get(&held.id));
            let tally = ever.map(|meter| meter.tally).unwrap_or_default();
            let now = if lease.outcome.is_none() { self.meter(lease.id, &held.id) } else { None };
            DeviceUse {
                device: held.id.clone(),
                utilisation: now.and_then(|meter| meter.latest.utilisation),
                memory: now.and_then(|meter| meter.latest.memory),
                peak_memory: tally.peak_memory,
                used_seconds: tally.used_seconds,
                measured_seconds: tally.measured_seconds,
                idle: now.is_some_and(|meter| meter.window.is_idle()),
                overrun: now.is_some() && self.excess(lease.id, held).is_some(),
            }
        };
        lease.devices().iter().map(of).collect()
    }

    /// What is wrong with a running lease's use of its devices. Each follows "it".
    pub fn misuse(&self, lease: &Lease, inventory: &Inventory) -> impl Iterator<Item = String> {
        let overrun = if lease.outcome.is_none() { self.overrun(lease, inventory) } else { None };
        overrun.into_iter().chain(self.idleness(lease, inventory))
    }
}
