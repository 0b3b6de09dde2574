//! What a container needs for its devices, and the CDI specs by which runtimes learn that.
//!
//! A front end says which specs it wants, as a [`SpecSource`]. Its [`SpecWriter`] fills them in from
//! the node's files as they are now, and keeps them on the disk.

mod drafts;
mod edits;
mod folder;
mod hooks;
mod spec;
mod writer;

pub use drafts::{Draft, Entry, LEASE, POD_DEVICE, device_entries, name_of};
pub use edits::{ContainerEdits, Finder, Needs, Passed, by_plugin, container_edits};
pub use hooks::Hooks;
pub use spec::qualified;
pub use writer::{SpecSource, SpecWriter};
