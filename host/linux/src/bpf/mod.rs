//! The device filter of cgroup v2: programs on cgroups, and the one set that they consult.
//!
//! All of it outlives the daemon. The set and the programs carry the store's token in their
//! names, which is how a restarted daemon finds its own and leaves everybody else's alone.

mod access;
mod code;
mod denials;
mod fence;
mod filter;
mod inherited;
mod key;
mod program;
mod sys;

pub use access::Access;
pub(crate) use access::Aliases;
pub use denials::Denial;
pub(crate) use denials::Denials;
pub(crate) use fence::FenceProgram;
pub(crate) use filter::{Filter, Role, confines, deny, deny_beside, fence_lifter};
pub(crate) use key::PODS;
pub(crate) use program::Helpers;
