//! The node's state, as the API shows it.

mod devices;
mod estimates;
mod fence;
mod isolation;
mod leases;
mod overview;
mod plugins;
mod queues;
mod resets;
mod status;

pub use devices::{booked, card, devices, states};
pub use estimates::{add_estimate, add_estimates, current as estimates, shown as shown_estimate};
pub use fence::fence;
pub use leases::{baseline, lease, leases, without_estimates};
pub use overview::{overview, topology, waiters};
pub use plugins::plugins;
pub use queues::queues;
pub use resets::reset;
pub use status::status;
