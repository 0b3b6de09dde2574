//! Reads and checks the node that `--simulate` names.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use hostler_core::DeviceNumber;
use hostler_linux::kernel_log::Record;
use hostler_linux::nvml::{Snapshot, Unavailable};
use hostler_linux::program::{NoOutput, Output, Programs};

use crate::error::{Error, excerpt};
use crate::machine::Machine;
use crate::matrix::Matrix;
use crate::recording::{Heartbeats, Nvml, Outcome, Recording, Run};
use crate::tree::Tree;
use crate::{built_in, instinct, sysfs, wiring};

/// The character devices that a recorded machine had, by path.
pub(crate) type RecordedNodes = Arc<BTreeMap<String, Option<DeviceNumber>>>;

/// A node that has been read and checked. Nothing of it is on disk yet.
pub struct Node {
    pub(crate) tree: Tree,
    pub(crate) nvml: Result<Arc<Snapshot>, Unavailable>,
    pub(crate) programs: Programs,
    /// The `bin/` of a node that was read from a folder.
    bin: Option<PathBuf>,
    pub(crate) kernel_log: Vec<Record>,
    pub(crate) recorded_nodes: Option<RecordedNodes>,
    pub(crate) heartbeats: Arc<Heartbeats>,
    /// Whether its cards can be split as amdgpu splits them.
    pub(crate) is_instinct: bool,
}

impl Node {
    /// Takes a built-in name, a file saved from `nvidia-smi topo -m`, a folder that holds a `sys/`
    /// tree, or a recording. A name wins over a file of that name, which can be given as `./NAME`.
    pub fn parse(spec: &OsStr) -> Result<Self, Error> {
        if let Some(machine) = spec.to_str().and_then(built_in::machine) {
            return Ok(Self::of(&machine));
        }
        if spec == built_in::INSTINCT {
            let nvml = Err(Unavailable::Absent("the simulated node has no NVIDIA driver".into()));
            return Ok(Self { is_instinct: true, ..Self::new(instinct::lay_out(), nvml) });
        }
        let path = Path::new(spec);
        match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::Unknown(path.into())),
            Err(error) => Err(Error::io("read", path)(error)),
            Ok(found) if found.is_file() && Recording::is_in(path)? => {
                Self::from_recording(Recording::read(path)?)
                    .map_err(|why| Error::unusable(path, why))
            }
            Ok(found) if found.is_file() => Ok(Self::of(&wiring::machine(&Matrix::read(path)?))),
            Ok(_) if path.join("sys").is_dir() => {
                let why = "the simulated node is a sysfs tree, which has no NVML";
                let bin = std::path::absolute(path.join("bin")).map_err(Error::io("use", path))?;
                let node = Self::new(Tree::read(path)?, Err(Unavailable::Absent(why.into())));
                Ok(Self { programs: Programs::Disabled, bin: Some(bin), ..node })
            }
            Ok(_) => Err(Error::unusable(
                path,
                "it is neither a file saved from `nvidia-smi topo -m` nor a folder that holds sys/",
            )),
        }
    }

    pub fn is_built_in(name: &str) -> bool {
        built_in::BUILT_IN.contains(&name)
    }

    /// Lets plugins run the programs in a folder's `bin/`. Until then, a folder is only data.
    pub fn allow_programs(&mut self) {
        if let Some(bin) = &self.bin {
            self.programs = Programs::InFolder(bin.clone());
        }
    }

    fn new(tree: Tree, nvml: Result<Arc<Snapshot>, Unavailable>) -> Self {
        let programs = Programs::Recorded(Arc::default());
        Self {
            tree,
            nvml,
            programs,
            bin: None,
            kernel_log: Vec::new(),
            recorded_nodes: None,
            heartbeats: Arc::default(),
            is_instinct: false,
        }
    }

    fn of(machine: &Machine) -> Self {
        let (tree, addresses) = sysfs::lay_out(machine);
        Self::new(tree, Ok(Arc::new(machine.snapshot(&addresses))))
    }

    fn from_recording(recording: Recording) -> Result<Self, String> {
        let tree = recording.tree()?;
        if let Some(path) = recording.nodes.keys().find(|path| !path.starts_with("/dev/")) {
            return Err(format!("its node \"{}\" is not under /dev", excerpt(path)));
        }
        let record = |line: &String| {
            let garbled = || format!("\"{}\" in its kernel log is no record", excerpt(line));
            Record::parse(line).ok_or_else(garbled)
        };
        let answer = |Run { command, outcome }| match outcome {
            Outcome::Ended { status, stdout, stderr } => {
                (command, Ok(Output { status, stdout: stdout.0, stderr: stderr.0 }))
            }
            Outcome::NotFound(what) => (command, Err(NoOutput::NotFound(what))),
            Outcome::Failed(why) => (command, Err(NoOutput::Failed(why))),
        };
        Ok(Self {
            tree,
            heartbeats: Arc::new(Heartbeats::of(&recording)?),
            kernel_log: recording.kernel_log.iter().map(record).collect::<Result<_, _>>()?,
            nvml: match recording.nvml {
                Nvml::Snapshot(snapshot) => Ok(Arc::new(snapshot)),
                Nvml::Absent(why) => Err(Unavailable::Absent(why)),
                Nvml::Failed(why) => Err(Unavailable::Failed(why)),
            },
            bin: None,
            is_instinct: false,
            programs: Programs::Recorded(Arc::new(
                recording.programs.into_iter().map(answer).collect(),
            )),
            recorded_nodes: Some(Arc::new(recording.nodes)),
        })
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("nvml", &self.nvml).finish_non_exhaustive()
    }
}
