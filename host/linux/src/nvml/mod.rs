//! NVIDIA's management library, isolated in a worker process.
//!
//! The daemon holds a [`Worker`], whose process runs [`serve`]. Each request and each message
//! between them is one line of JSON.

mod answer;
mod callers;
mod describe;
mod driver;
mod events;
mod fabric_manager;
mod instances;
mod library;
mod links;
mod memory_limits;
pub mod mig;
mod probe;
mod process;
mod raw;
mod readings;
mod serve;
mod snapshot;
#[cfg(test)]
mod tests;
mod usage;
mod worker;

pub(crate) use driver::LIBRARY;
pub use memory_limits::{LimitAction, LimitAnswer, LimitCall, limit_controller};
pub use serve::serve;
pub use snapshot::{
    Event, Failure, Fault, Gpu, GpuProcess, Instance, NvLink, Peer, Snapshot, Unavailable,
};
pub use worker::Worker;

/// NVIDIA's system services that keep GPUs open without being anybody's job.
///
/// These are the names of their executables; `/proc/PID/comm` cuts them to 15 bytes. The MPS
/// server is left out, because it computes for its clients.
pub const DRIVER_SERVICES: &[&str] = &[
    "nvidia-persistenced",
    "nv-fabricmanager",
    "nv-hostengine",
    "nvidia-imex",
    "nvidia-powerd",
    "nvidia-gridd",
    "nvidia-topologyd",
    "nvidia-vgpud",
    "nvidia-vgpu-mgr",
];

/// The accounts that packages make for those services. `nvpd` is Debian's for persistence.
pub const DRIVER_ACCOUNTS: &[&str] = &["nvidia-persistenced", "nvpd", "nvidia-dcgm"];

/// How long the driver may take to start. Without persistence mode it must first initialise every
/// GPU, which takes half a minute on some large nodes.
const START_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(300);

#[derive(serde::Serialize, serde::Deserialize)]
enum Request {
    Snapshot,
    /// Its answer has the same number, and may come before or after a snapshot.
    Limit(u64, LimitCall),
    /// The same. As a process's first request it is finished before any other begins.
    Mig(u64, mig::Call),
}

type Answer = Result<Snapshot, Unavailable>;

/// What the worker process sends to the daemon.
#[derive(serde::Serialize, serde::Deserialize)]
enum Message {
    Answer(Answer),
    /// In place of an answer: the library's file has been replaced, so ask a new process.
    Outdated,
    Event(Event),
    Limit(u64, LimitAnswer),
    Mig(u64, mig::Answer),
}
