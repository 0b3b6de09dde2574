//! Checks one device again and again, and keeps between checks what the host keeps.

use std::marker::PhantomData;

use crate::health::{Condition, Health, Occasion, Remedy, Report, Trigger, Verdict};
use crate::{Device, Result};

/// Microseconds from one timed check to the next.
const INTERVAL: u64 = 5_000_000;

/// Unlike the host, it drops a passing fault at the first better verdict.
pub struct Checkup<H> {
    pub device: Device,
    /// Of the latest check. Raise `maintenances` to end a maintenance.
    pub occasion: Occasion,
    pub state: Vec<u8>,
    passing: Option<Verdict>,
    lasting: Option<Verdict>,
    plugin: PhantomData<H>,
}

impl<H: Health> Checkup<H> {
    pub fn of(device: &Device) -> Self {
        let occasion =
            Occasion { trigger: Trigger::Timer, time: 0, boot: "boot".into(), maintenances: 0 };
        let (device, state) = (device.clone(), Vec::new());
        Self { device, occasion, state, passing: None, lasting: None, plugin: PhantomData }
    }

    /// A timed check, five seconds after the last.
    pub fn tick(&mut self) -> Result<Report> {
        self.occasion.time += INTERVAL;
        self.check(Trigger::Timer)
    }

    /// A check for a kernel log line.
    pub fn log(&mut self, line: &str) -> Result<Report> {
        self.check(Trigger::KernelLog(line.into()))
    }

    pub fn reboot(&mut self) {
        self.occasion.boot.push('+');
        self.occasion.time = 0;
    }

    /// The worst verdict that stands, unless the device is healthy.
    pub fn fault(&self) -> Option<&Verdict> {
        self.passing.iter().chain(&self.lasting).max_by_key(|fault| gravity(fault))
    }

    pub fn check(&mut self, trigger: Trigger) -> Result<Report> {
        self.occasion.trigger = trigger;
        let report = H::check(&self.device, &self.occasion, self.fault(), &self.state)?;
        self.state.clone_from(&report.state);
        if report.fixed {
            self.lasting = None;
        }
        if let Some(verdict) = &report.verdict {
            let fault = Some(verdict.clone()).filter(|_| verdict.condition != Condition::Healthy);
            self.passing = fault.clone().filter(|fault| fault.remedy == Remedy::Time);
            let graver = fault.as_ref().map(gravity) > self.lasting.as_ref().map(gravity);
            if self.passing.is_none() && graver {
                self.lasting = fault;
            }
        }
        Ok(report)
    }
}

fn gravity(verdict: &Verdict) -> (Condition, Remedy) {
    (verdict.condition, verdict.remedy)
}
