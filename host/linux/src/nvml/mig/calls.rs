//! NVML's functions for MIG, which nvml-wrapper lacks. They run only in the worker process.
//!
//! The driver reuses handles, so each action looks up its own, and none is kept. Every handle here
//! comes from the library that `Mig::gpu` borrows, which is what each `unsafe` block relies on.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::{mem, ptr};

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};

use super::{Action, Answer, Call, Error, GpuInstance, Layout, Profile};
use crate::nvml::answer::unsupported;
use crate::nvml::raw::version;

/// NVML ends its list of profile constants with an invalid argument, at 18 today.
const KINDS: u32 = 64;
/// Room for the instances or placements of one profile. No GPU has more than 8.
const ROOM: usize = 64;
/// `NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED`, the only one.
const SHARED_ENGINES: u32 = 0;
const INSUFFICIENT_RESOURCES: u32 = 23;

type Handle = *mut c_void;
type Result<T> = std::result::Result<T, NvmlError>;

/// `nvmlGpuInstancePlacement_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Placement {
    start: u32,
    size: u32,
}

/// `nvmlGpuInstanceProfileInfo_v2_t`.
#[repr(C)]
struct NamedProfile {
    version: u32,
    counts: [u32; 10],
    memory: u64,
    name: [u8; 96],
}

struct ComputeProfile {
    id: u32,
    multiprocessors: u32,
}

struct Mig<'a> {
    gpu: Device<'a>,
}

pub fn perform(nvml: &Nvml, call: &Call) -> Answer {
    let open = || {
        let gpu = nvml.device_by_index(call.index)?;
        if gpu.uuid()? == call.uuid { Ok(Mig { gpu }) } else { Err(NvmlError::GpuLost) }
    };
    let act = || {
        let mig = open()?;
        match call.action {
            Action::Read => Ok(()),
            Action::SetMode(enabled) => mig.set_mode(enabled),
            Action::CreateGpuInstance { profile, start } => mig.create_gpu_instance(profile, start),
            Action::CreateComputeInstance { gpu_instance } => {
                mig.create_compute_instance(gpu_instance)
            }
            Action::DestroyComputeInstance { gpu_instance, id } => {
                mig.destroy_compute_instance(gpu_instance, id)
            }
            Action::DestroyGpuInstance { id } => mig.destroy_gpu_instance(id),
        }?;
        // A change of mode may have unbound the GPU.
        open()?.layout()
    };
    match (call.action, act().map_err(|error| classify(call.action, error))?) {
        (Action::SetMode(wanted), layout) if layout.enabled != wanted => Err(Error::NeedsReset),
        (_, layout) => Ok(layout),
    }
}

fn classify(action: Action, error: NvmlError) -> Error {
    match error {
        error if unsupported(&error) => Error::Unsupported,
        NvmlError::InvalidArg | NvmlError::NotFound => Error::Invalid,
        NvmlError::UnexpectedVariant(INSUFFICIENT_RESOURCES) => Error::NoRoom,
        NvmlError::InUse => Error::InUse,
        NvmlError::ResetRequired if matches!(action, Action::SetMode(_)) => Error::NeedsReset,
        NvmlError::NoPermission => Error::Failed(format!(
            "NVML is not allowed to {action}; the daemon must run as root, and a container must \
             be privileged"
        )),
        error => Error::Failed(format!("NVML cannot {action} ({error}); see the kernel log")),
    }
}

