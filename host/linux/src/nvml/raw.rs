//! The calls that nvml-wrapper lacks or gets wrong.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::mem;
use std::time::Duration;

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try, nvml_try_count};
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, EventSet};

use super::answer::is_failure;

const NOT_SUPPORTED: u32 = 3;
/// What [`remote_type`] gives for an NVSwitch.
pub const SWITCH: u32 = 2;
/// What [`remote_type`] gives when the driver cannot tell.
pub const UNKNOWN: u32 = 0xff;

/// The kind of device at the far end of an NVLink. The wrapper's own call has the driver write to
/// a temporary, and so always answers "unknown".
pub fn remote_type(gpu: &Device, link: u32) -> Result<u32, NvmlError> {
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref())?;
    let mut kind = UNKNOWN;
    // SAFETY: `gpu` borrows the library that issued its handle, and the call writes one integer.
    nvml_try(unsafe { call(gpu.handle(), link, &mut kind) })?;
    Ok(kind)
}

/// The ids of a MIG device's GPU instance and compute instance.
pub fn instance_ids(instance: &Device) -> Result<(u32, u32), NvmlError> {
    let library = instance.nvml().lib();
    let [gpu, compute] =
        [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId].map(
            |call| {
                let call = nvml_sym(call.as_ref())?;
                let mut id = 0;
                // SAFETY: `instance` borrows the library that issued its handle, and the call writes
                // one integer.
                nvml_try(unsafe { call(instance.handle(), &mut id) }).map(|()| id)
            },
        );
    Ok((gpu?, compute?))
}

/// `NVML_STRUCT_VERSION`: what a versioned record starts with.
pub const fn version<Record>(number: u32) -> u32 {
    size_of::<Record>() as u32 | number << 24
}

/// `nvmlFieldValue_t`.
#[repr(C)]
#[derive(Default)]
struct Field {
    id: u32,
    scope: u32,
    timestamp: i64,
    latency: i64,
    kind: u32,
    status: u32,
    /// A union, of which `kind` names the member.
    value: [u8; 8],
}

impl Field {
    fn number(&self) -> Result<i64, NvmlError> {
        nvml_try(self.status)?;
        let [a, b, c, d, ..] = self.value;
        // The kinds are those of `nvmlValueType_t`. A long has 64 bits wherever the driver runs.
        Ok(match self.kind {
            0 => f64::from_ne_bytes(self.value) as i64,
            1 => u32::from_ne_bytes([a, b, c, d]).into(),
            2 | 3 => u64::from_ne_bytes(self.value).try_into().or(Err(NvmlError::NoData))?,
            4 => i64::from_ne_bytes(self.value),
            5 => i32::from_ne_bytes([a, b, c, d]).into(),
            6 => u16::from_ne_bytes([a, b]).into(),
            _ => return Err(NvmlError::NotSupported),
        })
    }
}

/// One answer for each field id and scope, from one call. The wrapper's own call takes no scope,
/// and drops values that are signed or short.
pub fn fields(gpu: &Device, wanted: &[(u32, u32)]) -> Vec<Result<i64, NvmlError>> {
    let blank = |&(id, scope)| Field { id, scope, status: NOT_SUPPORTED, ..Field::default() };
    let mut fields = Vec::from_iter(wanted.iter().map(blank));
    let status = match &gpu.nvml().lib().nvmlDeviceGetFieldValues {
        // SAFETY: `gpu` borrows the library that issued its handle. The records are laid out as
        // the call expects, and it is told how many there are.
        Ok(call) if !fields.is_empty() => unsafe {
            call(gpu.handle(), fields.len() as i32, fields.as_mut_ptr().cast())
        },
        _ => NOT_SUPPORTED,
    };
    fields.iter().map(|field| nvml_try(status).and_then(|()| field.number())).collect()
}

