//! Records what plugins read from the hardware.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hostler_linux::program::{NoOutput, Output};
use hostler_sandbox::{Hardware, Observation, StandIn};
use hostler_sim::recording::{Bytes, Outcome, Recording, Run, count_in, link_stays_within};

/// The kernel follows this many symbolic links in one path.
const MAX_LINKS: u32 = 40;
/// Without a limit, a plugin could make the recorder keep more than a recording can hold.
const MAX_BYTES: usize = 64 << 20;
/// These files are never recorded, although a plugin may be granted them.
const PRIVATE: [&str; 2] = ["/proc/cmdline", "/proc/bootconfig"];

const BINARY: &str = "it is binary, and could hide a serial number; --keep-binary records it";

#[derive(Clone)]
pub struct Recorder(Arc<Mutex<Observations>>);

#[derive(Default)]
pub struct Observations {
    root: PathBuf,
    bytes: usize,
    /// Whether binary data is kept. A serial number in an unknown format cannot be replaced.
    pub keeps_binary: bool,
    pub recording: Recording,
    /// What is not in the recording, and why.
    pub missed: BTreeMap<String, String>,
}

impl Recorder {
    /// Returns the recorder, and a copy of the hardware that reports every access to it.
    pub fn watch(hardware: &Hardware) -> (Self, Hardware) {
        let observations = Observations { root: hardware.root.clone(), ..Observations::default() };
        let recorder = Self(Arc::new(Mutex::new(observations)));
        let mut watched = hardware.clone();

        let observer = recorder.clone();
        watched.observer = Some(Arc::new(move |seen| observer.observations().record(seen)));
        let (observer, nvml) = (recorder.clone(), hardware.nvml.clone());
        watched.nvml = Arc::new(move || {
            let answer = nvml();
            observer.observations().recording.nvml = answer.as_deref().into();
            answer
        });
        watched.stand_in = hardware.stand_in.clone().map(|make| -> Arc<StandIn> {
            let observer = recorder.clone();
            Arc::new(move |claim| {
                let made = make(claim)?;
                let path = claim.to_string_lossy().into();
                observer.observations().recording.nodes.entry(path).or_default();
                Ok(made)
            })
        });
        (recorder, watched)
    }

    pub fn observations(&self) -> MutexGuard<'_, Observations> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Observations {
    fn record(&mut self, seen: Observation) {
        match seen {
            Observation::Path(path) => drop(self.follow(path)),
            Observation::File { path, .. } | Observation::Folder { path, .. }
                if is_process_path(path) =>
            {
                self.miss(path, "processes are left out");
            }
            Observation::File { path, .. } if PRIVATE.contains(&path) => {
                self.miss(path, "it is private")
            }
            // A device node is recorded when a plugin looks at it. Other names in /dev are private.
            Observation::Folder { path, .. } if Path::new(path).starts_with("/dev") => {}
            Observation::File { path, contents: Ok(bytes) } if self.must_omit(bytes) => {
                // A bundled plugin, whose formats are known, may have read it already.
                if !matches!(self.recording.files.get(path), Some(Some(_))) {
                    self.miss(path, BINARY);
                }
            }
            Observation::File { path, contents: Ok(bytes) } => {
                if self.has_room(path, bytes.len()) {
                    let now = Some(Bytes(bytes.clone()));
                    let before = self.recording.files.insert(path.into(), now).flatten();
                    if before.is_some_and(|before| has_beaten(path, &before.0, bytes)) {
                        self.recording.heartbeats.insert(path.into());
                    }
                }
            }
            Observation::Folder { path, names: Ok(names) } => {
                names.iter().for_each(|name| drop(self.enter(&format!("{path}/{name}"))));
            }
            Observation::File { path, contents: Err(error) }
            | Observation::Folder { path, names: Err(error) } => {
                self.miss(path, error);
            }
            Observation::Node { path, number } => {
                self.recording.nodes.insert(path.into(), Some(number));
            }
            Observation::Program { command, answer } => self.record_run(command, answer),
            // A capture makes no step.
            Observation::Action { .. } => {}
        }
    }

