//! Write Hostler plugins in Rust.
//!
//! A plugin is a [`manifest!`], and for each interface one trait and one macro. This is a whole
//! placement policy:
//!
//! ```
//! use hostler_sdk::placement::{Choice, Placement, Request};
//! use hostler_sdk::{Result, Topology};
//!
//! hostler_sdk::manifest!(
//!     r#"
//!     name = "highest"
//!     version = "1.0.0"
//!     "#
//! );
//! hostler_sdk::export_placement!(Highest);
//!
//! struct Highest;
//!
//! impl Placement for Highest {
//!     fn new(_: Topology) -> Self {
//!         Highest
//!     }
//!
//!     fn place(&mut self, request: &Request) -> Result<Choice> {
//!         let mut devices = Vec::new();
//!         for demand in &request.demands {
//!             let free = demand.candidates.iter().rev().map(|candidate| candidate.device);
//!             let others = free.filter(|device| !demand.required.contains(device));
//!             let all = demand.required.iter().copied().chain(others);
//!             devices.extend(all.take(demand.count as usize));
//!         }
//!         Ok(Choice { devices, reason: "they have the highest numbers".into() })
//!     }
//! }
//! ```
//!
//! The macros export only on `wasm32`, so a plugin's logic can be tested natively. The host's
//! imports ([`files`], [`pci`], [`nvml`], [`log`], [`settings`]) panic there.

mod device;
pub mod discovery;
pub mod files;
pub mod health;
mod manifest;
pub mod ordering;
pub mod pci;
pub mod placement;

#[doc(hidden)]
#[allow(unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod bindings;

pub use bindings::imports::hostler::plugin::types::{
    Attribute, Device, DeviceNode, Link, Scope, Topology, Value,
};
pub use bindings::imports::hostler::plugin::{log, nvml, settings};
pub use device::Attributes;
#[doc(hidden)]
pub use manifest::section_bytes;

/// An error is a sentence for the operator.
pub type Result<T> = std::result::Result<T, String>;
