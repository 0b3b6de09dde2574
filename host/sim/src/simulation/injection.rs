//! Injects faults into the simulated hardware, so that the real plugins detect them.
//!
//! Like real faults, they outlast the daemon and end with the boot.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, MutexGuard, PoisonError};

use cap_std::fs::Dir;
use hostler_linux::boot;
use hostler_linux::kernel_log::Record;
use hostler_linux::nvml::{Snapshot, Unavailable};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::Simulation;
use super::mig::Split;
use super::nvml_faults::{self, NvmlFault};
use super::work::Work;
use crate::{Error, instinct};

const FILE: &str = "injected.json";
const MOST_LINES: usize = 10_000;
/// What `/dev/kmsg` takes in one record.
const LONGEST_LINE: usize = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Injected {
    boot: String,
    /// In the form of `/dev/kmsg`.
    log: Vec<String>,
    writes: BTreeMap<String, String>,
    /// By PCI address, in order.
    pub(super) nvml: BTreeMap<String, Vec<NvmlFault>>,
    /// Devices that NVML does not know, and that have left the bus.
    pub(super) unplugged: BTreeSet<String>,
    pub(super) work: Vec<Work>,
    /// The GPUs that are in MIG mode, by PCI address.
    #[serde(default)]
    pub(super) mig: BTreeMap<String, Split>,
    /// The AMD cards in KFD's order, once one has changed its compute partition mode.
    pub(super) instinct: Option<Vec<instinct::Card>>,
}

impl Simulation {
    /// Adds a line to the kernel log.
    pub fn log(&self, text: &str) -> Result<(), Error> {
        // A line that was copied from `dmesg` has the time in front.
        let stamped = text.strip_prefix('[').and_then(|rest| rest.split_once("] "));
        let text = stamped
            .filter(|(time, _)| time.contains(char::is_numeric))
            .map_or(text, |(_, text)| text);
        let mut injected = self.injected();
        if text.len() > LONGEST_LINE || injected.log.len() >= MOST_LINES {
            return Err(Error::Injection(format!(
                "the log takes {MOST_LINES} lines of {LONGEST_LINE} bytes"
            )));
        }
        let record = Record {
            sequence: self.first_sequence + injected.log.len() as u64,
            microseconds: boot::monotonic().as_micros() as u64,
            facility: 0,
            level: 3,
            text: text.into(),
        };
        injected.log.push(record.to_string());
        self.save(&injected)?;
        self.append(&injected.log[injected.log.len() - 1..])
    }

    /// Sets a file under `/sys` or `/proc`, in a folder that exists.
    pub fn write(&self, path: &str, value: &str) -> Result<(), Error> {
        let mut injected = self.injected();
        self.overwrite(path, value)
            .map_err(|cause| Error::Injection(format!("cannot write {path}: {cause}")))?;
        injected.writes.insert(path.into(), value.into());
        self.save(&injected)
    }

    /// Breaks the device at a PCI address. `None` repairs it, as a reset would.
    pub fn fault(&self, pci: &str, fault: Option<NvmlFault>) -> Result<(), Error> {
        let mut injected = self.injected();
        let gpu = self.nvml.iter().flat_map(|snapshot| &snapshot.gpus).find(|gpu| gpu.pci == pci);
        if let Some(why) = fault.zip(gpu).and_then(|(fault, gpu)| fault.why_impossible(gpu)) {
            return Err(Error::Injection(format!(
                "the GPU at {pci} cannot have that fault: {why}"
            )));
        }
        let is_gpu = gpu.is_some();
        match fault {
            Some(fault) if is_gpu => injected.nvml.entry(pci.into()).or_default().push(fault),
            Some(NvmlFault::Lost) => {
                self.plug(pci, false)?;
                injected.unplugged.insert(pci.into());
            }
            Some(_) => {
                let why =
                    "only NVML can show that fault here; set this vendor's files with `sim write`";
                return Err(Error::Injection(why.into()));
            }
            None if !is_gpu
                && !injected.unplugged.contains(pci)
                && !self.root().join("sys/bus/pci/devices").join(pci).exists() =>
            {
                return Err(Error::Injection(format!("the simulated node has nothing at {pci}")));
            }
            None => {
                injected.nvml.remove(pci);
                if injected.unplugged.remove(pci) {
                    self.plug(pci, true)?;
                }
            }
        }
        self.save(&injected)
    }

