//! Splits NVIDIA GPUs, for a plugin with the capability `mig = true`. A GPU is named by its UUID.
//!
//! All but [`read`] work only on the card of a step, and give the layout that they leave.

pub use host::{
    create_compute_instance, create_gpu_instance, destroy_compute_instance, destroy_gpu_instance,
    read, set_mode,
};

#[cfg(target_arch = "wasm32")]
use crate::bindings::mig::hostler::plugin::mig as host;
pub use crate::bindings::mig::hostler::plugin::mig::{Error, GpuInstance, Layout, Profile};
#[cfg(not(target_arch = "wasm32"))]
use crate::fake::mig as host;
