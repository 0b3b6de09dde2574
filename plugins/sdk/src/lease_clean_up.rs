//! Cleans up after a whole lease, for devices that are reset together.

use crate::bindings::Export;
use crate::bindings::lease_clean_up::exports::hostler::plugin::lease_clean_up as wit;
use crate::{Device, Result};

pub trait LeaseCleanUp {
    /// Takes the place of [`Discovery::clean_up`](crate::discovery::Discovery::clean_up), and gets
    /// all of a lease's devices that this plugin found. An error withholds them all.
    fn clean_up(devices: &[Device]) -> Result<()>;
}

/// Exports a type that implements [`LeaseCleanUp`].
#[macro_export]
macro_rules! export_lease_clean_up {
    ($plugin:ty) => {
        $crate::__export!(lease_clean_up, $plugin);
    };
}

impl<T: LeaseCleanUp> wit::Guest for Export<T> {
    fn clean_up(devices: Vec<Device>) -> Result<()> {
        T::clean_up(&devices)
    }
}
