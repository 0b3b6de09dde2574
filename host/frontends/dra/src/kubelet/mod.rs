//! Speaks kubelet's protocols for a DRA driver, and reads its record of claims. It decides nothing.

mod authority;
mod checkpoint;
#[cfg(feature = "fake")]
pub mod fake;
mod protocol;
mod server;

pub use checkpoint::{Checkpoint, checkpoint};
pub use protocol::{Call, ClaimName, DeviceHealth, Prepared, PreparedDevice};
pub use server::Server;
