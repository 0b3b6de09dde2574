//! Finds AMD GPUs and their compute partitions in the KFD topology, and judges them.

mod device_nodes;
mod environment;
mod gpus;
mod health;
mod integrated;
mod kernel_log;
mod kfd;
mod links;
mod losses;
mod partitioning;
mod ras;
mod readings;
mod reset;
mod sensors;
mod settings;
mod xgmi;

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs};
use hostler_sdk::{Device, Result};

// `/dev/kfd` and the nodes of further partitions hang from no PCI function, so the default grant
// does not cover them.
hostler_sdk::manifest!(
    r#"
name = "amd"
version = "0.1.0"
description = "Finds and judges AMD GPUs"
options = []
hardware = ["/sys/class/kfd"]

[capabilities]
nodes = ["/dev/kfd", "/dev/dri/renderD*", "/dev/dri/card*", "/dev/fb*"]
variables = ["GPU_DEVICE_ORDINAL"]
run.reset = ["/opt/rocm/bin/amd-smi", "reset", "--gpureset", "--gpu", "{gpu}"]

[capabilities.write]
partition = "{pci}/current_compute_partition"
"#
);
hostler_sdk::export_discovery!(Amd);
hostler_sdk::export_health!(Amd);
hostler_sdk::export_partitioning!(Amd);
hostler_sdk::export_recovery!(Amd);

pub struct Amd;

impl Discovery for Amd {
    fn discover() -> Result<Findings> {
        let (nodes, mut notes) = kfd::gpu_nodes()?;
        notes.extend(settings::unknown());
        let devices = gpus::list(&nodes, settings::integrated_as_gpu()?);
        let links = links::between(&nodes, &devices);
        Ok(Findings { notes, ..Findings::new(devices, links) })
    }

    fn environment(job: &Job) -> Result<Needs> {
        Ok(environment::needs(job))
    }

    fn processes(device: &Device) -> Result<Option<Vec<u32>>> {
        let holders = readings::memory_by_process(device);
        Ok(holders.map(|holders| holders.into_iter().map(|(pid, _)| pid).collect()))
    }
}
