//! Finds the Intel GPUs that `i915` and `xe` drive, and their virtual functions, and judges them.

mod device_nodes;
mod environment;
mod functions;
mod gpus;
mod health;
mod kernel_log;
mod memory;
mod products;
mod reset;
mod sensors;

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs};
use hostler_sdk::{Result, settings};

// Most machines have other Intel functions on PCI, so only a GPU driver shows that there is a GPU.
hostler_sdk::manifest!(
    r#"
name = "intel"
version = "0.1.0"
description = "Finds and judges Intel GPUs"
options = []
hardware = ["/sys/bus/pci/drivers/i915", "/sys/bus/pci/drivers/xe"]

[capabilities]
read = ["/sys/fs/cgroup/dmem.capacity"]
variables = ["ZE_AFFINITY_MASK", "ZE_ENABLE_PCI_ID_DEVICE_ORDER", "ZE_FLAT_DEVICE_HIERARCHY"]

[capabilities.write]
unbind = "{driver}/unbind"
reset = "{pci}/reset"
probe = "{bus}/drivers_probe"
"#
);
hostler_sdk::export_discovery!(Intel);
hostler_sdk::export_health!(Intel);
hostler_sdk::export_recovery!(Intel);

const INTEGRATED_AS_GPU: &str = "integrated-as-gpu";

pub struct Intel;

impl Discovery for Intel {
    fn discover() -> Result<Findings> {
        let (functions, mut notes) = functions::find()?;
        let integrated_as_gpu = settings::flag(INTEGRATED_AS_GPU)?.unwrap_or(false);
        let mut devices = gpus::list(&functions, integrated_as_gpu);
        notes.extend(device_nodes::deny_others(&mut devices));
        notes.extend(settings::unknown(&[INTEGRATED_AS_GPU]));
        // Neither driver shows in sysfs where an Xe Link leads.
        Ok(Findings { notes, ..Findings::new(devices, Vec::new()) })
    }

    fn environment(job: &Job) -> Result<Needs> {
        Ok(Needs::variables(environment::variables(job)))
    }
}
