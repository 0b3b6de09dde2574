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
pub mod signing;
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
    ("intel", include_bytes!("../../../plugins/dist/intel.wasm")),
    ("vfio", include_bytes!("../../../plugins/dist/vfio.wasm")),
    ("gaudi", include_bytes!("../../../plugins/dist/gaudi.wasm")),
    ("accel", include_bytes!("../../../plugins/dist/accel.wasm")),
    ("tenstorrent", include_bytes!("../../../plugins/dist/tenstorrent.wasm")),
    ("neuron", include_bytes!("../../../plugins/dist/neuron.wasm")),
    ("pcie", include_bytes!("../../../plugins/dist/pcie.wasm")),
    ("fifo", include_bytes!("../../../plugins/dist/fifo.wasm")),
    ("fair-share", include_bytes!("../../../plugins/dist/fair-share.wasm")),
    ("spread", include_bytes!("../../../plugins/dist/spread.wasm")),
    ("topology", include_bytes!("../../../plugins/dist/topology.wasm")),
];

pub fn bundled(name: &str) -> Option<&'static [u8]> {
    BUNDLED.iter().find(|(bundled, _)| *bundled == name).map(|(_, bytes)| *bytes)
}

/// The bundled plugins of the first release. A file needs `replace-bundled` to take one's name.
const RESERVED: [&str; 11] = [
    "nvidia",
    "amd",
    "nec-ve",
    "fpga",
    "rdma",
    "generic",
    "pcie",
    "fifo",
    "fair-share",
    "spread",
    "topology",
];

pub fn is_reserved(name: &str) -> bool {
    RESERVED.contains(&name)
}

/// Whether the bundled plugin of this name leaves its name and its devices to the operator's own
/// plugins and settings. Those may be older than it, and an upgrade must take nothing from them.
pub fn gives_way(name: &str) -> bool {
    !is_reserved(name) && BUNDLED.iter().any(|(bundled, _)| *bundled == name)
}
