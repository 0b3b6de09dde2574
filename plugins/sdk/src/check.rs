//! One health check in progress, with the bookkeeping that every vendor would otherwise repeat.

use crate::health::{Baselines, Condition, Health, Occasion, Remedy, Report, Trigger, Verdict};
use crate::hwmon::Monitor;
use crate::kernel_log::{self, Sign};
use crate::sysfs::Entry;
use crate::{Device, Result};

/// There while a fault needs a reset. It holds how many maintenances had ended before the fault.
const AWAITS_RESET: &str = "awaits-reset";

/// The short way to implement [`Health`]: say what is wrong, and the SDK writes the report.
///
/// The verdict is the worst fault. Without a fault, a timed check says healthy, and any other check
/// leaves the verdict as it is.
pub trait Examine {
    /// An error makes the verdict unknown, unless the device was already found unhealthy.
    fn examine(check: &mut Check) -> Result<()>;
}

impl<T: Examine> Health for T {
    fn check(
        device: &Device,
        occasion: &Occasion,
        previous: Option<&Verdict>,
        state: &[u8],
    ) -> Result<Report> {
        let (kept, report) = (Baselines::recall(state, occasion), Report::new(None));
        let mut check = Check { device, occasion, previous, kept, report, faults: Vec::new() };
        match T::examine(&mut check) {
            Err(error) if !check.is_unhealthy() => Err(error),
            _ => Ok(check.finish()),
        }
    }
}

pub struct Check<'a> {
    pub device: &'a Device,
    pub occasion: &'a Occasion,
    /// The worst of the plugin's own verdicts that still stand.
    pub previous: Option<&'a Verdict>,
    /// Numbers that the next check of this boot gets back.
    pub kept: Baselines,
    /// For readings and events. Its verdict and state are filled in at the end.
    pub report: Report,
    faults: Vec<Verdict>,
}

impl<'a> Check<'a> {
    pub fn is_timed(&self) -> bool {
        matches!(self.occasion.trigger, Trigger::Timer)
    }

    /// The device's entry in a sysfs class, if this is a timed check. A device that has lost its
    /// entry is unhealthy until the entry is back.
    pub fn entry(&mut self, class: &str) -> Option<Entry> {
        if !self.is_timed() {
            return None;
        }
        let entry = self.device.entry(class);
        if entry.is_none() {
            self.unhealthy("its driver no longer lists it");
        }
        entry
    }

    /// The line of the kernel log that led to this check, if one did.
    pub fn line(&self) -> Option<&'a str> {
        if let Trigger::KernelLog(line) = &self.occasion.trigger { Some(line) } else { None }
    }

    /// The message of that line, if it is from this driver and has the device's PCI address.
    pub fn message(&self, driver: &str) -> Option<&'a str> {
        kernel_log::message(self.line()?, driver, self.device.pci.as_deref()?)
    }

    /// Looks the driver's [message](Self::message) up with [`kernel_log::lookup`], and notes what it
    /// means.
    pub fn hear(&mut self, driver: &str, table: &[(&str, Sign)]) {
        if let Some(sign) = self.message(driver).and_then(|text| kernel_log::lookup(text, table)) {
            self.note(sign);
        }
    }

    pub fn note(&mut self, sign: Sign) {
        match sign {
            Sign::Event(what) => self.event(what),
            Sign::Degraded(reason) => self.degraded(reason),
            Sign::Unhealthy(reason) => self.unhealthy(reason),
            Sign::NeedsReset(reason) => self.needs_reset(reason),
            Sign::NeedsRepair(reason) => self.needs_repair(reason),
            Sign::Restarted => self.driver_restarted(),
        }
    }

    /// The device works, but is leased last until several checks in a row find no such fault.
    pub fn degraded(&mut self, reason: impl Into<String>) {
        self.fault(Verdict::degraded(reason, Remedy::Time));
    }

    /// The device is not leased until several checks in a row find no such fault.
    pub fn unhealthy(&mut self, reason: impl Into<String>) {
        self.fault(Verdict::unhealthy(reason, Remedy::Time));
    }

    /// The device is not leased until it has been reset, or the machine has rebooted, and a timed
    /// check then finds that it works.
    pub fn needs_reset(&mut self, reason: impl Into<String>) {
        self.fault(Verdict::unhealthy(reason, Remedy::Reset));
    }

    /// The device is not leased until an operator clears the fault.
    pub fn needs_repair(&mut self, reason: impl Into<String>) {
        self.fault(Verdict::unhealthy(reason, Remedy::Repair));
    }

    pub fn fault(&mut self, verdict: Verdict) {
        if verdict.condition == Condition::Healthy {
            return;
        }
        if verdict.remedy == Remedy::Reset {
            self.kept.set(AWAITS_RESET, self.occasion.maintenances.into());
        }
        self.faults.push(verdict);
    }

    /// The driver has brought the device up afresh, which counts as a reset.
    pub fn driver_restarted(&mut self) {
        self.kept.forget(AWAITS_RESET);
    }

    /// Adds to the device's history, whatever the verdict.
    pub fn event(&mut self, what: impl Into<String>) {
        self.report.events.push(what.into());
    }

    /// Reports a counter as the reading `NAME-total`, and returns how far it
    /// [rose](Baselines::rise) since the last check.
    pub fn counter(&mut self, name: &str, count: Option<u64>) -> u64 {
        self.report.measure(&format!("{name}-total"), count.map(|count| count as f64));
        self.kept.rise(name, count)
    }

    /// Reports `temperature` and `power`, from the [monitor](Monitor::of) of this hardware.
    pub fn sensors(&mut self, hardware: &Entry) {
        if let Some(monitor) = Monitor::of(hardware) {
            self.report.measure("temperature", monitor.temperature());
            self.report.measure("power", monitor.power());
        }
    }

    fn is_unhealthy(&self) -> bool {
        self.faults.iter().any(|fault| fault.condition == Condition::Unhealthy)
    }

    fn finish(mut self) -> Report {
        // While the fault stands, the count rises only if the device has been reset.
        if self.kept.get(AWAITS_RESET) != Some(self.occasion.maintenances.into()) {
            self.kept.forget(AWAITS_RESET);
        }
        let was_reset = self.previous.is_some_and(|fault| fault.remedy == Remedy::Reset)
            && self.kept.get(AWAITS_RESET).is_none();
        let fixed = self.report.fixed || was_reset && self.is_timed() && !self.is_unhealthy();
        let is_judged = self.is_timed() || !self.faults.is_empty();
        let verdict = is_judged.then(|| Verdict::worst(self.faults));
        Report { verdict, fixed, state: self.kept.state(), ..self.report }
    }
}
