//! A node's hardware, built in a folder.

mod compute_partitions;
mod control;
mod injection;
mod mig;
mod nvml_faults;
mod tools;
mod work;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fmt, fs};

use hostler_core::DeviceNumber;
use hostler_linux::nvml::{Snapshot, Unavailable};
use hostler_linux::program::Programs;
use injection::Injected;
pub use nvml_faults::NvmlFault;
pub use work::Load;

use crate::Error;
use crate::node::{Node, RecordedNodes};
use crate::recording::Heartbeats;
use crate::stand_in::{StandIns, open_to_all};

const KERNEL_LOG: &str = "kmsg";

pub struct Simulation {
    root: PathBuf,
    /// The snapshot before any injection.
    nvml: Result<Arc<Snapshot>, Unavailable>,
    programs: Programs,
    recorded_nodes: Option<RecordedNodes>,
    heartbeats: Arc<Heartbeats>,
    is_instinct: bool,
    stand_ins: StandIns,
    injected: Mutex<Injected>,
    /// The number of the first kernel log record that is injected.
    first_sequence: u64,
}

impl Node {
    /// Writes the node into a folder that is the simulation's alone. An earlier tree is replaced,
    /// but its stand-ins stay as they are, because jobs outlive the daemon.
    pub fn build(&self, folder: &Path) -> Result<Simulation, Error> {
        let root = make_root(folder).map_err(Error::io("create", folder))?;
        self.tree.write(&root)?;
        let log = root.join(KERNEL_LOG);
        let records = String::from_iter(self.kernel_log.iter().map(|record| format!("{record}\n")));
        fs::write(&log, records).map_err(Error::io("write", &log))?;
        let dev = root.join("dev");
        let simulation = Simulation {
            injected: Mutex::default(),
            first_sequence: self.kernel_log.last().map_or(0, |it| it.sequence.saturating_add(1)),
            stand_ins: StandIns::open(dev.clone()).map_err(Error::io("prepare", &dev))?,
            nvml: self.nvml.clone(),
            programs: self.programs.clone(),
            recorded_nodes: self.recorded_nodes.clone(),
            heartbeats: self.heartbeats.clone(),
            is_instinct: self.is_instinct,
            root,
        };
        simulation.restore().map(|()| simulation)
    }
}

/// Returns the folder's canonical path, since jobs open stand-ins from anywhere. Folders above it that
/// exist keep their modes.
fn make_root(folder: &Path) -> io::Result<PathBuf> {
    let folder = std::path::absolute(folder)?;
    let missing: Vec<_> = folder.ancestors().take_while(|above| !above.exists()).collect();
    missing.into_iter().rev().try_for_each(open_to_all)?;
    let root = folder.canonicalize()?;
    open_to_all(&root)?;
    Ok(root)
}

impl Simulation {
    /// The folder that holds `sys/` and `proc/`.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// These are never the programs that are installed on this machine.
    pub fn programs(&self) -> Programs {
        self.programs.clone()
    }

    /// A plain file of records, which the kernel log's reader reads.
    pub fn kernel_log(&self) -> PathBuf {
        self.root.join(KERNEL_LOG)
    }

    /// `None` unless this is the replay of a recording.
    pub fn recorded_nodes(&self) -> Option<RecordedNodes> {
        self.recorded_nodes.clone()
    }

    /// Changes the contents of a file that has been read, as the hardware would have.
    pub fn animate(&self, path: &str, contents: &mut Vec<u8>) {
        self.heartbeats.animate(path, contents);
    }

    /// The node that stands in for one that a plugin claims, such as `/dev/nvidia3`, and its number
    /// unless it is a plain file. Asking again gives the same answer, after a restart too.
    pub fn stand_in(&self, claimed: &Path) -> io::Result<(PathBuf, Option<DeviceNumber>)> {
        let Some(nodes) = &self.recorded_nodes else { return self.stand_ins.make(claimed) };
        let number =
            claimed.to_str().and_then(|path| nodes.get(path)).ok_or(ErrorKind::NotFound)?;
        // Two names for one device stay one device.
        let first = nodes.iter().find(|(_, other)| number.is_some() && *other == number);
        self.stand_ins.make(first.map_or(claimed, |(path, _)| Path::new(path)))
    }

    /// Why stand-ins are plain files, which the kernel's device filter does not guard.
    pub fn unenforceable(&self) -> Option<&str> {
        self.stand_ins.unenforceable()
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation").field("root", &self.root).finish_non_exhaustive()
    }
}
