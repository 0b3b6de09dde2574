//! Ranks the requests that wait in one queue.

use crate::bindings::Export;
use crate::bindings::ordering::exports::hostler::plugin::ordering as wit;
use crate::{Attributes, Result};

pub use wit::{Account, Pool, Situation, Turn, Waiter};

pub trait Ordering {
    /// Best first. Waiters that are left out follow, oldest first, as all do after an error.
    fn order(situation: &Situation) -> Result<Vec<Turn>>;
}

/// Exports a type that implements [`Ordering`].
#[macro_export]
macro_rules! export_ordering {
    ($plugin:ty) => {
        $crate::__export!(ordering, $plugin);
    };
}

impl Situation {
    pub fn account_of(&self, waiter: &Waiter) -> &Account {
        &self.accounts[waiter.account as usize]
    }

    /// Every waiter, from the lowest `rank` up, each with this reason. Equals go oldest first.
    pub fn lowest_first(&self, reason: &str, rank: impl FnMut(&Waiter) -> f64) -> Vec<Turn> {
        let mut ranked = Vec::from_iter((0..).zip(self.waiters.iter().map(rank)));
        ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
        ranked.into_iter().map(|(waiter, _)| Turn { waiter, reason: reason.into() }).collect()
    }
}

impl Waiter {
    /// How long it may run once it has started.
    pub fn time_limit_ms(&self) -> Option<u64> {
        self.attributes.integer("time-limit-ms")?.try_into().ok()
    }
}

impl<T: Ordering> wit::Guest for Export<T> {
    fn order(situation: Situation) -> Result<Vec<Turn>> {
        T::order(&situation)
    }
}
