//! Resets devices that have failed.

#[cfg(target_arch = "wasm32")]
use std::thread::sleep;
use std::time::Duration;

use crate::bindings::Export;
use crate::bindings::recovery::exports::hostler::plugin::recovery as wit;
#[cfg(not(target_arch = "wasm32"))]
use crate::fake::control::sleep;
use crate::{Attribute, Device, Result};

pub use wit::Plan;

pub trait Recovery {
    /// How a device would be reset, or `None` if this plugin has no way to. It must change nothing.
    /// `others` are the devices among which it may name companions.
    fn plan(_device: &Device, _others: &[Device]) -> Result<Option<Plan>> {
        Ok(Some(Plan::alone()))
    }

    /// Resets the first device and the plan's companions, which follow it. `attributes` are the
    /// plan's. It must be safe to repeat, and should return only once the devices answer again.
    fn reset(devices: &[Device], attributes: &[Attribute]) -> Result<()>;
}

/// Exports a type that implements [`Recovery`].
#[macro_export]
macro_rules! export_recovery {
    ($plugin:ty) => {
        $crate::__export!(recovery, $plugin);
    };
}

/// Looks four times a second until `look` gives something, as after the write that starts a reset.
/// `None` if the limit passes first. Keep the limit well within the step's five minutes.
pub fn wait_for<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    const PAUSE: Duration = Duration::from_millis(250);
    let mut waited = Duration::ZERO;
    loop {
        let found = look();
        if found.is_some() || waited >= limit {
            return found;
        }
        sleep(PAUSE);
        waited += PAUSE;
    }
}

impl Plan {
    /// A reset that disturbs no other device.
    pub fn alone() -> Self {
        Self::with([])
    }

    /// A reset that takes these devices down too.
    pub fn with<'a>(companions: impl IntoIterator<Item = &'a Device>) -> Self {
        let companions = companions.into_iter().map(|device| device.id.clone()).collect();
        Self { companions, services: Vec::new(), attributes: Vec::new() }
    }
}

impl<T: Recovery> wit::Guest for Export<T> {
    fn plan_reset(device: Device, others: Vec<Device>) -> Result<Option<Plan>> {
        T::plan(&device, &others)
    }

    fn reset(devices: Vec<Device>, attributes: Vec<Attribute>) -> Result<()> {
        T::reset(&devices, &attributes)
    }
}