/// Asks for each profile constant in turn, and keeps those that the GPU has.
fn each_kind<T>(mut ask: impl FnMut(u32) -> Result<T>) -> Result<Vec<T>> {
    let mut found = Vec::new();
    for kind in 0..KINDS {
        match ask(kind) {
            Ok(profile) => found.push(profile),
            // NVIDIA's own tools also go on after an invalid argument.
            Err(NvmlError::NotSupported | NvmlError::InvalidArg) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(found)
}

/// Has a call fill a list, and say how much of it.
fn list<T: Copy>(blank: T, fill: impl FnOnce(*mut T, &mut u32) -> u32) -> Result<Vec<T>> {
    let (mut items, mut count) = (vec![blank; ROOM], ROOM as u32);
    nvml_try(fill(items.as_mut_ptr(), &mut count))?;
    items.truncate(count as usize);
    Ok(items)
}

macro_rules! function {
    ($mig:expr, $name:ident) => {
        nvml_sym($mig.gpu.nvml().lib().$name.as_ref())?
    };
}

impl Mig<'_> {
    fn layout(&self) -> Result<Layout> {
        let mode = self.gpu.mig_mode()?;
        let (enabled, profiles) = (mode.current != 0, each_kind(|kind| self.profile(kind))?);
        let mut instances = Vec::new();
        if enabled {
            for profile in &profiles {
                instances.extend(self.gpu_instances(profile.id)?);
            }
        }
        instances.sort_by_key(|instance| instance.start);
        Ok(Layout { enabled, pending: mode.pending != 0, profiles, instances })
    }

    /// Only this first version of the call is promised to work while MIG mode is off.
    fn profile(&self, kind: u32) -> Result<Profile> {
        let call = function!(self, nvmlDeviceGetGpuInstanceProfileInfo);
        // SAFETY: the record is all integers, so zeros are valid, and the call fills that one.
        let info = unsafe {
            let mut info = mem::zeroed();
            nvml_try(call(self.gpu.handle(), kind, &mut info))?;
            info
        };
        let placements = self.placements(info.id)?;
        Ok(Profile {
            id: info.id,
            kind,
            name: self.profile_name(kind).ok(),
            compute_slices: info.sliceCount,
            memory: info.memorySizeMB << 20,
            most: info.instanceCount,
            size: placements.first().ok_or(NvmlError::NotSupported)?.size,
            starts: placements.iter().map(|placement| placement.start).collect(),
        })
    }

    fn profile_name(&self, kind: u32) -> Result<String> {
        let call = function!(self, nvmlDeviceGetGpuInstanceProfileInfoV);
        let version = version::<NamedProfile>(2);
        let mut info = NamedProfile { version, counts: [0; 10], memory: 0, name: [0; 96] };
        // SAFETY: the record is laid out as its version says.
        nvml_try(unsafe { call(self.gpu.handle(), kind, (&raw mut info).cast()) })?;
        let name = CStr::from_bytes_until_nul(&info.name).or(Err(NvmlError::NoData))?;
        Ok(name.to_str()?.into())
    }

    fn placements(&self, profile: u32) -> Result<Vec<Placement>> {
        let call = function!(self, nvmlDeviceGetGpuInstancePossiblePlacements_v2);
        // SAFETY: the list has room for all placements, and they are laid out as the call expects.
        list(Placement::default(), |items, count| unsafe {
            call(self.gpu.handle(), profile, items.cast(), count)
        })
    }

    fn gpu_instances(&self, profile: u32) -> Result<Vec<GpuInstance>> {
        let call = function!(self, nvmlDeviceGetGpuInstances);
        // SAFETY: the list has room for the handles of all instances.
        let handles = list::<Handle>(ptr::null_mut(), |items, count| unsafe {
            call(self.gpu.handle(), profile, items.cast(), count)
        })?;
        let call = function!(self, nvmlGpuInstanceGetInfo);
        let describe = |handle: Handle| {
            // SAFETY: the record is integers and a pointer, so zeros are valid.
            let info = unsafe {
                let mut info = mem::zeroed();
                nvml_try(call(handle.cast(), &mut info))?;
                info
            };
            let compute_instances = self.compute_instances(handle)?;
            Ok(GpuInstance { id: info.id, profile, start: info.placement.start, compute_instances })
        };
        handles.into_iter().map(describe).collect()
    }

    fn compute_profiles(&self, gpu_instance: Handle) -> Result<Vec<ComputeProfile>> {
        let call = function!(self, nvmlGpuInstanceGetComputeInstanceProfileInfo);
        each_kind(|kind| {
            // SAFETY: the record is all integers, so zeros are valid, and the call fills that one.
            let info = unsafe {
                let mut info = mem::zeroed();
                nvml_try(call(gpu_instance.cast(), kind, SHARED_ENGINES, &mut info))?;
                info
            };
            Ok(ComputeProfile { id: info.id, multiprocessors: info.multiprocessorCount })
        })
    }

    fn compute_instances(&self, gpu_instance: Handle) -> Result<Vec<u32>> {
        let call = function!(self, nvmlGpuInstanceGetComputeInstances);
        let describe = function!(self, nvmlComputeInstanceGetInfo_v2);
        let mut ids = Vec::new();
        for profile in self.compute_profiles(gpu_instance)? {
            // SAFETY: the list has room for the handles of all instances.
            let handles = list::<Handle>(ptr::null_mut(), |items, count| unsafe {
                call(gpu_instance.cast(), profile.id, items.cast(), count)
            })?;
            for handle in handles {
                // SAFETY: the record is integers and pointers, so zeros are valid.
                let info = unsafe {
                    let mut info = mem::zeroed();
                    nvml_try(describe(handle.cast(), &mut info))?;
                    info
                };
                ids.push(info.id);
            }
        }
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    fn set_mode(&self, enabled: bool) -> Result<()> {
        let call = function!(self, nvmlDeviceSetMigMode);
        let mut activation = 0;
        // SAFETY: the call writes one integer.
        nvml_try(unsafe { call(self.gpu.handle(), enabled.into(), &mut activation) })?;
        nvml_try(activation)
    }

    fn create_gpu_instance(&self, profile: u32, start: u32) -> Result<()> {
        let mut placements = self.placements(profile)?.into_iter();
        let placement = placements.find(|it| it.start == start).ok_or(NvmlError::InvalidArg)?;
        let call = function!(self, nvmlDeviceCreateGpuInstanceWithPlacement);
        let mut made = ptr::null_mut();
        // SAFETY: the call reads one placement, and writes one handle.
        nvml_try(unsafe {
            call(self.gpu.handle(), profile, (&raw const placement).cast(), &mut made)
        })
    }

    fn gpu_instance(&self, id: u32) -> Result<Handle> {
        let call = function!(self, nvmlDeviceGetGpuInstanceById);
        let mut handle = ptr::null_mut();
        // SAFETY: the call writes one handle.
        nvml_try(unsafe { call(self.gpu.handle(), id, &mut handle) })?;
        Ok(handle.cast())
    }

    /// Two profiles can have all of the compute slices and yet differ in size, so this goes by
    /// multiprocessors. Of equals, the first is the ordinary one.
    fn create_compute_instance(&self, gpu_instance: u32) -> Result<()> {
        let parent = self.gpu_instance(gpu_instance)?;
        let profiles = self.compute_profiles(parent)?.into_iter().rev();
        let whole = profiles.max_by_key(|it| it.multiprocessors).ok_or(NvmlError::NotSupported)?;
        let call = function!(self, nvmlGpuInstanceCreateComputeInstance);
        let mut made = ptr::null_mut();
        // SAFETY: the call writes one handle.
        nvml_try(unsafe { call(parent.cast(), whole.id, &mut made) })
    }

    fn destroy_compute_instance(&self, gpu_instance: u32, id: u32) -> Result<()> {
        let parent = self.gpu_instance(gpu_instance)?;
        let find = function!(self, nvmlGpuInstanceGetComputeInstanceById);
        let destroy = function!(self, nvmlComputeInstanceDestroy);
        let mut handle = ptr::null_mut();
        // SAFETY: the first call writes one handle, which is not used after the second.
        unsafe {
            nvml_try(find(parent.cast(), id, &mut handle))?;
            nvml_try(destroy(handle))
        }
    }

    fn destroy_gpu_instance(&self, id: u32) -> Result<()> {
        let (handle, call) = (self.gpu_instance(id)?, function!(self, nvmlGpuInstanceDestroy));
        // SAFETY: the handle is not used afterwards.
        nvml_try(unsafe { call(handle.cast()) })
    }
}
