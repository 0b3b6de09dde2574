//! A cgroup's limit on one GPU's memory, which drivers have from R615 on.

use std::collections::HashMap;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use super::raw;
use crate::cgroup::controllers::{DMEM, MISC};

/// How many calls may wait for one GPU.
const BACKLOG: usize = 256;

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

type Task = Box<dyn FnOnce() + Send>;

/// One thread for each GPU, so that a call that never returns holds up neither snapshots nor the
/// calls for other GPUs.
#[derive(Default)]
pub(super) struct Callers(HashMap<String, SyncSender<Task>>);

impl Callers {
    /// Calls `reply` from the GPU's thread, unless it returns an error.
    pub fn call(
        &mut self,
        nvml: &'static Nvml,
        index: u32,
        call: LimitCall,
        reply: impl FnOnce(LimitAnswer) + Send + 'static,
    ) -> Result<(), String> {
        if !self.0.contains_key(&call.gpu) {
            let (tasks, inbox) = mpsc::sync_channel::<Task>(BACKLOG);
            thread::Builder::new()
                .name(format!("limits-{index}"))
                .spawn(move || inbox.into_iter().for_each(|task| task()))
                .map_err(|error| format!("the NVML worker cannot start a thread: {error}"))?;
            self.0.insert(call.gpu.clone(), tasks);
        }
        let tasks = &self.0[&call.gpu];
        let task = move || reply(make(nvml, index, &call).map_err(|it| explain(call.action, &it)));
        tasks.try_send(Box::new(task)).map_err(|_| "NVML hangs on this GPU".into())
    }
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
