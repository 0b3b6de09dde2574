//! What leases use of their devices, and what comes of using too little or too much.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use hostler_core::{
    Allocation, DeviceId, DeviceUse, Idle, Inventory, Lease, LeaseId, LeaseShare, Meter, Outcome,
    Tally, Uptime, and_list,
};
use hostler_linux::boot;
use humantime::format_duration;

use crate::settings::{Overrun, Settings};
use crate::store::{self, Store};

pub struct Usage {
    pub(crate) settings: Arc<Settings>,
    leases: HashMap<LeaseId, LeaseUse>,
}

#[derive(Default)]
struct LeaseUse {
    meters: BTreeMap<DeviceId, Meter>,
    idle: Option<IdleWarning>,
    overruns: bool,
}

/// A warning is never stored, so a restart begins both the window and the grace period again.
struct IdleWarning {
    at: Uptime,
    grace: Option<Duration>,
    shown: Idle,
}

/// What to do about a lease's use of its devices. Each text follows "it".
pub(crate) enum Response {
    Warn(Outcome, String),
    End(Outcome, String),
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
        id: LeaseId,
        device: &DeviceId,
        share: LeaseShare,
    ) -> [Tally; 2] {
        let meter = self.leases.entry(id).or_default().meters.entry(device.clone()).or_default();
        let before = meter.tally;
        let settings = &self.settings;
        meter.record(boot::uptime(), share, settings.reading_lifetime(), settings.idle.rule());
        [before, meter.tally]
    }

    /// Returns a response only if there is something new to do.
    pub(crate) fn judge(&mut self, lease: &Lease, inventory: &Inventory) -> Option<Response> {
        self.judge_memory(lease, inventory).or_else(|| self.judge_idleness(lease))
    }

    fn judge_memory(&mut self, lease: &Lease, inventory: &Inventory) -> Option<Response> {
        let overrun = self.overrun(lease, inventory);
        let used = self.leases.get_mut(&lease.id)?;
        let was_warned = std::mem::replace(&mut used.overruns, overrun.is_some());
        match (overrun?, self.settings.sharing.overrun) {
            (overrun, Overrun::End) => Some(Response::End(Outcome::Overran, overrun)),
            (overrun, Overrun::Flag) => {
                (!was_warned).then_some(Response::Warn(Outcome::Overran, overrun))
            }
        }
    }

    fn judge_idleness(&mut self, lease: &Lease) -> Option<Response> {
        let is_idle = |held| self.meter(lease.id, held).is_some_and(|meter| meter.window.is_idle());
        // A NIC beside idle GPUs has nothing to carry, and no utilisation to show that.
        let any_gpu = lease.devices().iter().any(|held| held.class == "gpu");
        let mut judged = lease.devices().iter().filter(|held| !any_gpu || held.class == "gpu");
        // What an inner lease leaves idle is still the outer job's to use.
        let idle = lease.within.is_none() && judged.all(is_idle);
        let grace =
            if lease.is_external() { None } else { self.settings.idle.grace_for(&lease.user) };
        let (warning, now) = (&mut self.leases.get_mut(&lease.id)?.idle, boot::uptime());
        // A warning is valid only for the grace period that it named.
        warning.take_if(|warning| !idle || warning.grace != grace);
        match warning {
            None if idle => {
                let warned = boot::wall_clock();
                let shown = Idle { warned, reclaim: grace.map(|grace| warned + grace) };
                *warning = Some(IdleWarning { at: now, grace, shown });
                self.idleness(lease).map(|text| Response::Warn(Outcome::Idle, text))
            }
            Some(IdleWarning { at, grace: Some(grace), .. }) if at.after(*grace) <= now => {
                let why = format!("was still idle {} after a warning", format_duration(*grace));
                Some(Response::End(Outcome::Idle, why))
            }
            _ => None,
        }
    }

    /// Returns a device's meter, unless its latest reading is stale.
    fn meter(&self, id: LeaseId, held: &Allocation) -> Option<&Meter> {
        let meter = self.leases.get(&id)?.meters.get(&held.id)?;
        (meter.age(boot::uptime())? <= self.settings.reading_lifetime()).then_some(meter)
    }

    /// The bytes that a lease uses and those that it has booked, if it uses more.
    fn excess(&self, id: LeaseId, held: &Allocation) -> Option<(u64, u64)> {
        let booked = held.memory?;
        Some((self.meter(id, held)?.latest.memory?, booked)).filter(|&(used, _)| used > booked)
    }

    /// Describes a lease's excess memory, in words that follow "it".
    fn overrun(&self, lease: &Lease, inventory: &Inventory) -> Option<String> {
        let excess = |held: &Allocation| {
            let (used, booked) = self.excess(lease.id, held)?;
            let (used, booked) = (used.div_ceil(1 << 20), booked >> 20);
            let label = inventory.get(&held.id)?.label();
            Some(format!("{used} MiB of {label} where its share is {booked} MiB"))
        };
        let excesses = Vec::from_iter(lease.devices().iter().filter_map(excess));
        (!excesses.is_empty()).then(|| format!("uses {}", and_list(excesses)))
    }

    pub fn idle(&self, lease: &Lease) -> Option<Idle> {
        let warning = self.leases.get(&lease.id)?.idle.as_ref()?;
        let current = lease.devices().iter().all(|held| self.meter(lease.id, held).is_some());
        (current && lease.outcome.is_none()).then_some(warning.shown)
    }

    /// Describes an idle lease, in words that follow "it".
    fn idleness(&self, lease: &Lease) -> Option<String> {
        let (idle, settings) = (self.idle(lease)?, &self.settings.idle);
        let (percent, window) = (settings.threshold * 100.0, format_duration(settings.window));
        let mut text = format!("is idle: under {}% utilisation over {window}", percent as f32);
        if let Some(reclaim) = idle.reclaim {
            let left = reclaim.duration_since(boot::wall_clock()).unwrap_or_default();
            let left = format_duration(Duration::from_secs(left.as_secs_f64().ceil() as u64));
            text += &format!("; unless it computes, it is reclaimed in {left}");
        }
        Some(text)
    }

    /// What a lease uses of each of its devices.
    pub fn of(&self, lease: &Lease) -> Vec<DeviceUse> {
        let of = |held: &Allocation| {
            let ever = self.leases.get(&lease.id).and_then(|used| used.meters.get(&held.id));
            let tally = ever.map(|meter| meter.tally).unwrap_or_default();
            let now = if lease.outcome.is_none() { self.meter(lease.id, held) } else { None };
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
        overrun.into_iter().chain(self.idleness(lease))
    }
}
