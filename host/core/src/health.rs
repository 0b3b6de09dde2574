//! The faults that each plugin has reported for a device, and the health that follows from them.

use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::words::words;
use crate::{Attributes, Device};

/// A fault that returns within this time of clearing is the same one flapping.
const FLAP_WINDOW: Duration = Duration::from_hours(1);
/// The number of clean checks that clears a fault doubles with each flap, up to 64 times.
const MAX_FLAPS: u32 = 6;

words! {
    /// From best to worst.
    #[derive(PartialOrd, Ord, Default)]
    Condition {
        #[default]
        Healthy = "healthy",
        /// It could not be checked. It is leased last.
        Unknown = "unknown",
        /// It is leased last.
        Degraded = "degraded",
        /// It is not leased.
        Unhealthy = "unhealthy",
    }
}

words! {
    /// What ends a fault.
    #[derive(PartialOrd, Ord)]
    Remedy {
        Time = "time",
        Reset = "reset",
        Repair = "repair",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    pub condition: Condition,
    pub reason: String,
    pub remedy: Remedy,
    pub attributes: Attributes,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Reading {
    pub name: String,
    pub value: f64,
    /// The process whose part this is.
    pub process: Option<u32>,
}

/// A plugin's checked answer. The fields are documented in `wit/health.wit`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub verdict: Option<Verdict>,
    pub fixed: bool,
    pub events: Vec<String>,
    pub readings: Vec<Reading>,
    pub state: Vec<u8>,
}

/// Why a device is checked.
#[derive(Clone, Debug, PartialEq)]
pub enum Trigger {
    Timer,
    KernelLog(String),
    DriverEvent(Attributes),
}

/// The fields are documented in `wit/health.wit`.
#[derive(Clone, Debug, PartialEq)]
pub struct Occasion {
    pub trigger: Trigger,
    pub time: u64,
    pub boot: String,
    pub maintenances: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub verdict: Verdict,
    pub since: SystemTime,
}

/// One plugin's record of one device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HealthRecord {
    /// A fault that time heals. It is kept apart from `lasting`, so that a severe passing fault
    /// does not erase a mild lasting one.
    pub passing: Option<Fault>,
    pub lasting: Option<Fault>,
    /// Why the last check failed.
    pub unknown: Option<Fault>,
    /// Timer checks in a row that were better than the passing fault.
    pub better_checks: u32,
    pub flaps: u32,
    pub cleared: Option<SystemTime>,
    /// When its worst verdict last became better.
    pub improved: Option<SystemTime>,
    pub state: Vec<u8>,
    /// The boot, and the number of the last kernel log record that it was handed in that boot.
    pub log_read: Option<(String, u64)>,
    /// How many ends of maintenance the plugin is not told of.
    pub unreported_maintenances: u32,
    /// How often Hostler has reset the device. The plugin is told of each as of a maintenance.
    pub resets: u32,
}

/// A device's condition, and who says so.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    pub condition: Condition,
    pub reason: Option<String>,
    pub source: Option<String>,
    pub since: Option<SystemTime>,
    pub remedy: Option<Remedy>,
}

impl Verdict {
    pub fn new(condition: Condition, reason: String, remedy: Remedy) -> Self {
        Self { condition, reason, remedy, attributes: Attributes::new() }
    }

    pub fn severity(&self) -> (Condition, Remedy) {
        (self.condition, self.remedy)
    }
}

impl Fault {
    /// The gravest of a card's lasting faults, each with its source, if a reset could end them all.
    /// No reset ends a failed clean-up, because none promises to wipe the card.
    pub fn to_reset(faults: &[(&str, &Self)]) -> Option<Self> {
        let is_curable = |(source, fault): &(&str, &Self)| {
            fault.verdict.remedy == Remedy::Reset && *source != Health::CLEAN_UP
        };
        let gravest = faults.iter().map(|&(_, it)| it).max_by_key(|it| it.verdict.severity());
        if faults.iter().all(is_curable) { gravest.cloned() } else { None }
    }
}

impl HealthRecord {
    /// Records a check's result. Only `timed` checks count towards the `clean_checks` that clear a
    /// fault, so that a burst of log lines cannot clear one.
    pub fn record_check(
        &mut self,
        report: &Report,
        timed: bool,
        clean_checks: u32,
        now: SystemTime,
    ) {
        let before = self.worst_verdict().map(Verdict::severity);
        self.state.clone_from(&report.state);
        if report.fixed {
            self.lasting = None;
        }
        if let Some(verdict) = &report.verdict {
            let fault = (verdict.condition != Condition::Healthy)
                .then(|| Fault { verdict: verdict.clone(), since: now });
            let (lasting, passing) = match fault {
                Some(fault) if verdict.remedy != Remedy::Time => (Some(fault), None),
                fault => (None, fault),
            };
            // The first of equal faults is the cause, and the rest follow from it.
            let old = self.lasting.as_ref().map(|fault| fault.verdict.severity());
            if let Some(new) = lasting
                && Some(new.verdict.severity()) > old
            {
                self.lasting = Some(new);
            }
            self.debounce(passing, timed, clean_checks, now);
        }
        if self.worst_verdict().map(Verdict::severity) < before {
            self.improved = Some(now);
        }
    }

