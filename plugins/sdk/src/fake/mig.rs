//! The fake machine's side of `mig`. It makes each change that it is asked for, and checks no
//! placement: a simulated node does that.

use std::collections::BTreeMap;

use super::control::note;
use super::{Machine, STATE};
use crate::mig::{Error, GpuInstance, Layout};

#[derive(Default)]
pub(super) struct Gpus {
    layouts: BTreeMap<String, Layout>,
    failures: BTreeMap<String, Error>,
}

impl Machine {
    /// Gives the GPU with this UUID a MIG layout. Changes show in [`Machine::actions`], like
    /// `GPU-a create-gpu-instance 19 0`. They do not show in NVML's snapshot.
    pub fn mig(&self, gpu: &str, layout: Layout) -> &Self {
        STATE.with_borrow_mut(|state| state.mig.layouts.insert(gpu.into(), layout));
        self
    }

    /// Makes the next call of a function fail. It is named as in the WIT: `set-mode`.
    pub fn mig_fails(&self, function: &str, error: Error) -> &Self {
        STATE.with_borrow_mut(|state| state.mig.failures.insert(function.into(), error));
        self
    }
}

fn call(
    gpu: &str,
    function: &str,
    change: impl FnOnce(&mut Layout) -> Option<()>,
) -> Result<Layout, Error> {
    STATE.with_borrow_mut(|state| {
        if let Some(error) = state.mig.failures.remove(function) {
            return Err(error);
        }
        let layout = state.mig.layouts.get_mut(gpu).ok_or(Error::Unsupported)?;
        change(layout).ok_or(Error::Invalid)?;
        Ok(layout.clone())
    })
}

fn within(layout: &mut Layout, id: u32) -> Option<&mut Vec<u32>> {
    Some(&mut layout.instances.iter_mut().find(|it| it.id == id)?.compute_instances)
}

/// How the GPU can be split, and how it is.
pub fn read(gpu: &str) -> Result<Layout, Error> {
    call(gpu, "read", |_| Some(()))
}

/// Turns MIG mode on or off.
pub fn set_mode(gpu: &str, enabled: bool) -> Result<Layout, Error> {
    note(gpu, "set-mode", &enabled.to_string());
    call(gpu, "set-mode", |layout| {
        (layout.enabled, layout.pending) = (enabled, enabled);
        Some(())
    })
}

/// `profile` is the profile's id, and `start` a memory slice.
pub fn create_gpu_instance(gpu: &str, profile: u32, start: u32) -> Result<Layout, Error> {
    note(gpu, "create-gpu-instance", &format!("{profile} {start}"));
    call(gpu, "create-gpu-instance", |layout| {
        let id = (0..).find(|&id| layout.instances.iter().all(|it| it.id != id))?;
        layout.instances.push(GpuInstance { id, profile, start, compute_instances: Vec::new() });
        Some(())
    })
}

/// Makes a compute instance that has all of the GPU instance.
pub fn create_compute_instance(gpu: &str, gpu_instance: u32) -> Result<Layout, Error> {
    note(gpu, "create-compute-instance", &gpu_instance.to_string());
    call(gpu, "create-compute-instance", |layout| within(layout, gpu_instance).map(|it| it.push(0)))
}

/// No process may be using it.
pub fn destroy_compute_instance(gpu: &str, gpu_instance: u32, id: u32) -> Result<Layout, Error> {
    note(gpu, "destroy-compute-instance", &format!("{gpu_instance} {id}"));
    call(gpu, "destroy-compute-instance", |layout| {
        within(layout, gpu_instance).map(|ids| ids.retain(|&other| other != id))
    })
}

/// It must have no compute instance.
pub fn destroy_gpu_instance(gpu: &str, id: u32) -> Result<Layout, Error> {
    note(gpu, "destroy-gpu-instance", &id.to_string());
    call(gpu, "destroy-gpu-instance", |layout| {
        let at = layout.instances.iter().position(|it| it.id == id)?;
        layout.instances.remove(at);
        Some(())
    })
}
