//! The node's plugins. They can be loaded and unloaded at any time without affecting a lease.
//!
//! The [`PluginValidator`] decides what runs for each file, and the [`PluginRegistry`] lists that.

mod checkers;
mod discovery;
pub mod folder;
mod history;
mod inline;
pub(crate) mod locations;
mod policies;
mod programs;
mod registry;
mod trial;
mod validator;

pub(crate) use checkers::{CheckRequests, Checkers};
pub(crate) use discovery::{DiscoveryWorkers, Report};
pub(crate) use history::PluginHistory;
pub use hostler_sandbox::{DriverFile, Mount};
pub use inline::InlinePlugins;
pub(crate) use inline::ReportPolicies;
pub use policies::{Fallbacks, Policies};
pub use programs::ProgramSearch;
pub(crate) use registry::Stamps;
pub use registry::{Entry, Origin, PluginRegistry};
pub(crate) use validator::{PluginValidator, Validation, ValidationContext, write_fallback};

/// The subfolder of the state folder that holds a fallback copy of each plugin file.
pub const FALLBACK_FOLDER: &str = "plugins";