    /// Updates the passing fault. A worse one counts at once, a milder one after clean checks.
    fn debounce(&mut self, new: Option<Fault>, timed: bool, clean_checks: u32, now: SystemTime) {
        let condition = |fault: &Option<Fault>| fault.as_ref().map(|fault| fault.verdict.condition);
        if condition(&new) > condition(&self.passing) {
            let soon = |cleared| now.duration_since(cleared).is_ok_and(|gap| gap < FLAP_WINDOW);
            if let Some(cleared) = self.cleared.take() {
                self.flaps = if soon(cleared) { MAX_FLAPS.min(self.flaps + 1) } else { 0 };
            }
            (self.passing, self.better_checks) = (new, 0);
        } else if condition(&new) == condition(&self.passing) {
            self.better_checks = 0;
        } else if timed {
            self.better_checks += 1;
            if self.better_checks >= clean_checks.saturating_mul(1 << self.flaps) {
                (self.passing, self.better_checks, self.cleared) = (new, 0, Some(now));
            }
        }
    }

    /// A check of the whole device has succeeded.
    pub fn mark_known(&mut self) {
        self.unknown = None;
    }

    /// A check failed. That clears nothing, and is no clean check.
    pub fn fail(&mut self, reason: String, now: SystemTime) {
        self.better_checks = 0;
        let verdict = Verdict::new(Condition::Unknown, reason, Remedy::Time);
        self.unknown.get_or_insert(Fault { verdict, since: now });
    }

    /// Clears every fault on an operator's order. The plugin takes new baselines, but is not given
    /// old log lines again.
    pub fn clear(&mut self, now: SystemTime) {
        *self = Self { log_read: self.log_read.take(), improved: Some(now), ..Self::default() };
    }

    /// Records a maintenance in which this device was not reset. While a lasting fault stands, the
    /// plugin is not told, because it could take the new count for a reset. True if it is not told.
    pub fn miss_reset(&mut self) -> bool {
        self.unreported_maintenances += u32::from(self.lasting.is_some());
        self.lasting.is_some()
    }

    /// The count of maintenances that the plugin is given, when the node has had `all`.
    pub fn maintenances(&self, all: u32) -> u32 {
        all.saturating_sub(self.unreported_maintenances).saturating_add(self.resets)
    }

    /// Records that the device was reset. That ends no fault, but the plugin's next check may.
    pub fn count_reset(&mut self) {
        self.resets = self.resets.saturating_add(1);
    }

    /// The device as the plugin is asked to plan its reset: with the attributes of the lasting fault.
    pub fn with_fault(&self, device: &Device) -> Device {
        let mut device = device.clone();
        for (name, value) in self.lasting.iter().flat_map(|fault| &fault.verdict.attributes) {
            device.attributes.insert(format!("fault.{name}"), value.clone());
        }
        device
    }

    /// Makes one record of two, with the worse fault of each kind. A plugin's state belongs to its
    /// lasting fault, so the rest comes from the record with that fault, or else from `self`.
    pub fn join(mut self, mut other: Self) -> Self {
        let severity = |fault: &Option<Fault>| fault.as_ref().map(|it| it.verdict.severity());
        if severity(&other.lasting) > severity(&self.lasting) {
            (self, other) = (other, self);
        }
        if severity(&other.passing) > severity(&self.passing) {
            (self.passing, self.better_checks) = (other.passing, other.better_checks);
        }
        self
    }

    fn worst(&self) -> Option<&Fault> {
        self.passing.iter().chain(&self.lasting).max_by_key(|fault| fault.verdict.severity())
    }

    /// The plugin is given it as `previous`.
    pub fn worst_verdict(&self) -> Option<&Verdict> {
        self.worst().map(|fault| &fault.verdict)
    }
}

impl Health {
    /// The source of the fault that a failed clean-up leaves.
    pub const CLEAN_UP: &str = "clean-up";
    /// The source of the fault that is left when automatic resets have not helped.
    pub const RESET: &str = "auto-reset";

