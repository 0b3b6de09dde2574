//! The real binary on the real kernel. One test binary, since linking wasmtime is slow.

#![allow(clippy::unwrap_used)]

mod api;
mod bad_input;
mod demo;
mod endings;
mod fence;
mod isolation;
mod nvml;
mod plugins;
mod queue;
mod recovery;
mod rig;
