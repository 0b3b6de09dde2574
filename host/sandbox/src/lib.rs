//! Runs plugins within their grants and limits.
//!
//! A [`Source`] is read without running anything; [`Sandbox::load`] checks its grant and compiles
//! it into a [`Plugin`], which makes an instance for each kind of call. Three places hold the
//! rules: `grant` says what a plugin may touch, `instance` applies every limit to every call, and
//! `answers` checks what comes back.

mod actions;
mod admission;
mod answers;
mod compile;
mod config;
mod discovery;
mod error;
mod foreign_imports;
mod grant;
mod hardware;
mod health;
mod imports;
mod instance;
mod limits;
mod manifest;
mod missing_programs;
mod nesting;
mod ordering;
mod partitioning;
mod pattern;
mod placement;
mod plugin;
mod privilege;
mod recovery;
mod shortage;
mod signatures;
mod source;
mod status;
#[cfg(test)]
mod tests;
mod text;
mod ticker;
mod wit;

pub use actions::{ActionLog, Ioctl, Writable};
pub use admission::Admitter;
pub use answers::{DriverFile, LEASE_FOLDER, Mount, Needs, Omissions, ResetPlan, WARNING};
pub use compile::{Compiler, compile_worker};
pub use config::{PluginConfig, ProgramConfig};
pub use discovery::{Discoverer, Environment, ProcessLister};
pub use error::{CallError, CompileError, Fault, LoadError, SandboxError, Violation, is_transient};
pub use hardware::{Control, Hardware, Observation, Observer, StandIn, Tools};
pub use health::HealthChecker;
pub use limits::{LimitExceeded, Limits};
pub use manifest::{Capabilities, Manifest};
pub use missing_programs::MissingProgram;
pub use nesting::{MAX_NESTING, too_deep_at};
pub use ordering::Orderer;
pub use partitioning::Partitioner;
pub use pattern::Pattern;
pub use placement::Policy;
pub use plugin::{Plugin, Sandbox};
pub use recovery::Resetter;
pub use source::{Interface, Source};
pub use status::{CallStats, PluginStatus};

/// The components that ship inside the binary, by name. `cargo xtask plugins` rebuilds them.
pub static BUNDLED: &[(&str, &[u8])] = &[
    ("nvidia", include_bytes!("../../../plugins/dist/nvidia.wasm")),
    ("amd", include_bytes!("../../../plugins/dist/amd.wasm")),
    ("nec-ve", include_bytes!("../../../plugins/dist/nec-ve.wasm")),
    ("fpga", include_bytes!("../../../plugins/dist/fpga.wasm")),
    ("rdma", include_bytes!("../../../plugins/dist/rdma.wasm")),
    ("generic", include_bytes!("../../../plugins/dist/generic.wasm")),
    ("pcie", include_bytes!("../../../plugins/dist/pcie.wasm")),
    ("fifo", include_bytes!("../../../plugins/dist/fifo.wasm")),
    ("fair-share", include_bytes!("../../../plugins/dist/fair-share.wasm")),
    ("spread", include_bytes!("../../../plugins/dist/spread.wasm")),
    ("topology", include_bytes!("../../../plugins/dist/topology.wasm")),
];
