//! Splits a card into parts, and joins it again.

use crate::bindings::Export;
use crate::bindings::partitioning::exports::hostler::plugin::partitioning as wit;
use crate::{Device, Result};

pub use wit::{Card, Part, Profile};

/// The host chooses what to make and where. Each step must be safe to repeat.
pub trait Partitioning {
    /// How a card can be split and how it is, or `None` if it cannot be.
    fn describe(card: &Device) -> Result<Option<Card>>;

    /// Changes the mode of a card whose [`Card::split`] is not `None`.
    fn set_split(_card: &Device, _split: bool) -> Result<()> {
        Err("this plugin cannot change a card's mode".into())
    }

    /// Makes a part on free slots, or finishes a half-made one.
    fn create(card: &Device, profile: &str, start: u32) -> Result<()>;

    /// Removes a part that no process uses.
    fn remove(card: &Device, profile: &str, start: u32) -> Result<()>;
}

/// Exports a type that implements [`Partitioning`].
#[macro_export]
macro_rules! export_partitioning {
    ($plugin:ty) => {
        $crate::__export!(partitioning, $plugin);
    };
}

impl<T: Partitioning> wit::Guest for Export<T> {
    fn describe(card: Device) -> Result<Option<Card>> {
        T::describe(&card)
    }

    fn set_split(card: Device, split: bool) -> Result<()> {
        T::set_split(&card, split)
    }

    fn create(card: Device, profile: String, start: u32) -> Result<()> {
        T::create(&card, &profile, start)
    }

    fn remove(card: Device, profile: String, start: u32) -> Result<()> {
        T::remove(&card, &profile, start)
    }
}