    fn record_run(&mut self, command: Vec<String>, answer: &Result<Output, NoOutput>) {
        if self.recording.programs.iter().any(|run| run.command == command) {
            return;
        }
        let shown = format!("`{}`", command.join(" "));
        let (bytes, outcome) = match answer.clone() {
            Ok(Output { stdout, stderr, .. })
                if self.must_omit(&stdout) || self.must_omit(&stderr) =>
            {
                return self.miss(&shown, BINARY);
            }
            Ok(Output { status, stdout, stderr }) => (
                stdout.len() + stderr.len(),
                Outcome::Ended { status, stdout: Bytes(stdout), stderr: Bytes(stderr) },
            ),
            Err(error) => {
                self.miss(&shown, error.to_string());
                match error {
                    NoOutput::NotFound(what) => (what.len(), Outcome::NotFound(what)),
                    NoOutput::Failed(why) => (why.len(), Outcome::Failed(why)),
                }
            }
        };
        if self.has_room(&shown, bytes) {
            self.recording.programs.push(Run { command, outcome });
        }
    }

    fn must_omit(&self, bytes: &[u8]) -> bool {
        let is_binary = |c: char| c.is_control() && !c.is_whitespace() && c != '\x1b';
        let is_text = |text: &str| !text.trim_end_matches('\0').contains(is_binary);
        !self.keeps_binary && !str::from_utf8(bytes).is_ok_and(is_text)
    }

    fn has_room(&mut self, what: &str, bytes: usize) -> bool {
        let fits = self.bytes + bytes <= MAX_BYTES;
        if fits {
            self.bytes += bytes;
        } else {
            self.miss(what, "the recording is full");
        }
        fits
    }

    pub fn miss(&mut self, what: &str, why: impl Display) {
        self.missed.insert(what.into(), why.to_string());
    }

    /// Records every folder and link on the way to a path, and gives where it leads.
    pub fn follow(&mut self, path: &str) -> Option<String> {
        // Nodes are recorded by the names that were asked for.
        if !path.starts_with("/sys/") && !path.starts_with("/proc/") {
            return None;
        }
        let mut ahead = Vec::from_iter(path.rsplit('/').map(String::from));
        let (mut here, mut links) = (String::new(), 0);
        while let Some(name) = ahead.pop() {
            match name.as_str() {
                "" | "." => {}
                ".." => here.truncate(here.rfind('/')?),
                // These two are always there, even if `discovery.root` has links for them.
                _ if here.is_empty() => here = format!("/{name}"),
                _ => match self.enter(&format!("{here}/{name}"))? {
                    Some(_) if links == MAX_LINKS => return None,
                    Some(target) => {
                        links += 1;
                        ahead.extend(target.rsplit('/').map(String::from));
                    }
                    None => here = format!("{here}/{name}"),
                },
            }
        }
        Some(here)
    }

    /// Records that an entry exists, and gives its target if it is a link. `None` if it is not
    /// there, or cannot be recorded.
    fn enter(&mut self, path: &str) -> Option<Option<String>> {
        if is_process_path(path) {
            return None;
        }
        match self.try_enter(path, &self.root.join(path.trim_start_matches('/'))) {
            Ok(target) => return Some(target),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(error) => self.miss(path, error),
        }
        None
    }

    fn try_enter(&mut self, path: &str, real: &Path) -> io::Result<Option<String>> {
        let kind = fs::symlink_metadata(real)?.file_type();
        if kind.is_symlink() {
            let target = fs::read_link(real)?.to_string_lossy().into_owned();
            if !link_stays_within(path, &target) {
                return Err(io::Error::other("it is a link that could lead out of the node"));
            }
            self.recording.links.insert(path.into(), target.clone());
            return Ok(Some(target));
        }
        if kind.is_dir() {
            self.recording.folders.insert(path.into());
        } else {
            self.recording.files.entry(path.into()).or_default();
        }
        Ok(None)
    }
}

/// Temperatures and counts of errors rise too, but must not go on rising in a replay.
fn has_beaten(path: &str, before: &[u8], now: &[u8]) -> bool {
    let is_named_so = path.rsplit('/').next().is_some_and(|name| name.contains("heartbeat"));
    is_named_so && count_in(before).zip(count_in(now)).is_some_and(|(before, now)| before < now)
}

fn is_process_path(path: &str) -> bool {
    let name = path.strip_prefix("/proc/").and_then(|rest| rest.split('/').next());
    name.is_some_and(|name| name.ends_with("self") || name.parse::<u32>().is_ok())
}
