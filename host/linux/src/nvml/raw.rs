//! The calls that nvml-wrapper lacks or gets wrong.

#![allow(unsafe_code)]

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};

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
