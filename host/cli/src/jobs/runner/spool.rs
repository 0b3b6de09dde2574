//! A runner's folder, in which each submission waits as a file that only its user can read.
//!
//! The runner takes the command from this file. The daemon gets a copy of the command line to show,
//! and never gets the environment.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hostler_api::LaunchExit;
use hostler_api::paths::DefaultPaths;
use serde::{Deserialize, Serialize};

use super::place::Place;
use super::sandbox::{self, Sandbox};
use super::settings::{Fixed, Settings};
use crate::jobs::notify::Notifier;

/// Tells a `hostler submit` inside a submitted job which runner to use.
pub const RUNNER_VARIABLE: &str = "HOSTLER_RUNNER";
/// A shell takes a word that begins with one of these for an operator, and not for an argument.
const OPERATORS: [&str; 7] = [">", "1>", "2>", "<", "|", "&", ";"];
const EXITS: &str = "exits";
const JOBS: &str = "jobs";
/// A file that the daemon does not know after this long never reached it.
const ABANDONED_AFTER: Duration = Duration::from_hours(24);

/// The field names are a stored format.
#[derive(Serialize, Deserialize)]
pub struct Spooled {
    pub command: Vec<OsString>,
    /// By array index.
    pub lines: BTreeMap<u32, String>,
    pub name: String,
    pub output: String,
    pub bind_cpus: bool,
    pub notify: Option<Notifier>,
    pub settings: Settings,
}

impl Spooled {
    /// The program and the arguments of one job.
    pub fn command_of(&self, array_index: Option<u32>) -> anyhow::Result<Vec<OsString>> {
        let Some((number, line)) = array_index.and_then(|it| self.lines.get_key_value(&it)) else {
            ensure!(!self.command.is_empty(), "the submission has no such job");
            return Ok(self.command.clone());
        };
        if self.command.is_empty() {
            let shell = self.settings.variable("SHELL").filter(|shell| !shell.is_empty());
            return Ok(vec![shell.cloned().unwrap_or("/bin/sh".into()), "-c".into(), line.into()]);
        }
        let words =
            shlex::split(line).with_context(|| format!("line {number} has an open quote"))?;
        Ok(self.command.iter().cloned().chain(words.into_iter().map(Into::into)).collect())
    }

