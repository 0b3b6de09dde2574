//! The node's state, as the API shows it.
//!
//! A view that grows with the queue is made in two steps. Its function copies what it needs under
//! the engine's lock, and returns a closure that builds the answer without the lock.

mod devices;
mod estimates;
mod fence;
mod isolation;
mod leases;
mod overview;
mod plugins;
mod queues;
mod report;
mod resets;
mod status;

pub use devices::{booked, card, devices, states};
pub use estimates::{add_estimate, shown as shown_estimate};
pub use fence::fence;
pub use leases::{baseline, lease};
pub use overview::{overview, submissions_of, topology, waiters};
pub use plugins::plugins;
pub use queues::queues;
pub use report::{Report, leases};
pub use resets::reset;
pub use status::status;
