//! What the host knows while it asks a policy: who asks, the time, who holds what, and readings.
//!
//! It is there during `admit`, `place` and `order`. A plugin pays only for the functions that it
//! calls. A device is named by its position in [`devices`], as it is in a topology.

use std::cell::RefCell;
use std::rc::Rc;

#[cfg(target_arch = "wasm32")]
use crate::bindings::policy::hostler::plugin::context as host;
pub use crate::bindings::policy::hostler::plugin::context::{Holding, LocalTime, Requester};
#[cfg(not(target_arch = "wasm32"))]
use crate::fake::context as host;
use crate::{Device, Result};

/// Who asks, in `admit` and `place`.
pub fn requester() -> Result<Requester> {
    host::requesters().into_iter().next().ok_or_else(|| "nobody asks in this call".into())
}

/// Who asks, in `order`: one for each waiter, in their order.
pub fn requesters() -> Vec<Requester> {
    host::requesters()
}

pub fn now() -> LocalTime {
    host::now()
}

/// The node's devices. They are copied from the host only when they have changed.
pub fn devices() -> Rc<[Device]> {
    thread_local! {
        static KEPT: RefCell<Option<(u64, Rc<[Device]>)>> = const { RefCell::new(None) };
    }
    let version = host::devices_version();
    KEPT.with_borrow_mut(|kept| {
        kept.take_if(|(known, _)| *known != version);
        kept.get_or_insert_with(|| (version, host::devices().into())).1.clone()
    })
}

/// What each lease has of each device.
pub fn holdings() -> Vec<Holding> {
    host::holdings()
}

/// For each device, its latest reading of this name, like `temperature`.
pub fn readings(name: &str) -> Vec<Option<f64>> {
    host::readings(name)
}

impl Requester {
    pub fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }
}

impl LocalTime {
    /// The milliseconds until the clock next shows this full hour, if nobody sets it meanwhile.
    /// They are more than 0, and at most a day.
    pub fn ms_until(&self, hour: u8) -> u64 {
        const DAY: u64 = 24 * 3600;
        let [from, minute, second] = [self.hour, self.minute, self.second].map(u64::from);
        let (from, to) = (from * 3600 + minute * 60 + second, u64::from(hour % 24) * 3600);
        (DAY - (from + DAY - to) % DAY) * 1000
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake::{self, Machine};

    #[test]
    fn time_until_an_hour_goes_past_midnight_and_is_never_zero() {
        let minutes = |hour, minute| fake::local_time(hour, minute).ms_until(7) / 60_000;
        assert_eq!([minutes(6, 59), minutes(23, 30), minutes(7, 0)], [1, 450, 24 * 60]);
    }

    #[test]
    fn devices_are_copied_again_only_when_they_have_changed() {
        Machine::new().devices(fake::gpus(&[0]));
        assert!(Rc::ptr_eq(&devices(), &devices()));
        Machine::new().devices(fake::gpus(&[0, 0]));
        assert_eq!(devices().len(), 2);
    }
}
