//! A cgroup's limit on one GPU's memory, which drivers have from R615 on.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use super::raw;
use crate::cgroup::controllers::{DMEM, MISC};

#[derive(Debug, Serialize, Deserialize)]
pub struct LimitCall {
    /// Its UUID.
    pub gpu: String,
    pub cgroup: PathBuf,
    pub action: LimitAction,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum LimitAction {
    Get,
    /// In bytes. `None` clears the limit.
    Set(Option<u64>),
}

/// The limit that was read or set.
pub type LimitAnswer = Result<Option<u64>, String>;

/// The driver charges a process to its cgroup in `dmem` if it has registered a region there, and
/// otherwise to its cgroup in `misc`. It accepts a limit for a cgroup that lacks `misc`, and then
/// never applies it.
pub fn limit_controller(has_region: bool) -> &'static str {
    if has_region { DMEM } else { MISC }
}

pub(super) fn perform(nvml: &Nvml, index: u32, call: &LimitCall) -> LimitAnswer {
    make(nvml, index, call).map_err(|error| explain(call.action, &error))
}

fn make(nvml: &Nvml, index: u32, call: &LimitCall) -> Result<Option<u64>, NvmlError> {
    // Looking a GPU up by its UUID would touch the others, and one of those may hang.
    let gpu = nvml.device_by_index(index)?;
    if gpu.uuid()? != call.gpu {
        return Err(NvmlError::GpuLost);
    }
    let cgroup = CString::new(call.cgroup.as_os_str().as_bytes())?;
    match call.action {
        LimitAction::Get => match raw::memory_limit(&gpu, &cgroup) {
            // These are also the answers for a cgroup that has never had a limit.
            Err(NvmlError::NotSupported | NvmlError::NotFound) => Ok(None),
            limit => limit,
        },
        LimitAction::Set(bytes) => raw::set_memory_limit(&gpu, &cgroup, bytes).map(|()| bytes),
    }
}

fn explain(action: LimitAction, error: &NvmlError) -> String {
    match (action, error) {
        (_, NvmlError::FunctionNotFound) => {
            "NVIDIA's driver can cap memory only from R615 on".into()
        }
        (_, NvmlError::NotSupported) => "NVIDIA's driver does not cap this GPU's memory".into(),
        (LimitAction::Get, _) => format!("NVML cannot read the cap ({error})"),
        (LimitAction::Set(_), _) => format!("NVML cannot set the cap ({error})"),
    }
}
