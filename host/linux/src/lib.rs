//! Everything that Hostler asks of the kernel and of NVIDIA's library.

pub mod boot;
mod bpf;
mod cgroup;
mod container;
mod driver_root;
mod error;
mod family;
mod fence;
#[cfg(test)]
mod fuzzing;
pub mod holders;
mod isolation;
mod job;
pub mod kernel_log;
pub mod nvml;
mod process;
pub mod program;
mod rules;
mod strays;
pub mod terminal;
mod unwritten;

pub use bpf::Denial;
mod whereabouts;

pub use cgroup::Version;
pub use driver_root::{DriverRoot, FileKind};
pub use error::{Error, Result};
pub use family::{MARK, variable_of};
pub use fence::Fence;
pub use isolation::{Caller, Feature, Isolator};
pub use job::{CgroupRecord, Job, JobRecord};
pub use process::{Description, Life, Process, ProcessId, arguments_of, describe, life, parent_of};
pub use strays::Stray;
pub use unwritten::Unwritten;
pub use whereabouts::{Whereabouts, mounted_versions, whereabouts};
