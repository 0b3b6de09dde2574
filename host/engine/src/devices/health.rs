//! The plugins' verdicts and readings, and the health that they add up to.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use hostler_core::{
    Condition, CountedUse, Device, DeviceId, Event, EventDetails, Health, HealthRecord, Inventory,
    Reading, Report, Uptime,
};
use hostler_linux::boot;

use super::readings::ReadingsCopy;
use crate::store::HealthRecords;

/// Why a health check was made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CheckTrigger {
    /// A log line or a driver's event.
    Event,
    /// A full check outside the schedule. It can find a fault, but does not speed up a recovery.
    OnDemand,
    Scheduled,
}

pub struct HealthTable {
    pub(crate) records: HealthRecords,
    /// By device, and then by plugin. A plugin that has checked a device has an entry.
    pub(super) readings: HashMap<DeviceId, BTreeMap<String, (Uptime, Vec<Reading>)>>,
    /// What the kernel has counted for the processes on each leased DRM device.
    counted: HashMap<DeviceId, (Uptime, CountedUse)>,
    pub(crate) reading_lifetime: Duration,
    pub(super) readings_copy: RefCell<Option<ReadingsCopy>>,
    /// The health of each device, in the inventory's order.
    pub(super) current: Vec<Health>,
    /// What the event log last said of each device.
    announced: HashMap<DeviceId, (Condition, Option<String>)>,
    /// How often maintenance has ended.
    pub(crate) maintenance_count: u32,
    boot: String,
}

impl HealthTable {
    pub(super) fn new(
        records: HealthRecords,
        boot: &str,
        maintenance_count: u32,
        reading_lifetime: Duration,
    ) -> Self {
        Self {
            records,
            readings: HashMap::new(),
            counted: HashMap::new(),
            readings_copy: RefCell::new(None),
            reading_lifetime,
            current: Vec::new(),
            announced: HashMap::new(),
            maintenance_count,
            boot: boot.into(),
        }
    }

    pub(crate) fn boot(&self) -> &str {
        &self.boot
    }

    pub fn of(&self, position: usize) -> &Health {
        &self.current[position]
    }

    /// Describes the fault of the device at a position, unless the device is healthy.
    pub fn fault_of(&self, inventory: &Inventory, position: usize) -> Option<String> {
        let Health { condition, reason, .. } = self.of(position);
        let label = inventory.devices()[position].label();
        Some(format!("{label} is {condition}: {}", reason.as_ref()?))
    }

    /// Returns a warning if a device may still hold its last job's data.
    pub fn failed_clean_up(&self, device: &Device) -> Option<String> {
        let verdict = self.stored(&device.id, Health::CLEAN_UP)?.worst_verdict()?;
        Some(format!("{} is unhealthy: {}", device.label(), verdict.reason))
    }

    /// Whether a plugin has completed its first full check of a device.
    pub(crate) fn is_checked(&self, device: &DeviceId, source: &str) -> bool {
        self.readings.get(device).is_some_and(|by| by.contains_key(source))
    }

    /// Each plugin's readings of a device, unless they are stale.
    pub fn current_readings(&self, device: &DeviceId) -> impl Iterator<Item = (&str, &[Reading])> {
        let now = boot::uptime();
        let all = self.readings.get(device).into_iter().flatten();
        all.filter(move |(_, (taken, _))| now <= taken.after(self.reading_lifetime))
            .map(|(plugin, (_, readings))| (plugin.as_str(), readings.as_slice()))
    }

    /// The readings from one plugin's last check, including those of processes.
    pub(crate) fn readings_by(&self, device: &DeviceId, plugin: &str) -> Vec<Reading> {
        let own = self.current_readings(device).find(|&(source, _)| source == plugin);
        own.map(|(_, readings)| readings.to_vec()).unwrap_or_default()
    }

