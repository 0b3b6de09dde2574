//! Judges a device, and takes its readings.

use crate::bindings::Export;
use crate::bindings::health::exports::hostler::plugin::health as wit;
use crate::{Device, Result};

pub use wit::{Condition, LogLine, Reading, Remedy, Report, Trigger, Verdict};

pub trait Health {
    /// `state` is what the last report about this device asked the host to keep.
    fn check(
        device: &Device,
        trigger: &Trigger,
        previous: Option<&Verdict>,
        state: &[u8],
    ) -> Result<Report>;
}

/// Exports a type that implements [`Health`].
#[macro_export]
macro_rules! export_health {
    ($plugin:ty) => {
        $crate::__export!(health, $plugin);
    };
}

impl Verdict {
    pub fn healthy() -> Self {
        Self::new(Condition::Healthy, String::new(), Remedy::Time)
    }

    pub fn degraded(reason: impl Into<String>, remedy: Remedy) -> Self {
        Self::new(Condition::Degraded, reason.into(), remedy)
    }

    pub fn unhealthy(reason: impl Into<String>, remedy: Remedy) -> Self {
        Self::new(Condition::Unhealthy, reason.into(), remedy)
    }

    fn new(condition: Condition, reason: String, remedy: Remedy) -> Self {
        Self { condition, reason, remedy, attributes: Vec::new() }
    }
}

impl Report {
    /// With no readings, events or state. `None` leaves the previous verdict as it is.
    pub fn new(verdict: impl Into<Option<Verdict>>) -> Self {
        let verdict = verdict.into();
        Self { verdict, fixed: false, events: Vec::new(), readings: Vec::new(), state: Vec::new() }
    }
}

impl Reading {
    /// Of the whole device.
    pub fn new(name: &str, value: f64) -> Self {
        Self { name: name.into(), value, process: None }
    }
}

impl<T: Health> wit::Guest for Export<T> {
    fn check(
        device: Device,
        trigger: Trigger,
        previous: Option<Verdict>,
        state: Vec<u8>,
    ) -> Result<Report> {
        T::check(&device, &trigger, previous.as_ref(), &state)
    }
}
