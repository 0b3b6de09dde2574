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
