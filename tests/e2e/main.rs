//! The real binary on the real kernel. One test binary, since linking wasmtime is slow.

#![allow(clippy::unwrap_used)]

mod api;
mod authoring;
mod bad_input;
mod capture;
mod demo;
mod endings;
mod fence;
mod isolation;
mod nvml;
mod operating;
mod overload;
mod plugins;
mod programs;
mod queue;
mod recovery;
mod rig;
mod sandbox;
mod trying;
