//! One front end's files in a folder of specs, which vendors' tools write to as well.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use hostler_api::Problem;
use hostler_engine::files::{is_protected, replace_file};

/// Runtimes read only files that end in `.json` or `.yaml`.
const EXTENSION: &str = ".json";

pub struct Folder {
    front_end: &'static str,
    table: &'static str,
    pub path: PathBuf,
    /// Keeps a second daemon, such as a simulation, from taking this one's specs for its own.
    lock: Option<File>,
    simulated: bool,
}

impl Folder {
    pub fn new(
        front_end: &'static str,
        table: &'static str,
        path: PathBuf,
        simulated: bool,
    ) -> Self {
        Self { front_end, table, path, lock: None, simulated }
    }

    /// Replaces a spec atomically, unless its text is unchanged.
    pub fn put(&mut self, name: &str, text: &str, mode: u32) -> Result<(), Problem> {
        let file = self.path.join(format!("{}{name}{EXTENSION}", self.prefix()));

        let put = self.acquire_lock().and_then(|()| replace_file(&file, text.as_bytes(), mode));
        put.map_err(|error| self.problem(&error))
    }

    /// Removes our other files.
    pub fn keep_only(&mut self, names: &BTreeSet<&str>) -> Result<(), Problem> {
        self.remove_others(names).map_err(|error| self.problem(&error))
    }

    /// Removes all of our files, unless another daemon has taken the folder over.
    pub fn remove_all(&mut self) -> Result<(), Problem> {
        if !self.path.is_dir() {
            return Ok(());
        }
        match self.remove_others(&BTreeSet::new()).and_then(|()| remove(&self.lock_file())) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(Problem::of_containers(
                format!("containers may find old CDI specs in {}: {error}", self.path.display()),
                format!("remove {}* there", self.prefix()),
            )),
            _ => Ok(()),
        }
    }

    fn remove_others(&mut self, kept: &BTreeSet<&str>) -> io::Result<()> {
        self.acquire_lock()?;
        let prefix = self.prefix();
        for entry in fs::read_dir(&self.path)? {
            let file = entry?.file_name();
            let text = file.to_str().unwrap_or_default();
            let spec = text.strip_prefix(&prefix).and_then(|it| it.strip_suffix(EXTENSION));
            // A daemon that is killed while it writes leaves a temporary file.
            let is_temporary = text.starts_with(&format!(".{prefix}")) && text.contains(EXTENSION);
            if is_temporary || spec.is_some_and(|name| !kept.contains(name)) {
                remove(&self.path.join(file))?;
            }
        }
        Ok(())
    }

    fn acquire_lock(&mut self) -> io::Result<()> {
        if self.lock.is_some() && self.lock_file().exists() {
            return Ok(());
        }
        self.lock = None;
        fs::create_dir_all(&self.path)?;
        if !is_protected(&self.path.metadata()?) {
            let why = "others can write to it, and a spec names programs that runtimes run as root";
            return Err(io::Error::new(ErrorKind::PermissionDenied, why));
        }
        let taken =
            || io::Error::new(ErrorKind::WouldBlock, "another daemon keeps its specs there");
        // This is checked before locking, so that a restarting real daemon never finds the lock
        // held.
        if self.simulated && self.lock_file().metadata().is_ok_and(|lock| lock.len() > 0) {
            return Err(taken());
        }
        // The file is private, because whoever can open it can lock it.
        let mut lock =
            File::options().append(true).create(true).mode(0o600).open(self.lock_file())?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => taken(),
            TryLockError::Error(error) => error,
        })?;
        if !self.simulated && lock.metadata()?.len() == 0 {
            lock.write_all(b"These specs are of real devices.\n")?;
        }
        self.lock = Some(lock);
        Ok(())
    }

    fn prefix(&self) -> String {
        format!("hostler-{}.", self.front_end)
    }

    fn lock_file(&self) -> PathBuf {
        self.path.join(format!(".{}lock", self.prefix()))
    }

    fn problem(&self, error: &io::Error) -> Problem {
        let (table, folder) = (self.table, self.path.display());
        Problem::of_containers(
            format!("containers have no current CDI specs in {folder}: {error}"),
            format!(
                "let this daemon write there, or set {table}.spec-dir to another folder that the runtime reads"
            ),
        )
    }
}

fn remove(file: &Path) -> io::Result<()> {
    fs::remove_file(file).or_else(|e| if e.kind() == ErrorKind::NotFound { Ok(()) } else { Err(e) })
}
