//! The engine runs core's state machine against the store, the kernel and the plugins.
//!
//! One thread answers requests and changes the [`NodeState`]. Slow work, such as discovery, calling
//! the driver or searching `/proc`, runs on other threads. The daemon and the front ends use the
//! engine through [`Engine`].

pub mod accounts;
pub mod admission;
pub mod backup;
mod check_pause;
pub mod clock;
pub mod counters;
mod device_events;
mod devices;
mod durability;
mod engine;
pub mod error;
mod executor;
pub mod files;
pub mod hardware;
mod holder_search;
pub mod isolation;
mod journal;
mod lease_folders;
mod lease_notes;
pub mod maintenance;
pub mod memory_caps;
mod notice;
mod outage;
pub mod partitioning;
mod placement;
pub mod plugin_variables;
pub mod plugins;
pub mod polling;
mod preparations;
mod processes;
pub mod reporter;
pub mod reservations;
pub mod resets;
pub mod runtime;
pub mod settings;
pub mod stamp;
mod start;
mod state;
pub mod state_dir;
mod steps;
pub mod store;
mod tasks;
pub mod throttle;
mod usage;
mod wakers;

pub use devices::PauseCause;
pub use engine::Engine;
pub use error::{Error, InvalidSetting, SettingWarning};
pub use processes::ends;
pub use processes::stderr::{STDERR_WORKER, stderr_worker};
pub use start::{Setup, Tasks, open};
pub use state::{NodeState, Snapshot, Splittable};
pub use steps::prepare;
pub use tasks::stopped_waiters::recheck_stopped_waiter;
