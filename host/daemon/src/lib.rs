//! The daemon: it reads the configuration, wires the front ends to the engine, and serves the API,
//! the metrics and the web page.

mod config;
mod daemon;
mod front_ends;
#[cfg(test)]
mod fuzzing;
mod http;
mod jobs;
mod memory;
mod metrics;
mod notify;
mod own_files;
mod recent_estimates;
mod reload;
mod socket;
mod start;
mod usage;
mod utilisation;
mod views;
mod workbench;

pub use config::{ConfigFiles, Drafts, Options, Place, Review, paths, review};
pub use http::simulated_fault;
pub use start::run;
pub use workbench::Workbench;
