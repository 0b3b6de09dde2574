//! The Kubernetes device plugin. kubelet decides which pod gets which of Kubernetes' devices, and
//! the ledger follows it with external leases.

mod allocation;
mod catalog;
mod config;
mod confining;
mod delivery;
pub mod kubelet;
mod labels;
pub mod leases;
mod offering;
mod plugin;
mod pods;
mod preference;
mod serve;
mod specs;
mod starting;
mod unlisted;

pub use config::{Api, Config, MANAGER, is_node_name};
pub use confining::confine_pod;
pub use plugin::DevicePlugin;
pub use serve::start;
pub use specs::pods_only;
