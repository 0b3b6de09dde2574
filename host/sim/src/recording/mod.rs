//! The file that `hostler capture` writes. `docs/plugin-authors/capture.md` describes it.
//!
//! This is a stored format: whatever changes here, or in the NVML snapshot, earlier versions must
//! still open.

mod bytes;
mod heartbeats;
mod to_tree;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub use bytes::Bytes;
pub(crate) use heartbeats::Heartbeats;
pub use heartbeats::count_in;
use hostler_core::DeviceNumber;
use hostler_linux::nvml::{Snapshot, Unavailable};
use serde::{Deserialize, Serialize};
pub use to_tree::link_stays_within;

use crate::error::{Error, excerpt};
use crate::tree::read_up_to;

const VERSION: u64 = 1;
const MOST_BYTES: u64 = 64 << 20;

/// Paths are absolute, as a plugin names them. Only those of `nodes` may pass through a link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Recording {
    #[serde(rename = "hostler-recording")]
    version: u64,
    /// The versions of Hostler and of each plugin that was run, for people.
    pub made_by: Vec<String>,
    pub nvml: Nvml,
    /// The character devices that were found. One that a simulation made up has no number.
    pub nodes: BTreeMap<String, Option<DeviceNumber>>,
    pub programs: Vec<Run>,
    /// Records as `/dev/kmsg` gives them.
    pub kernel_log: Vec<String>,
    /// `None` for a file that exists, but was not read or could not be.
    pub files: BTreeMap<String, Option<Bytes>>,
    /// The files with a heartbeat's counter that was rising, and that goes on in a replay.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub heartbeats: BTreeSet<String>,
    pub links: BTreeMap<String, String>,
    /// Those above another entry need not be listed.
    pub folders: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Nvml {
    Snapshot(Snapshot),
    Absent(String),
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// The executable's file name, and its arguments.
    pub command: Vec<String>,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub enum Outcome {
    Ended { status: i32, stdout: Bytes, stderr: Bytes },
    NotFound(String),
    Failed(String),
}

impl Default for Recording {
    fn default() -> Self {
        Self {
            version: VERSION,
            made_by: Vec::new(),
            nvml: Nvml::Absent("NVML was not recorded".into()),
            nodes: BTreeMap::new(),
            programs: Vec::new(),
            kernel_log: Vec::new(),
            files: BTreeMap::new(),
            heartbeats: BTreeSet::new(),
            links: BTreeMap::new(),
            folders: BTreeSet::new(),
        }
    }
}

impl From<Result<&Snapshot, &Unavailable>> for Nvml {
    fn from(answer: Result<&Snapshot, &Unavailable>) -> Self {
        match answer {
            Ok(snapshot) => Self::Snapshot(snapshot.clone()),
            Err(Unavailable::Absent(why)) => Self::Absent(why.clone()),
            Err(Unavailable::Failed(why)) => Self::Failed(why.clone()),
        }
    }
}

impl Recording {
    /// Whether a file is meant as one, however damaged. A pasted matrix may start with `{code}`.
    pub(crate) fn is_in(path: &Path) -> Result<bool, Error> {
        let start = read_up_to(path, 4096).map_err(Error::io("read", path))?;
        let (start, ..) = encoding_rs::UTF_8.decode(&start);
        let rest = start.trim_start().strip_prefix('{').map(str::trim_start);
        let is_json = rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['"', '}']));
        Ok(is_json || start.contains("\"hostler-recording\""))
    }

    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let unreadable = Error::io("read", path);
        if path.metadata().map_err(&unreadable)?.len() > MOST_BYTES {
            return Err(Error::unusable(path, too_large()));
        }
        let bytes = read_up_to(path, MOST_BYTES).map_err(unreadable)?;
        let (text, _, garbled) = encoding_rs::UTF_8.decode(&bytes);
        if garbled {
            let why =
                "the recording is damaged: it is not UTF-8 text; get it again, or capture again";
            return Err(Error::unusable(path, why));
        }
        Self::parse(&text).map_err(|why| Error::unusable(path, why))
    }

    fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Head {
            #[serde(rename = "hostler-recording")]
            version: Option<u64>,
        }
        if !text.trim_start().starts_with('{') {
            return Err("the recording has other text above it; keep only its { … }".into());
        }
        // The version is read first, because the rest of a newer file may not parse.
        match serde_json::from_str::<Head>(text).map_err(damaged)?.version {
            Some(VERSION) => serde_json::from_str(text).map_err(damaged),
            Some(version) if version > VERSION => Err(format!(
                "it is a recording of version {version}, and this hostler reads up to version \
                 {VERSION}; upgrade hostler"
            )),
            _ => Err("it is JSON, but not a recording from `hostler capture`".into()),
        }
    }

    /// The file's text, or why it could not be replayed.
    pub fn to_text(&self) -> Result<String, String> {
        self.tree()?;
        let text = serde_json::to_string_pretty(self).map_err(|error| error.to_string())? + "\n";
        if text.len() as u64 > MOST_BYTES { Err(too_large()) } else { Ok(text) }
    }
}

fn too_large() -> String {
    format!("it is larger than the {} MiB that a recording may be", MOST_BYTES >> 20)
}

fn damaged(error: serde_json::Error) -> String {
    let (line, message) = (error.line(), error.to_string());
    if error.is_eof() {
        return format!("the recording is cut short at line {line}; get the whole file");
    }
    // The message may quote any amount of the file.
    let what = excerpt(message.rsplit_once(" at line ").map_or(&message, |(what, _)| what));
    format!("the recording is damaged at line {line}: {what}; get it again, or capture again")
}
