//! Slurm: its `gres.conf`, a lease for each of its jobs, and the drain of its node.
//!
//! Slurm chooses a job's devices and confines the job, so the leases are external. It tells a
//! prolog only about the generic resource `gpu`, so every device is one, and has a type.

mod commands;
mod config;
mod cores;
mod drain;
mod edition;
mod front_end;
#[cfg(test)]
mod fuzzing;
mod gres_conf;
mod hostlist;
mod jobs;
mod layout;
mod leases;
mod numbering;
mod setup;
mod watch;

pub use commands::Commands;
pub use config::{Config, MANAGER};
pub use front_end::Slurm;
pub use gres_conf::{HEADER, is_ours};
