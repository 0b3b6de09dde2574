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
//!         let devices = request.lowest(|candidate| std::cmp::Reverse(candidate.device));
//!         Ok(Choice { devices, reason: "they have the highest numbers".into() })
//!     }
//! }
//! ```
//!
//! A plugin that looks at hardware has [`sysfs`], [`pci`], [`hwmon`], [`files`], [`nvml`] and
//! [`programs`].
//! A policy has [`context`].
//! During a step it can change its devices through [`control`].
//! Every plugin has [`log`] and [`settings`]. A panic's message is shown to the operator.
//!
//! The macros export only on `wasm32`. Anywhere else the host is a [`fake`], so that a plugin's
//! tests run with plain `cargo test`.

pub mod admission;
mod baselines;
mod check;
pub mod context;
pub mod control;
mod device;
pub mod discovery;
#[cfg(not(target_arch = "wasm32"))]
pub mod fake;
mod fields;
pub mod files;
pub mod health;
pub mod hwmon;
pub mod kernel_log;
pub mod lease_clean_up;
pub mod log;
mod manifest;
mod memory;
pub mod mig;
pub mod ordering;
pub mod partitioning;
pub mod pci;
pub mod placement;
pub mod programs;
pub mod recovery;
pub mod settings;
pub mod sysfs;

#[doc(hidden)]
#[allow(unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod bindings;

/// What NVIDIA's management library last said.
pub mod nvml {
    pub use crate::bindings::imports::hostler::plugin::nvml::{
        Error, Failure, Gpu, Instance, Nvlink, Peer, Process, Snapshot,
    };
    pub use crate::host::nvml::latest;
}

#[cfg(target_arch = "wasm32")]
use bindings::imports::hostler::plugin as host;
pub use bindings::imports::hostler::plugin::types::{
    Attribute, Device, DeviceNode, Link, Scope, Topology, Value,
};
pub use device::Attributes;
#[cfg(not(target_arch = "wasm32"))]
use fake::imports as host;
pub use fields::Fields;
#[doc(hidden)]
pub use manifest::section_bytes;

/// An error is a sentence for the operator.
pub type Result<T> = std::result::Result<T, String>;
