//! Finds AWS Inferentia and Trainium devices through the Neuron driver, judges them by its error
//! counters, and resets them.

mod cores;
mod devices;
mod health;
mod kernel_log;
mod layout;
mod reset;

use hostler_sdk::discovery::{self, Discovery, Findings, Job, Needs};
use hostler_sdk::{Result, settings};

// Only root may read the files under `read`. sysfs ties neither the nodes nor the log's lines to a
// PCI function.
hostler_sdk::manifest!(
    r#"
name = "neuron"
version = "0.1.0"
description = "Finds, judges and resets AWS Inferentia and Trainium devices"
options = ["lnc"]
hardware = ["/sys/class/neuron_device"]

[capabilities]
read = [
    "/sys/class/neuron_device/*/core_count",
    "/sys/class/neuron_device/*/connected_devices",
    "/sys/class/neuron_device/*/info/connected_devices",
    "/sys/class/neuron_device/*/reset",
    "/sys/class/neuron_device/*/ctrl/reset",
    "/sys/module/neuron/parameters/no_reset",
]
nodes = ["/dev/neuron*"]
variables = ["NEURON_LOGICAL_NC_CONFIG"]
kernel-log = ["neuron:nr_reset_thread_fn: nd", "DMA completion timeout on nd", "NEURON_HW_ERR="]
write.reset = "{node}/reset"
write.ctrl-reset = "{node}/ctrl/reset"
"#
);
hostler_sdk::export_discovery!(Neuron);
hostler_sdk::export_health!(Neuron);
hostler_sdk::export_recovery!(Neuron);

const CLASS: &str = "neuron_device";

pub struct Neuron;

impl Discovery for Neuron {
    fn discover() -> Result<Findings> {
        let devices = devices::all()?;
        let links = discovery::links(&devices, "neuronlink", devices::neighbours);
        Ok(Findings { notes: settings::unknown(&[]), ..Findings::new(devices, links) })
    }

    fn environment(job: &Job) -> Result<Needs> {
        cores::variables(job).map(Needs::variables)
    }
}
