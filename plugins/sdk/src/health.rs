//! Judges a device, and takes its readings.

use crate::bindings::Export;
use crate::bindings::health::exports::hostler::plugin::health as wit;
use crate::{Device, Result};

pub use crate::baselines::Baselines;
pub use crate::check::{Check, Examine};
pub use crate::memory::Pulse;
pub use wit::{Condition, Occasion, Reading, Remedy, Report, Trigger, Verdict};

/// Most plugins implement [`Examine`], which implements this for them.
pub trait Health {
    /// `state` is what the last report about this device asked the host to keep.
    fn check(
        device: &Device,
        occasion: &Occasion,
        previous: Option<&Verdict>,
        state: &[u8],
    ) -> Result<Report>;
}

/// Exports a type that implements [`Examine`] or [`Health`].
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

    /// The gravest of these faults, and the first among equals. Healthy if there is none.
    pub fn worst(faults: impl IntoIterator<Item = Self>) -> Self {
        let gravity = |fault: &Self| std::cmp::Reverse((fault.condition, fault.remedy));
        faults.into_iter().min_by_key(gravity).unwrap_or_else(Self::healthy)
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

    /// Adds a reading of the whole device, if it could be taken.
    pub fn measure(&mut self, name: &str, value: Option<f64>) {
        self.readings.extend(value.map(|value| Reading::new(name, value)));
    }

    /// A reading of the whole device.
    pub fn reading(&self, name: &str) -> Option<f64> {
        let wanted = |reading: &&Reading| reading.name == name && reading.process.is_none();
        self.readings.iter().find(wanted).map(|reading| reading.value)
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
        occasion: Occasion,
        previous: Option<Verdict>,
        state: Vec<u8>,
    ) -> Result<Report> {
        T::check(&device, &occasion, previous.as_ref(), &state)
    }
}