    /// The worst of all verdicts. A failed check counts only if it is that of the device's `owner`,
    /// or if every plugin's failed. Otherwise one broken plugin would put every device in doubt.
    pub fn of<'a>(
        owner: &str,
        records: impl Iterator<Item = (&'a str, &'a HealthRecord)> + Clone,
    ) -> Self {
        let all_failed = records.clone().all(|(_, record)| record.unknown.is_some());
        let faults = records.clone().filter_map(|(source, record)| {
            let counts = all_failed || source == owner;
            let unknown = if counts { record.unknown.as_ref() } else { None };
            Some((source, record.worst().or(unknown)?))
        });
        match faults.max_by_key(|(source, fault)| (fault.verdict.severity(), *source == owner)) {
            Some((source, Fault { verdict, since })) => Self {
                condition: verdict.condition,
                reason: Some(verdict.reason.clone()),
                source: Some(source.into()),
                since: Some(*since),
                remedy: Some(verdict.remedy),
            },
            None => Self {
                since: records.filter_map(|(_, record)| record.improved).max(),
                ..Self::default()
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Condition::{Degraded, Healthy, Unhealthy, Unknown};
    use super::*;

    const NOW: SystemTime = SystemTime::UNIX_EPOCH;

    fn says(condition: Condition, remedy: Remedy) -> Report {
        Report {
            verdict: Some(Verdict::new(condition, condition.to_string(), remedy)),
            ..Default::default()
        }
    }

    fn judged(condition: Condition, remedy: Remedy) -> HealthRecord {
        let mut record = HealthRecord::default();
        record.record_check(&says(condition, remedy), true, 3, NOW);
        record
    }

    fn condition(record: &HealthRecord) -> Condition {
        Health::of("own", [("own", record)].into_iter()).condition
    }

    /// How many clean checks it takes to become better, if it ever does.
    fn recovery(record: &mut HealthRecord, now: SystemTime) -> Option<usize> {
        let before = condition(record);
        (1..1000).find(|_| {
            record.record_check(&says(Healthy, Remedy::Time), true, 3, now);
            condition(record) < before
        })
    }

    #[test]
    fn joined_records_keep_the_worst_fault_of_each_kind_and_the_lasting_ones_state() {
        let passing = judged(Unhealthy, Remedy::Time);
        let lasting = HealthRecord { state: vec![7], ..judged(Degraded, Remedy::Reset) };
        let both = HealthRecord { passing: passing.passing.clone(), ..lasting.clone() };
        assert_eq!(passing.clone().join(lasting.clone()), both);
        assert_eq!(lasting.join(passing.clone()), both);
        assert_eq!(passing.clone().join(both.clone()), both);
        assert_eq!(judged(Degraded, Remedy::Time).join(passing.clone()), passing);
    }

    #[test]
    fn device_that_flaps_waits_longer_each_time_until_it_has_been_well_for_an_hour() {
        let mut record = HealthRecord::default();
        let mut flap = |now| {
            record.record_check(&says(Unhealthy, Remedy::Time), false, 3, now);
            recovery(&mut record, now).unwrap()
        };
        assert_eq!([NOW; 8].map(&mut flap), [3, 6, 12, 24, 48, 96, 192, 192]);
        assert_eq!(flap(NOW + FLAP_WINDOW), 3);
    }

    #[test]
    fn only_timed_checks_in_a_row_clear_a_fault() {
        let mut record = judged(Degraded, Remedy::Time);
        (0..9).for_each(|_| record.record_check(&says(Healthy, Remedy::Time), false, 3, NOW));
        (0..9).for_each(|_| record.record_check(&Report::default(), true, 3, NOW));
        (0..2).for_each(|_| record.record_check(&says(Healthy, Remedy::Time), true, 3, NOW));
        record.fail("no answer".into(), NOW);
        assert_eq!(condition(&record), Degraded);
        assert_eq!(recovery(&mut record, NOW), Some(3));
    }

    #[test]
    fn lasting_fault_outlives_a_graver_one_that_passes_and_ends_when_fixed() {
        let mut record = judged(Degraded, Remedy::Reset);
        record.record_check(&says(Unhealthy, Remedy::Time), true, 3, NOW);
        assert_eq!((recovery(&mut record, NOW), condition(&record)), (Some(3), Degraded));
        assert_eq!(recovery(&mut record, NOW), None);
        record.record_check(&Report { fixed: true, ..says(Healthy, Remedy::Time) }, true, 3, NOW);
        assert_eq!(condition(&record), Healthy);
    }

    #[test]
    fn maintenance_without_a_reset_is_counted_unless_a_lasting_fault_stands() {
        let counts = [Remedy::Time, Remedy::Reset, Remedy::Repair].map(|remedy| {
            let mut record = judged(Degraded, remedy);
            record.miss_reset();
            record.maintenances(5)
        });
        assert_eq!(counts, [5, 4, 4]);
    }

    #[test]
    fn reset_is_told_to_the_plugin_and_ends_no_fault_by_itself() {
        let mut record = judged(Unhealthy, Remedy::Reset);
        record.miss_reset();
        record.count_reset();
        assert_eq!((record.maintenances(5), condition(&record)), (5, Unhealthy));
    }

    #[test]
    fn worst_verdict_wins_and_only_the_owners_doubt_counts_against_a_clean_one() {
        let (well, sick) = (judged(Healthy, Remedy::Time), judged(Unhealthy, Remedy::Time));
        let mut blind = HealthRecord::default();
        blind.fail("no answer".into(), NOW);
        let health = |own, other| Health::of("own", [("own", own), ("other", other)].into_iter());
        assert_eq!(health(&well, &sick).source.as_deref(), Some("other"));
        let conditions = [health(&blind, &sick), health(&well, &blind), health(&blind, &well)];
        assert_eq!(conditions.map(|health| health.condition), [Unhealthy, Healthy, Unknown]);
    }
}
