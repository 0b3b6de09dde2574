//! Chooses which devices a request gets.

use std::any::Any;
use std::cell::RefCell;

use crate::bindings::Export;
use crate::bindings::placement::exports::hostler::plugin::placement as wit;
use crate::{Result, Topology};

pub use wit::{Candidate, Choice, Demand, Request};

/// Devices are named by their position in the topology.
pub trait Placement: 'static {
    /// Runs again whenever the node changes. Do slow work here.
    fn new(topology: Topology) -> Self;

    /// After an error, or a choice that does not meet the demands, the host chooses by itself.
    fn place(&mut self, request: &Request) -> Result<Choice>;
}

/// Exports a type that implements [`Placement`].
#[macro_export]
macro_rules! export_placement {
    ($plugin:ty) => {
        $crate::__export!(placement, $plugin);
    };
}

impl Request {
    /// Meets every demand with the candidates that have the lowest `rank`. Required devices come
    /// before all others, and those of last resort after them. Equals keep the host's order.
    pub fn lowest<K: Ord>(&self, mut rank: impl FnMut(&Candidate) -> K) -> Vec<u32> {
        let mut devices = Vec::new();
        for demand in &self.demands {
            let mut candidates = demand.candidates.clone();
            candidates
                .sort_by_key(|c| (!demand.required.contains(&c.device), c.last_resort, rank(c)));
            devices.extend(candidates.iter().take(demand.count as usize).map(|c| c.device));
        }
        devices
    }
}

thread_local! {
    // A static cannot be generic, and a component exports only one policy.
    static POLICY: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

impl<T: Placement> wit::Guest for Export<T> {
    fn set_topology(topology: Topology) {
        // The old one goes first, so that both never count against the memory limit.
        POLICY.set(None);
        POLICY.set(Some(Box::new(T::new(topology))));
    }

    fn place(request: Request) -> Result<Choice> {
        POLICY.with_borrow_mut(|policy| {
            let policy = policy.as_mut().and_then(|policy| policy.downcast_mut::<T>());
            policy.ok_or("the host has not sent a topology")?.place(&request)
        })
    }
}
