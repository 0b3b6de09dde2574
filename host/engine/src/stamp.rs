//! Tells when a file has changed.
//!
//! Files are polled. Notifications would miss a link that is repointed above or below one, which
//! is how Kubernetes and most deployment tools swap files.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Changes whenever a file's content, owner or mode does, or a link to it leads elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stamp(u64);

impl Stamp {
    /// `None` if nothing is there.
    pub fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        let changed = (file.ctime(), file.ctime_nsec());
        Some(Self::combined(&(file.dev(), file.ino(), file.size(), changed)))
    }

    /// Changes whenever one of `parts` does, such as the names and stamps of several files.
    pub fn combined(parts: &impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        parts.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Which file a path leads to. It is unique for as long as that file is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity(u64, u64);

impl Identity {
    /// `None` if nothing is there.
    pub fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().map(|file| Self(file.dev(), file.ino()))
    }
}
