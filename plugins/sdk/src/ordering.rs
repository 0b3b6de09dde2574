//! Chooses which waiting request goes next.

use crate::Result;
use crate::bindings::Export;
use crate::bindings::ordering::exports::hostler::plugin::ordering as wit;

pub use wit::{Account, Amount, Situation, Turn, Waiter};

pub trait Ordering {
    /// After an error, the oldest request goes next.
    fn next(situation: &Situation) -> Result<Turn>;
}

/// Exports a type that implements [`Ordering`].
#[macro_export]
macro_rules! export_ordering {
    ($plugin:ty) => {
        $crate::__export!(ordering, $plugin);
    };
}

impl<T: Ordering> wit::Guest for Export<T> {
    fn next(situation: Situation) -> Result<Turn> {
        T::next(&situation)
    }
}
