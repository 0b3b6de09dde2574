//! The hidden folder `.versions` in the plugin folder, which holds each plugin's history and the
//! files of its versions. It is not in the daemon's state, so that it works without a daemon.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use hostler_sandbox::Source;

use super::history::{History, Version};
use super::installation::bundled;
use crate::atomic_write::replace;
use crate::output::note;

const FOLDER: &str = ".versions";
const HISTORY: &str = "history.json";
const LEFT: &str = "rolled-back.wasm";

/// One plugin's part of the folder.
pub struct Archive {
    name: String,
    folder: PathBuf,
    /// One lock serves all plugins, because their commands all edit the same configuration.
    _lock: File,
}

impl Archive {
    pub fn exists(plugins: &Path, name: &str) -> bool {
        plugins.join(FOLDER).join(name).join(HISTORY).exists()
    }

    /// Waits until no other command is changing a plugin.
    pub fn lock(plugins: &Path, name: &str) -> anyhow::Result<Self> {
        let all = plugins.join(FOLDER);
        let lock = || -> io::Result<File> {
            DirBuilder::new().recursive(true).mode(0o755).create(plugins)?;
            DirBuilder::new().recursive(true).mode(0o700).create(&all)?;
            let path = all.join(".lock");
            let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                note("waiting for another command that is changing a plugin");
            }
            file.lock().map(|()| file)
        };
        let _lock = lock().with_context(|| format!("cannot write to {}", all.display()))?;
        Ok(Self { name: name.into(), folder: all.join(name), _lock })
    }

    pub fn history(&self) -> anyhow::Result<History> {
        let file = self.folder.join(HISTORY);
        match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(History::default()),
            read => {
                let bytes = read.with_context(|| format!("cannot read {}", file.display()))?;
                serde_json::from_slice(&bytes).map_err(|error| {
                    let help = "delete it; the plugin's earlier versions are then forgotten";
                    anyhow::anyhow!("{} is damaged: {error}\n  help: {help}", file.display())
                })
            }
        }
    }

    /// Saves the history, and deletes the versions that it no longer lists.
    pub fn save(&self, history: &History) -> anyhow::Result<()> {
        replace(&self.folder.join(HISTORY), &serde_json::to_vec_pretty(history)?)?;
        // After a power cut, the old version must be here if the new one is in its place.
        let synced = File::open(&self.folder).and_then(|folder| folder.sync_all());
        synced.with_context(|| format!("cannot write to {}", self.folder.display()))?;
        let mut wanted = Vec::from_iter(history.digests().map(|digest| self.path_of(digest)));
        wanted.extend([HISTORY, LEFT].map(|name| self.folder.join(name)));
        for entry in fs::read_dir(&self.folder)?.flatten() {
            if !wanted.contains(&entry.path()) {
                // What cannot be deleted only takes up room.
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    pub fn keep(&self, source: &Source) -> anyhow::Result<()> {
        if source.is_bundled() {
            return Ok(());
        }
        replace(&self.path_of(source.digest()), source.bytes())
    }

    /// Keeps the file that a rollback replaces, and returns where.
    pub fn keep_replaced(&self, bytes: &[u8]) -> anyhow::Result<PathBuf> {
        let file = self.folder.join(LEFT);
        replace(&file, bytes).map(|()| file)
    }

    pub fn read(&self, version: &Version) -> anyhow::Result<Source> {
        let Some(digest) = &version.digest else {
            return bundled(&self.name).context("its last version is no longer bundled");
        };
        let file = self.path_of(digest);
        let changed = || format!("the copy of its last version, {}, is damaged", file.display());
        let source = Source::read(&file).with_context(changed)?;
        ensure!(version.is(&source) && source.manifest().name == self.name, changed());
        Ok(source)
    }

    pub fn delete(&self) -> anyhow::Result<()> {
        match fs::remove_dir_all(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", self.folder.display())),
        }
    }

    fn path_of(&self, digest: &str) -> PathBuf {
        self.folder.join(format!("{digest}.wasm"))
    }
}