    /// If two plugins report the same reading, that of the device's own plugin wins. The kernel's
    /// counters come last.
    pub fn readings(&self, inventory: &Inventory, position: usize) -> BTreeMap<String, f64> {
        let id = &inventory.devices()[position].id;
        let is_current = |taken: &Uptime| boot::uptime() <= taken.after(self.reading_lifetime);
        let counted = self.counted.get(id).filter(|(taken, _)| is_current(taken));
        let counted = counted.into_iter().flat_map(|(_, counted)| counted.readings());
        let mut sources = Vec::from_iter(self.current_readings(id));
        sources.sort_by_key(|(source, _)| *source == inventory.plugin(position));
        let readings = sources.into_iter().flat_map(|(_, readings)| readings);
        let readings = readings.filter(|reading| reading.process.is_none());
        counted.chain(readings.map(|it| (it.name.clone(), it.value))).collect()
    }

    pub(crate) fn set_counted(&mut self, device: &DeviceId, counted: CountedUse) {
        if counted == CountedUse::default() {
            self.counted.remove(device);
        } else {
            self.counted.insert(device.clone(), (boot::uptime(), counted));
        }
    }

    fn stored(&self, device: &DeviceId, source: &str) -> Option<&HealthRecord> {
        self.records.get(device)?.get(source)
    }

    pub(crate) fn record(&self, device: &DeviceId, source: &str) -> HealthRecord {
        self.stored(device, source).cloned().unwrap_or_default()
    }

    /// How often maintenance has ended, as one plugin is told for one device.
    pub(crate) fn maintenances(&self, device: &DeviceId, source: &str) -> u32 {
        let count = self.maintenance_count;
        self.stored(device, source).map_or(count, |record| record.maintenances(count))
    }

    /// The last kernel log record of this boot that a plugin was handed for a device.
    pub(crate) fn log_read(&self, device: &DeviceId, source: &str) -> Option<u64> {
        let (boot, sequence) = self.stored(device, source)?.log_read.as_ref()?;
        (*boot == self.boot).then_some(*sequence)
    }

    /// A plugin's record of a device after a check, or a failure to make one.
    pub(crate) fn after_check(
        &self,
        device: &DeviceId,
        source: &str,
        check: &Check,
        clean_checks: u32,
    ) -> HealthRecord {
        let (mut record, now) = (self.record(device, source), boot::wall_clock());
        if let Some(sequence) = check.log_read {
            record.log_read = Some((self.boot.clone(), sequence));
        }
        match &check.report {
            Ok(report) => record.record_check(
                report,
                check.trigger == CheckTrigger::Scheduled,
                clean_checks,
                now,
            ),
            Err(why) => record.fail(why.clone(), now),
        }
        if check.trigger != CheckTrigger::Event && check.report.is_ok() {
            record.mark_known();
        }
        record
    }

    /// Returns true if these are the plugin's first readings of the device.
    pub(crate) fn set_readings(
        &mut self,
        device: &DeviceId,
        source: &str,
        readings: Vec<Reading>,
    ) -> bool {
        self.readings_copy.take();
        let by_plugin = self.readings.entry(device.clone()).or_default();
        by_plugin.insert(source.into(), (boot::uptime(), readings)).is_none()
    }

    /// A device's own health, or its card's if that is worse.
    pub(super) fn combined(
        &self,
        inventory: &Inventory,
        position: usize,
        card: Option<usize>,
    ) -> Health {
        let of = |at: usize| {
            let records = self.records.get(&inventory.devices()[at].id).into_iter().flatten();
            Health::of(inventory.plugin(at), records.map(|(source, it)| (source.as_str(), it)))
        };
        let own = of(position);
        match card.map(of).filter(|card| card.condition > own.condition) {
            Some(card) => {
                let reason = card.reason.as_ref().map(|reason| format!("on its card: {reason}"));
                Health { reason, ..card }
            }
            None => own,
        }
    }

    /// Returns an event if the health differs from what the event log last said.
    pub(super) fn announcement(&mut self, device: &Device, health: &Health) -> Option<Event> {
        let now = (health.condition, health.reason.clone());
        // The first assessment after a start only repeats what is stored.
        if self.announced.insert(device.id.clone(), now.clone())? == now {
            return None;
        }
        let details = EventDetails::HealthChanged { health: now.0, reason: now.1 };
        Some(Event::new(device.label(), details).on([&device.id]).by(health.source.as_deref()))
    }
}

/// The result of one health check.
pub(crate) struct Check {
    pub report: Result<Report, String>,
    pub trigger: CheckTrigger,
    /// The last kernel log record that it covered.
    pub log_read: Option<u64>,
}
