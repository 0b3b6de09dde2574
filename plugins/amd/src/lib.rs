//! Finds AMD GPUs and their compute partitions in the KFD topology, and judges them.

mod environment;
mod gpus;
mod health;
mod kernel_log;
mod kfd;
mod links;
mod ras;
mod readings;

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs};
use hostler_sdk::{Device, Result};

// `/dev/kfd` and the nodes of further partitions hang from no PCI function, so the default grant
// does not cover them.
hostler_sdk::manifest!(
    r#"
name = "amd"
version = "0.1.0"
description = "Finds and judges AMD GPUs"
hardware = ["/sys/class/kfd"]

[capabilities]
nodes = ["/dev/kfd", "/dev/dri/renderD*", "/dev/dri/card*"]
variables = ["GPU_DEVICE_ORDINAL"]
"#
);
hostler_sdk::export_discovery!(Amd);
hostler_sdk::export_health!(Amd);

pub struct Amd;

impl Discovery for Amd {
    fn discover() -> Result<Findings> {
        let (nodes, notes) = kfd::gpu_nodes()?;
        let devices = gpus::list(&nodes);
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