/// `nvmlGpuFabricInfo_v3_t`.
#[repr(C)]
#[derive(Default)]
pub struct Fabric {
    version: u32,
    cluster: [u8; 16],
    /// The return code of joining the NVLink fabric.
    pub status: u32,
    clique: u32,
    /// How far the GPU has come in joining.
    pub state: u8,
    health_mask: u32,
    /// 0 if the driver gives no summary.
    pub health: u8,
}

pub fn fabric(gpu: &Device) -> Result<Fabric, NvmlError> {
    let library = gpu.nvml().lib();
    let mut fabric = Fabric { version: version::<Fabric>(3), ..Fabric::default() };
    let newest = nvml_sym(library.nvmlDeviceGetGpuFabricInfoV.as_ref()).and_then(|call| {
        // SAFETY: `gpu` borrows the library that issued its handle, and the record is laid out as
        // its version says.
        nvml_try(unsafe { call(gpu.handle(), (&raw mut fabric).cast()) })
    });
    match newest {
        Ok(()) => return Ok(fabric),
        Err(error) if is_failure(&error) => return Err(error),
        // Older drivers lack the call, or refuse this version of the record.
        Err(_) => {}
    }
    let call = nvml_sym(library.nvmlDeviceGetGpuFabricInfo.as_ref())?;
    // SAFETY: the record is all integers, so zeros are valid. `gpu` borrows the library that issued
    // its handle, and the call fills that one record.
    let info = unsafe {
        let mut info = mem::zeroed();
        nvml_try(call(gpu.handle(), &mut info))?;
        info
    };
    Ok(Fabric { state: info.state, status: info.status, ..Fabric::default() })
}

/// Whether the GPU's SRAM has had more uncorrectable errors than NVIDIA's field diagnostic allows.
pub fn sram_threshold(gpu: &Device) -> Result<bool, NvmlError> {
    /// `nvmlEccSramErrorStatus_v1_t`.
    #[repr(C)]
    struct Status {
        version: u32,
        counts: [u64; 11],
        exceeded: u32,
    }
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetSramEccErrorStatus.as_ref())?;
    let mut status = Status { version: version::<Status>(1), counts: [0; 11], exceeded: 0 };
    // SAFETY: `gpu` borrows the library that issued its handle, and the record is laid out as its
    // version says.
    nvml_try(unsafe { call(gpu.handle(), (&raw mut status).cast()) })?;
    Ok(status.exceeded != 0)
}

/// Whether a memory channel, and whether a TPC, waits to be replaced by a spare.
pub fn pending_repairs(gpu: &Device) -> Result<[bool; 2], NvmlError> {
    /// `nvmlRepairStatus_v1_t`.
    #[repr(C)]
    struct Status {
        version: u32,
        channel: u32,
        tpc: u32,
    }
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetRepairStatus.as_ref())?;
    let mut status = Status { version: version::<Status>(1), channel: 0, tpc: 0 };
    // SAFETY: `gpu` borrows the library that issued its handle, and the record is laid out as its
    // version says.
    nvml_try(unsafe { call(gpu.handle(), (&raw mut status).cast()) })?;
    Ok([status.channel != 0, status.tpc != 0])
}

/// The wrapper's bindings are older than this call.
pub fn unrepairable_memory(gpu: &Device) -> Result<bool, NvmlError> {
    type Call = unsafe extern "C" fn(*mut c_void, *mut u32) -> u32;
    let name = b"nvmlDeviceGetUnrepairableMemoryFlag_v1\0";
    // SAFETY: that is the function's signature, since its record holds one integer and no version.
    let call = unsafe { gpu.nvml().lib().__library.get::<Call>(name) };
    let call = call.or(Err(NvmlError::FunctionNotFound))?;
    let mut flag = 0;
    // SAFETY: `gpu` borrows the library that issued its handle, and the call writes one integer.
    nvml_try(unsafe { call(gpu.handle().cast(), &mut flag) })?;
    Ok(flag != 0)
}

