//! Hostler's API: JSON over HTTP on a Unix socket. `docs/reference/api.md` describes the routes.
//!
//! A request with an unknown field is refused. A response may gain fields.

mod backlog;
mod client;
mod compat;
mod containers;
mod devices;
mod events;
mod fence;
mod front_ends;
mod jobs;
mod leases;
mod maintenance;
mod overview;
mod partitions;
pub mod paths;
mod plugins;
mod queues;
mod requests;
mod resets;
mod runners;
mod simulation;
mod slurm;
mod status;
mod usage;
mod yarn;

pub use backlog::*;
pub use client::{Client, Download, Error};
pub use containers::*;
pub use devices::*;
pub use events::*;
pub use fence::*;
pub use front_ends::*;
pub use hostler_core::{
    Blocker, Code, DeviceUse, Drain, EventDetails, FenceMode, Idle, Maintenance, MaintenanceWindow,
    Obstacle, Occupant, Refusal, RequestSpec, UsageBy, UsageRow,
};
pub use jobs::*;
pub use leases::*;
pub use maintenance::*;
pub use overview::*;
pub use partitions::*;
pub use plugins::*;
pub use queues::*;
pub use requests::*;
pub use resets::*;
pub use runners::*;
pub use simulation::*;
pub use slurm::*;
pub use status::*;
pub use usage::*;
pub use yarn::*;
