//! Tells when a file has changed.
//!
//! Files are polled. Notifications would miss a link that is repointed above or below one, which
//! is how Kubernetes and most deployment tools swap files.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};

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
        // Once a file's times have been asked for, the kernel must update them at the next write.
        let file = statx(CWD, path, AtFlags::empty(), StatxFlags::INO).ok()?;
        Some(Self(makedev(file.stx_dev_major, file.stx_dev_minor), file.stx_ino))
    }
}
