//! The lock that gives a state folder one daemon at a time.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::Error;
use crate::files::{require_folder_around, require_protected};
use crate::stamp::Identity;

const LOCK: &str = "lock";
/// A child that a killed daemon had just forked shares the lock until it runs its own program.
const LOCK_WAIT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Keeps other daemons out of the state folder until it is dropped, or its process dies.
pub struct StateLock {
    _file: File,
    folder: PathBuf,
    identity: Option<Identity>,
}

impl StateLock {
    /// Takes the lock again if its file has gone, and says whether it had.
    pub fn renew(&mut self) -> Result<bool, Error> {
        if Identity::of(&self.folder.join(LOCK)) == self.identity {
            return Ok(false);
        }
        require_folder_around(&self.folder)?;
        let help = "this daemon's lock was deleted; run only one daemon on this folder";
        *self = lock_within(&self.folder, help, Duration::ZERO)?;
        Ok(true)
    }
}

/// Locks a state folder. `help` tells the operator what to do if a daemon holds the lock.
pub fn lock_state(folder: &Path, help: &str) -> Result<StateLock, Error> {
    lock_within(folder, help, LOCK_WAIT)
}

fn lock_within(folder: &Path, help: &str, wait: Duration) -> Result<StateLock, Error> {
    fs::create_dir_all(folder).map_err(Error::file("create", folder))?;
    // Root signals the processes that the store names.
    if rustix::process::geteuid().is_root() {
        require_protected(folder)?;
    }
    let path = folder.join(LOCK);
    // Whoever can open it can lock it.
    let file = File::options().create(true).append(true).mode(0o600).open(&path);
    let file = file.map_err(Error::file("open", &path))?;
    let (began, mut locked) = (Instant::now(), file.try_lock());
    while matches!(locked, Err(TryLockError::WouldBlock)) && began.elapsed() < wait {
        std::thread::sleep(POLL_INTERVAL);
        locked = file.try_lock();
    }
    match locked {
        Ok(()) => {
            Ok(StateLock { _file: file, folder: folder.into(), identity: Identity::of(&path) })
        }
        Err(TryLockError::Error(cause)) => Err(Error::file("lock", &path)(cause)),
        Err(TryLockError::WouldBlock) => Err(Error::Unusable(format!(
            "another daemon is using the state folder {}\n  help: {help}",
            folder.display()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn lock_that_outlives_its_daemon_in_a_child_is_waited_for() {
        let folder = tempfile::tempdir().unwrap();
        let StateLock { _file: file, .. } = lock_state(folder.path(), "").unwrap();
        let mut child = Command::new("sleep").arg("0.2").stdout(file).spawn().unwrap();
        lock_state(folder.path(), "").unwrap();
        child.wait().unwrap();
    }
}
