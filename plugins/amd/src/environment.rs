//! The variables that point ROCm at a job's GPUs.

use hostler_sdk::discovery::{Job, Needs, Variable};
use hostler_sdk::{Attributes, Device};

use crate::gpus::UUID;

const ROCR: &str = "ROCR_VISIBLE_DEVICES";

/// Each layer of ROCm filters what the one below has left, so at most the lowest is set.
pub fn needs(job: &Job) -> Needs {
    let mut needs =
        Needs::variables(["HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"].map(Variable::remove));
    if !job.devices.is_empty() {
        // HIP obeys it too. In a job with no AMD GPU, it is another vendor's business.
        needs.variables.push(Variable::remove("CUDA_VISIBLE_DEVICES"));
    }
    needs.variables.push(if job.isolated && !job.devices.is_empty() {
        // ROCm sees only the GPUs whose render node it may open.
        Variable::remove(ROCR)
    } else {
        Variable::list(ROCR, job.devices.iter().map(name))
    });
    needs
}

/// A partition shares its UUID with its siblings, so it goes by its index.
fn name(device: &Device) -> String {
    device.attributes.text(UUID).map_or_else(|| device.index.to_string(), String::from)
}
