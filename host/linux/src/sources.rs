//! Tells whether the files and folders that a result was read from have changed since.
//!
//! They are polled, because notifications miss a mount, and a change on a network file system.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// Two changes within one tick of a file system's clock get the same time.
const LONGEST_TICK: Duration = Duration::from_millis(50);
/// The same, where times are whole seconds.
const LONGEST_COARSE_TICK: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Sources {
    /// `None` if a change might not show.
    versions: HashMap<PathBuf, Option<Version>>,
    /// Set if a read failed for a reason that may pass, such as a lack of descriptors.
    is_incomplete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Version {
    Absent,
    /// A folder changes whenever a name in it is added, removed or replaced.
    Present {
        device: u64,
        inode: u64,
        changed: Duration,
    },
}

impl Sources {
    /// Call it before reading, so that a change during the read counts.
    pub fn note(&mut self, path: &Path) {
        if !self.versions.contains_key(path) {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            self.versions.insert(path.into(), Version::of(path).filter(|it| it.is_settled(now)));
        }
    }

    pub fn note_failure(&mut self, error: &io::Error) {
        self.is_incomplete |=
            !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    }

    pub fn are_unchanged(&self) -> bool {
        let mut versions = self.versions.iter();
        !self.is_incomplete
            && versions.all(|(path, noted)| noted.is_some() && *noted == Version::of(path))
    }
}

impl Version {
    fn of(path: &Path) -> Option<Self> {
        let file = match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Some(Self::Absent),
            file => file.ok()?,
        };
        let changed =
            Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?);
        Some(Self::Present { device: file.dev(), inode: file.ino(), changed })
    }

    /// Whether any change after `now` would give another version.
    fn is_settled(&self, now: Duration) -> bool {
        let Self::Present { changed, .. } = *self else { return true };
        let tick = if changed.subsec_nanos() == 0 { LONGEST_COARSE_TICK } else { LONGEST_TICK };
        now.saturating_sub(changed) > tick
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn result_is_not_kept_if_a_read_failed_for_a_reason_that_may_pass() {
        let mut sources = Sources::default();
        sources.note_failure(&ErrorKind::NotFound.into());
        assert!(sources.are_unchanged());
        sources.note_failure(&rustix::io::Errno::MFILE.into());
        assert!(!sources.are_unchanged());
    }

    #[test]
    fn file_is_not_trusted_while_a_second_change_could_get_the_same_time() {
        let is_settled = |changed, now| {
            let changed = Duration::from_millis(changed);
            Version::Present { device: 1, inode: 1, changed }.is_settled(Duration::from_millis(now))
        };
        assert!(!is_settled(5_001, 5_004) && is_settled(5_001, 5_100));
        assert!(!is_settled(5_000, 5_900) && is_settled(5_000, 7_100));
        assert!(!is_settled(9_001, 5_000));
    }
}
