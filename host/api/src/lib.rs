//! Hostler's API: JSON over HTTP on a Unix socket. `docs/api.md` describes the routes.

mod activity;
mod care;
mod client;
mod config;
pub mod paths;
mod types;

pub use activity::*;
pub use care::*;
pub use client::{Client, Error};
pub use config::*;
pub use types::*;
