//! Real processes that use simulated GPUs, as NVML reports them.

use hostler_core::{Attributes, Value};
use hostler_linux::nvml::{Gpu, GpuProcess, Snapshot};
use hostler_linux::{Process, ProcessId};
use serde::{Deserialize, Serialize};

use super::Simulation;
use crate::Error;

const MOST_PROCESSES: usize = 1000;

/// What a process takes of a device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Load {
    /// From 0 to 1.
    pub utilisation: f64,
    /// In bytes.
    pub memory: u64,
    /// Whether the driver gives these for the process, and not only in the device's totals.
    pub figures: bool,
    /// It only draws, and has no compute context.
    #[serde(default)]
    pub graphics: bool,
    /// It has set up a screen on the GPU, as a display server does.
    #[serde(default)]
    pub display: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Work {
    /// The UUID of a GPU or of a MIG instance.
    device: String,
    process: ProcessId,
    load: Load,
}

impl Simulation {
    /// Has a process use a device, in place of what it did there before. `None` stops it.
    pub fn work(&self, device: &str, pid: i32, load: Option<Load>) -> Result<(), Error> {
        let mut injected = self.injected();
        let mut all = injected.work.clone();
        all.retain(|work| work.is_running() && (work.device != device || work.process.pid != pid));
        let refuse = |why: String| Error::Injection(format!("cannot use {device}: {why}"));
        let size = self.split_nvml(&injected).ok().and_then(|it| memory_of(&it, device));
        let why = "only NVML lists processes here; set this vendor's files with `sim write`";
        let size = size.ok_or_else(|| refuse(why.into()))?;
        if let Some(load) = load {
            let process = Process::open(pid).map_err(|error| refuse(error.to_string()))?;
            let process = process.ok_or_else(|| refuse(format!("there is no process {pid}")))?;
            let others = all.iter().filter(|work| work.device == device);
            let free = others.fold(size, |free, work| free.saturating_sub(work.load.memory));
            if !(0.0..=1.0).contains(&load.utilisation) {
                return Err(refuse("a utilisation is between 0 and 100%".into()));
            } else if load.memory > free {
                return Err(refuse(format!("it has only {} MiB of memory free", free >> 20)));
            } else if all.len() >= MOST_PROCESSES {
                return Err(refuse(format!("the simulation takes {MOST_PROCESSES} processes")));
            }
            all.push(Work { device: device.into(), process: process.id(), load });
        }
        injected.work = all;
        self.save(&injected)
    }
}

/// The memory that the driver leaves to processes, or `None` if NVML has no such device. One of
/// unknown size takes whatever NVML can report.
fn memory_of(snapshot: &Snapshot, device: &str) -> Option<u64> {
    let attributes = snapshot.gpus.iter().find_map(|gpu| {
        let instance = gpu.instances.iter().find(|instance| instance.uuid == device);
        instance.map(|it| &it.attributes).or((gpu.uuid == device).then_some(&gpu.attributes))
    })?;
    let bytes = |name| match attributes.get(name) {
        Some(Value::Integer(bytes)) => Some(bytes.unsigned_abs()),
        _ => None,
    };
    let total = bytes("memory").unwrap_or(i64::MAX.unsigned_abs());
    Some(total.saturating_sub(bytes("memory-reserved").unwrap_or(0)))
}

impl Work {
    pub(super) fn is_running(&self) -> bool {
        Process::reopen(self.process).is_ok_and(|process| process.is_some())
    }

    /// Adds the process and its load to a GPU, if it runs there.
    pub(super) fn apply(&self, gpu: &mut Gpu) {
        let mut attributes = Attributes::new();
        match gpu.instances.iter_mut().find(|instance| instance.uuid == self.device) {
            Some(instance) => {
                self.add_to(&mut instance.attributes);
                let number = |number: u32| Value::Integer(number.into());
                attributes.insert("gpu-instance".into(), number(instance.gpu_instance));
                attributes.insert("compute-instance".into(), number(instance.compute_instance));
            }
            None if gpu.uuid == self.device => {}
            None => return,
        }
        self.add_to(&mut gpu.attributes);
        if self.load.graphics {
            attributes.insert("graphics-only".into(), Value::Flag(true));
        }
        if self.load.display {
            gpu.attributes.insert("display-active".into(), Value::Flag(true));
        }
        if self.load.figures {
            attributes.insert("memory".into(), Value::Integer(self.load.memory.cast_signed()));
            // NVML does not measure the processes of a partitioned card.
            if gpu.instances.is_empty() {
                attributes.insert("utilisation".into(), Value::Real(self.load.utilisation));
            }
        }
        let pid = self.process.pid.cast_unsigned();
        gpu.processes.get_or_insert_default().push(GpuProcess { pid, attributes });
    }

    fn add_to(&self, totals: &mut Attributes) {
        if let Some(Value::Real(ratio)) = totals.get_mut("utilisation") {
            // NVML counts in whole percent.
            *ratio = ((*ratio + self.load.utilisation).min(1.0) * 100.0).round() / 100.0;
        }
        if let Some(Value::Integer(bytes)) = totals.get_mut("memory-used") {
            *bytes = bytes.saturating_add_unsigned(self.load.memory);
        }
    }
}