    /// Refuses the lines that would not do what they seem to.
    pub fn check_lines(&self) -> anyhow::Result<()> {
        for (&number, line) in &self.lines {
            let words = self.command_of(Some(number))?;
            let without_comment = line.rsplit_once(" #").map_or("", |(code, _)| code.trim_end());
            let is_last_word = |code: &str| code.ends_with('&') && shlex::split(code).is_some();
            if is_last_word(line) && !line.ends_with("\\&") || is_last_word(without_comment) {
                bail!("line {number} ends with &, so its job would end at once; remove the &");
            }
            let is_unquoted =
                |it: &&str| words[self.command.len()..].iter().any(|word| word == *it);
            let is_operator = |word: &&str| OPERATORS.iter().any(|it| word.starts_with(it));
            let operator = line.split_whitespace().filter(is_operator).find(is_unquoted);
            if let Some(operator) = operator.filter(|_| !self.command.is_empty()) {
                bail!(
                    "line {number} has {operator}, which would be one more argument; to have a shell \
                     read the lines, put the whole command on each and give no COMMAND"
                );
            }
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct Spool {
    pub folder: PathBuf,
}

impl Spool {
    /// Holds a folder for each of this user's runners.
    pub fn root() -> PathBuf {
        DefaultPaths::user().state.join("runners")
    }

    /// A user has one runner, unless they submit with other groups or limits, from a sandbox, or to
    /// another daemon. The host name counts too, because machines may share a home folder.
    pub fn for_this_process(socket: &Path) -> anyhow::Result<Self> {
        let inherited = std::env::var(RUNNER_VARIABLE).ok().and_then(|name| Self::named(&name));
        if let Some(spool) = inherited
            && std::env::var_os("HOSTLER_LEASE").is_some()
            && spool.settings().is_some_and(|it| it.confined == sandbox::is_confined(socket))
        {
            return Ok(spool);
        }
        let mut hasher = DefaultHasher::new();
        let socket = std::path::absolute(socket)?;
        let user = rustix::process::geteuid().as_raw();
        (rustix::system::uname().nodename(), socket, user, Self::root()).hash(&mut hasher);
        (Fixed::of_this_process(), Place::of_this_process(), Sandbox::of_this_process())
            .hash(&mut hasher);
        Ok(Self { folder: Self::root().join(format!("{:016x}", hasher.finish())) })
    }

    /// The folder of a runner that the daemon names, if it is here.
    pub fn named(runner: &str) -> Option<Self> {
        let folder = Self::root().join(runner);
        (is_word(runner) && folder.is_dir()).then_some(Self { folder })
    }

    /// Whether any runner of this user's has a submission.
    pub fn any_has_work() -> bool {
        let folders = fs::read_dir(Self::root()).into_iter().flatten().flatten();
        folders.into_iter().any(|it| Self { folder: it.path() }.keys().next().is_some())
    }

    pub fn runner(&self) -> String {
        self.folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The settings of any one submission. They all agree in what a runner cannot change.
    pub fn settings(&self) -> Option<Settings> {
        self.keys().find_map(|key| self.read(&key).ok()).map(|spooled| spooled.settings)
    }

    /// Whether a runner that this process starts would give the jobs no other sandbox than their
    /// submitter's.
    pub fn suits_this_process(&self, socket: &Path) -> bool {
        !sandbox::is_confined(socket) && !self.settings().is_some_and(|settings| settings.confined)
            || Self::for_this_process(socket).is_ok_and(|own| own.folder == self.folder)
    }

    /// Keeps other commands from starting this runner, until the file is dropped.
    pub fn lock(&self) -> anyhow::Result<File> {
        let path = self.folder.join("lock");
        let lock = || File::create(&path).and_then(|file| file.lock().map(|()| file));
        lock().with_context(|| format!("cannot lock {}", path.display()))
    }

    /// Keeps an exit that the daemon has not heard of, in case the runner or the machine stops.
    pub fn save_exit(&self, exit: &LaunchExit) -> anyhow::Result<()> {
        let mut file = File::options().create(true).append(true).open(self.folder.join(EXITS))?;
        file.write_all(format!("{}\n", serde_json::to_string(exit)?).as_bytes())?;
        Ok(file.sync_all()?)
    }

    pub fn saved_exits(&self) -> Vec<LaunchExit> {
        let text = fs::read_to_string(self.folder.join(EXITS)).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join("log")
    }

    /// Returns the submission's key once its file is on the disk.
    pub fn add(&self, spooled: &Spooled) -> anyhow::Result<String> {
        let folder = self.folder.join(JOBS);
        let write = || -> anyhow::Result<String> {
            let missing = folder.ancestors().take_while(|it| !it.exists()).count();
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            let mut file =
                tempfile::Builder::new().prefix("").rand_bytes(20).tempfile_in(&folder)?;
            file.write_all(&serde_json::to_vec(spooled)?)?;
            file.as_file().sync_all()?;
            for changed in folder.ancestors().take(missing + 1) {
                File::open(changed)?.sync_all()?;
            }
            let (_, path) = file.keep()?;
            Ok(path.file_name().unwrap_or_default().to_string_lossy().into_owned())
        };
        write().with_context(|| {
            format!("cannot save the job in {} (XDG_STATE_HOME moves that)", folder.display())
        })
    }

    pub fn read(&self, key: &str) -> anyhow::Result<Spooled> {
        ensure!(is_word(key), "{key:?} is not a submission's key");
        let path = self.folder.join(JOBS).join(key);
        let read = || {
            let file = File::open(&path)?;
            let found = file.metadata()?;
            if found.uid() != rustix::process::geteuid().as_raw() || found.mode() & 0o022 != 0 {
                bail!("another user could have written it");
            }
            Ok(serde_json::from_str(&std::io::read_to_string(file)?)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn remove(&self, key: &str) {
        if is_word(key) {
            // A file that stays is removed later as abandoned.
            let _ = fs::remove_file(self.folder.join(JOBS).join(key));
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = String> + use<> {
        let files = fs::read_dir(self.folder.join(JOBS)).into_iter().flatten().flatten();
        files.filter_map(|file| file.file_name().into_string().ok())
    }

    /// Call this only when the daemon has no job for this runner.
    pub fn remove_abandoned(&self) {
        // There is usually no such file.
        let _ = fs::remove_file(self.folder.join(EXITS));
        for key in self.keys() {
            let written = self.folder.join(JOBS).join(&key).metadata().and_then(|it| it.modified());
            if written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)) {
                self.remove(&key);
            }
        }
    }
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}
