//! Asks NVML how one GPU is doing. The attributes are documented in `wit/host.wit`.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use hostler_core::{Attributes, Value};
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::sys_exports::field_id as id;

use super::answer::{fields, integer, optional, present, unsupported};
use super::{Fault, GpuProcess, raw};

/// A process's utilisation is its newest sample, of those that are no older than this.
const SAMPLE_AGE: Duration = Duration::from_secs(5);

const COUNTS: [(&str, u32); 8] = [
    ("rows-remapped-corrected", id::NVML_FI_DEV_REMAPPED_COR),
    ("rows-remapped-uncorrected", id::NVML_FI_DEV_REMAPPED_UNC),
    ("rows-pending", id::NVML_FI_DEV_REMAPPED_PENDING),
    ("rows-failed", id::NVML_FI_DEV_REMAPPED_FAILURE),
    ("pages-retired-corrected", id::NVML_FI_DEV_RETIRED_SBE),
    ("pages-retired-uncorrected", id::NVML_FI_DEV_RETIRED_DBE),
    ("pages-pending", id::NVML_FI_DEV_RETIRED_PENDING),
    ("recovery-action", id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION),
];

pub fn of(device: &Device) -> Result<Attributes, Fault> {
    let ecc = |kind| optional(device.total_ecc_errors(kind, EccCounter::Volatile));
    let watts = |milliwatts| Value::Real(f64::from(milliwatts) / 1000.0);
    let mut attributes = memory(device)?;
    attributes.extend(present([
        ("utilisation", optional(device.utilization_rates())?.and_then(|rates| share(rates.gpu))),
        ("temperature", optional(device.temperature(TemperatureSensor::Gpu))?.and_then(integer)),
        ("power", optional(device.power_usage())?.map(watts)),
        ("ecc-corrected", ecc(MemoryError::Corrected)?.and_then(integer)),
        ("ecc-uncorrected", ecc(MemoryError::Uncorrected)?.and_then(integer)),
        (
            "throttle-reasons",
            optional(device.current_throttle_reasons())?
                .and_then(|reasons| integer(reasons.bits())),
        ),
        ("fabric", optional(raw::fabric(device))?.and_then(fabric)),
    ]));
    let counts = COUNTS.iter().zip(fields(device, COUNTS.map(|(_, id)| id))?);
    attributes.extend(
        counts.filter_map(|(&(name, _), count)| Some((name.into(), Value::Integer(count?)))),
    );
    Ok(attributes)
}

pub fn memory(device: &Device) -> Result<Attributes, Fault> {
    let Some(memory) = optional(device.memory_info())? else { return Ok(Attributes::new()) };
    Ok(present([("memory", integer(memory.total)), ("memory-used", integer(memory.used))]))
}

fn fabric((state, status): (u8, u32)) -> Option<Value> {
    let word = match (state, status) {
        (1, _) => "not-started",
        (2, _) => "in-progress",
        (3, 0) => "ready",
        (3, _) => "failed",
        _ => return None,
    };
    Some(Value::Text(word.into()))
}

/// A partial list would let a holder go unseen, so it is all or nothing.
pub fn processes(device: &Device) -> Result<Option<Vec<GpuProcess>>, Fault> {
    let compute =
        list(|| device.running_compute_processes_v2(), || device.running_compute_processes());
    let graphics = match list(
        || device.running_graphics_processes_v2(),
        || device.running_graphics_processes(),
    ) {
        Err(NvmlError::NotSupported) => Ok(Vec::new()),
        graphics => graphics,
    };
    let (Some(compute), Some(graphics)) = (optional(compute)?, optional(graphics)?) else {
        return Ok(None);
    };
    let idle = compute.is_empty() && graphics.is_empty();
    let busy = if idle { None } else { utilisation_by_process(device)? };
    // A process with both kinds of context is in both lists.
    let mut found = BTreeMap::new();
    for process in compute.into_iter().chain(graphics) {
        let ProcessInfo { pid, gpu_instance_id, compute_instance_id, used_gpu_memory } = process;
        let memory = match used_gpu_memory {
            UsedGpuMemory::Used(bytes) => integer(bytes),
            UsedGpuMemory::Unavailable => None,
        };
        let attributes = present([
            ("memory", memory),
            ("utilisation", busy.as_ref().and_then(|busy| share(*busy.get(&pid).unwrap_or(&0)))),
            ("gpu-instance", gpu_instance_id.and_then(integer)),
            ("compute-instance", compute_instance_id.and_then(integer)),
        ]);
        let key = (pid, gpu_instance_id, compute_instance_id);
        found.entry(key).or_insert(GpuProcess { pid, attributes });
    }
    Ok(Some(found.into_values().collect()))
}

/// In percent. The driver leaves out the processes that were idle.
fn utilisation_by_process(device: &Device) -> Result<Option<BTreeMap<u32, u32>>, Fault> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let since = u64::try_from(now.saturating_sub(SAMPLE_AGE).as_micros()).unwrap_or(0);
    let samples = match device.process_utilization_stats(since) {
        Err(NvmlError::NotFound) => Ok(Vec::new()),
        samples => samples,
    };
    Ok(optional(samples)?.map(|mut samples| {
        samples.sort_by_key(|sample| sample.timestamp);
        samples.iter().map(|sample| (sample.pid, sample.sm_util)).collect()
    }))
}

fn share(percent: u32) -> Option<Value> {
    (percent <= 100).then(|| Value::Real(f64::from(percent) / 100.0))
}

type Listing = Result<Vec<ProcessInfo>, NvmlError>;

/// Version 2 of the call comes first: early 535 drivers write larger records through version 3,
/// which garbles the list and can overrun the wrapper's buffer.
fn list(v2: impl Fn() -> Listing, v3: impl Fn() -> Listing) -> Listing {
    let ask = || v2().or_else(|error| if unsupported(&error) { v3() } else { Err(error) });
    // The wrapper counts, then fetches; more processes may have started in between.
    (0..3)
        .map(|_| ask())
        .find(|listing| !matches!(listing, Err(NvmlError::InsufficientSize(_))))
        .unwrap_or(Err(NvmlError::InsufficientSize(None)))
}
