//! Hostler's API: JSON over HTTP on a Unix socket. `docs/api.md` describes the routes.

mod activity;
mod asking;
mod care;
mod client;
mod config;
mod containers;
mod fence;
pub mod paths;
mod queues;
mod timestamp;
mod types;
mod usage;
mod watching;
mod yarn;

pub use activity::*;
pub use asking::*;
pub use care::*;
pub use client::{Client, Error};
pub use config::*;
pub use containers::*;
pub use fence::*;
pub use queues::*;
use timestamp::Timestamp;
pub use types::*;
pub use usage::*;
pub use watching::*;
pub use yarn::*;