/// `NVML_DEVICE_MEMORY_LIMIT_MAX`.
const NO_LIMIT: u64 = u64::MAX;

/// `nvmlGetMemoryLimits_v1_t`. `nvmlSetMemoryLimits_v1_t` is the same without the last field.
#[repr(C)]
struct MemoryLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
    used: u64,
}

/// The wrapper's bindings are older than both calls. Returns the hard limit as the call leaves it.
fn call_with_limits(gpu: &Device, name: &CStr, cgroup: &CStr, hard: u64) -> Result<u64, NvmlError> {
    type Call = unsafe extern "C" fn(*mut c_void, *mut MemoryLimits) -> u32;
    // SAFETY: that is the signature of both functions.
    let call = unsafe { gpu.nvml().lib().__library.get::<Call>(name.to_bytes_with_nul()) };
    let call = call.or(Err(NvmlError::FunctionNotFound))?;
    // A soft limit would also reserve memory in every cgroup above, and stay there for good if
    // systemd or a container's runtime removed this one. The ledger sees to it that shares fit.
    let mut limits = MemoryLimits { cgroup: cgroup.as_ptr(), soft: 0, hard, used: 0 };
    // SAFETY: `gpu` borrows the library that issued its handle, the record is laid out as both
    // calls expect, and the path outlives the call.
    nvml_try(unsafe { call(gpu.handle().cast(), &mut limits) })?;
    Ok(limits.hard)
}

pub fn memory_limit(gpu: &Device, cgroup: &CStr) -> Result<Option<u64>, NvmlError> {
    let hard = call_with_limits(gpu, c"nvmlDeviceGetMemoryLimits_v1", cgroup, NO_LIMIT)?;
    Ok((hard != NO_LIMIT).then_some(hard))
}

pub fn set_memory_limit(gpu: &Device, cgroup: &CStr, bytes: Option<u64>) -> Result<(), NvmlError> {
    let hard = bytes.unwrap_or(NO_LIMIT);
    call_with_limits(gpu, c"nvmlDeviceSetMemoryLimits_v1", cgroup, hard).map(drop)
}

/// Version 2 of the call, which the wrapper lacks.
pub fn mps_clients(gpu: &Device) -> Result<Vec<ProcessInfo>, NvmlError> {
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetMPSComputeRunningProcesses_v2.as_ref())?;
    let mut count = 0;
    // SAFETY: `gpu` borrows the library that issued its handle. With no room, the call only counts.
    nvml_try_count(unsafe { call(gpu.handle(), &mut count, std::ptr::null_mut()) })?;
    if count == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: a record is all integers, so zeros are valid, and the call is told how many fit.
    let clients = unsafe {
        let mut clients = vec![mem::zeroed(); count as usize];
        nvml_try(call(gpu.handle(), &mut count, clients.as_mut_ptr()))?;
        clients
    };
    Ok(clients.into_iter().take(count as usize).map(ProcessInfo::from).collect())
}

pub struct RawEvent {
    pub kinds: u64,
    pub data: u64,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
}

/// The wrapper's own call drops the ids of the MIG instance.
pub fn next_event(set: &EventSet, timeout: Duration) -> Result<RawEvent, NvmlError> {
    let call = nvml_sym(set.nvml.lib().nvmlEventSetWait_v2.as_ref())?;
    let milliseconds = timeout.as_millis().try_into().unwrap_or(u32::MAX);
    // SAFETY: the record is integers and a pointer, so zeros are valid. `set` borrows the library
    // that issued its handle, and the call fills that one record.
    let event = unsafe {
        let mut event = mem::zeroed();
        nvml_try(call(set.handle(), &mut event, milliseconds))?;
        event
    };
    let id = |id| (id != u32::MAX).then_some(id);
    Ok(RawEvent {
        kinds: event.eventType,
        data: event.eventData,
        gpu_instance: id(event.gpuInstanceId),
        compute_instance: id(event.computeInstanceId),
    })
}
