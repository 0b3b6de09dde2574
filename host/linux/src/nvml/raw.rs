//! The calls that nvml-wrapper lacks or gets wrong.

#![allow(unsafe_code)]

use std::mem;
use std::time::Duration;

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, EventSet};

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

/// How far a GPU has come in joining its NVLink fabric, and the return code of that.
pub fn fabric(gpu: &Device) -> Result<(u8, u32), NvmlError> {
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetGpuFabricInfo.as_ref())?;
    // SAFETY: the record is all integers, so zeros are valid. `gpu` borrows the library that issued
    // its handle, and the call fills that one record.
    let info = unsafe {
        let mut info = mem::zeroed();
        nvml_try(call(gpu.handle(), &mut info))?;
        info
    };
    Ok((info.state, info.status))
}

pub struct Happening {
    pub kinds: u64,
    pub data: u64,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
}

/// The wrapper's own call drops the ids of the MIG instance.
pub fn next_event(set: &EventSet, patience: Duration) -> Result<Happening, NvmlError> {
    let call = nvml_sym(set.nvml.lib().nvmlEventSetWait_v2.as_ref())?;
    let milliseconds = patience.as_millis().try_into().unwrap_or(u32::MAX);
    // SAFETY: the record is integers and a pointer, so zeros are valid. `set` borrows the library
    // that issued its handle, and the call fills that one record.
    let event = unsafe {
        let mut event = mem::zeroed();
        nvml_try(call(set.handle(), &mut event, milliseconds))?;
        event
    };
    let id = |id| (id != u32::MAX).then_some(id);
    Ok(Happening {
        kinds: event.eventType,
        data: event.eventData,
        gpu_instance: id(event.gpuInstanceId),
        compute_instance: id(event.computeInstanceId),
    })
}
