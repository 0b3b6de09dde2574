//! Simulated hardware: a sysfs tree, NVML's answers, vendor programs, a kernel log, and stand-ins
//! for device nodes.
//!
//! A [`Node`] is what the operator asked for. Building it in a folder gives a [`Simulation`].

#![forbid(unsafe_code)]

mod anonymous;
mod built_in;
mod error;
mod instinct;
mod machine;
mod matrix;
mod node;
pub mod recording;
mod simulation;
mod stand_in;
mod sysfs;
#[cfg(test)]
mod tests;
mod tree;
mod wiring;

pub use anonymous::{DRIVER_LOG_TAGS, Identity, Replaced};
pub use error::Error;
pub use matrix::Matrix;
pub use node::Node;
pub use simulation::{Load, NvmlFault, Simulation};
