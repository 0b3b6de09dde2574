//! The real binary on the real kernel. One test binary, since linking wasmtime is slow.

#![allow(clippy::unwrap_used)]

mod activity;
mod api;
mod authoring;
mod bad_input;
mod capture;
mod cdi;
mod containers;
mod damage;
mod demo;
mod doctor;
mod endings;
mod fence;
mod fpga;
mod generic;
mod health;
mod isolation;
mod kubernetes;
mod manual;
mod metrics;
mod nvidia;
mod nvml;
mod openapi;
mod operating;
mod orders;
mod overload;
mod plugins;
mod port;
mod programs;
mod queue;
mod queues;
mod recovery;
mod released;
mod reload;
mod replay;
mod reserve;
mod rig;
mod sandbox;
mod selecting;
mod sharing;
mod status;
mod trying;
mod usage;
mod vendors;
mod yarn;
