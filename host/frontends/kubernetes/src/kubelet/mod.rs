//! Speaks kubelet's device plugin and pod-resources protocols. It decides nothing.
//!
//! A *unit* is what kubelet counts and hands out: a device, or one replica of it.

mod checkpoint;
mod endpoint;
#[cfg(feature = "fake")]
pub mod fake;
mod pods;
mod protocol;
mod service;
mod socket;
mod watcher;

pub use checkpoint::{Allocation, allocations};
pub use endpoint::Endpoint;
pub use pods::{Holding, Report, report};
pub use protocol::{Call, Delivery, Passed, Question, Unit};
pub use socket::{Error, Instance, bind, connect, incoming, is_stopped};