    pub fn nvml(&self) -> Result<Arc<Snapshot>, Unavailable> {
        let injected = self.injected();
        let mut snapshot = self.split_nvml(&injected)?;
        for work in injected.work.iter().filter(|work| work.is_running()) {
            Arc::make_mut(&mut snapshot).gpus.iter_mut().for_each(|gpu| work.apply(gpu));
        }
        let each = injected.nvml.iter();
        let faults =
            each.flat_map(|(pci, faults)| faults.iter().map(|&fault| (pci.as_str(), fault)));
        if !injected.nvml.is_empty() {
            nvml_faults::apply_all(Arc::make_mut(&mut snapshot), faults.collect());
        }
        Ok(snapshot)
    }

    /// Puts back what an earlier daemon of this boot injected.
    pub(super) fn restore(&self) -> Result<(), Error> {
        let boot = boot::id().map_err(|error| Error::Injection(error.to_string()))?;
        let saved = fs::read(self.root().join(FILE)).unwrap_or_default();
        let injected = match serde_json::from_slice::<Injected>(&saved) {
            Ok(saved) if saved.boot == boot => saved,
            _ => Injected { boot, ..Injected::default() },
        };
        self.append(&injected.log)?;
        if let (true, Some(cards)) = (self.is_instinct, &injected.instinct) {
            self.show_compute_partitions(cards)?;
        }
        // The simulated node may have changed, and may lack those files or devices.
        injected.writes.iter().for_each(|(path, value)| drop(self.overwrite(path, value)));
        injected.unplugged.iter().for_each(|pci| drop(self.plug(pci, false)));
        *self.injected() = injected;
        Ok(())
    }

    pub(super) fn injected(&self) -> MutexGuard<'_, Injected> {
        self.injected.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn save(&self, injected: &Injected) -> Result<(), Error> {
        let (file, draft) = (self.root().join(FILE), self.root().join("injected.draft"));
        let save = || {
            fs::write(&draft, serde_json::to_vec(injected)?)
                .and_then(|()| fs::rename(&draft, &file))
        };
        save().map_err(Error::io("write", &file))
    }

    fn append(&self, records: &[String]) -> Result<(), Error> {
        let path = self.kernel_log();
        let text = String::from_iter(records.iter().map(|line| format!("{line}\n")));
        let log = File::options().append(true).open(&path);
        log.and_then(|mut log| log.write_all(text.as_bytes())).map_err(Error::io("write", &path))
    }

    pub(super) fn overwrite(&self, path: &str, value: &str) -> io::Result<()> {
        let within = path.strip_prefix('/').and_then(|path| path.split_once('/'));
        let Some((tree @ ("sys" | "proc"), within)) = within else {
            return Err(io::Error::other("it is not under /sys or /proc"));
        };
        // Links are followed, but never out of the simulation.
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let tree = File::open(self.root().join(tree))?;
        let file = openat2(tree, within, flags, Mode::from_raw_mode(0o644), ResolveFlags::BENEATH);
        let file = file.map_err(|errno| match errno {
            Errno::XDEV => io::Error::other("it leads out of the simulated /sys or /proc"),
            _ => errno.into(),
        })?;
        // The file is not truncated first, because a plugin may be reading it.
        let (mut file, text) = (File::from(file), format!("{}\n", value.trim_end_matches('\n')));
        file.write_all(text.as_bytes())?;
        file.set_len(text.len() as u64)
    }

    /// Takes a device's link off the PCI bus, or puts it back.
    pub(super) fn plug(&self, pci: &str, present: bool) -> Result<(), Error> {
        let link = |folder: &str| Path::new("bus/pci").join(folder).join(pci);
        let (on, off) = (link("devices"), link("unplugged"));
        let (from, to) = if present { (&off, &on) } else { (&on, &off) };
        // A link in the tree must not take either out of the simulation.
        let sys = Dir::open_ambient_dir(self.root().join("sys"), cap_std::ambient_authority());
        let moved = sys.and_then(|sys| {
            if sys.symlink_metadata(to).is_ok() {
                return Ok(());
            }
            sys.create_dir_all(to.parent().unwrap_or(to))?;
            sys.rename(from, &sys, to)
        });
        moved.map_err(|cause| {
            Error::Injection(format!("cannot move {pci} on the simulated bus: {cause}"))
        })
    }
}
