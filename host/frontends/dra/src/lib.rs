//! The driver for Kubernetes Dynamic Resource Allocation. It publishes Kubernetes' devices as
//! ResourceSlices, the scheduler chooses among them, and kubelet has each claim prepared as a lease.

mod api;
mod catalog;
mod claims;
mod driver;
mod front_end;
pub mod kubelet;
pub mod names;
mod quantity;
mod shares;
mod slices;

pub use front_end::Dra;
