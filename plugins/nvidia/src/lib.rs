//! Finds NVIDIA GPUs and their MIG instances, and judges their health, through the host's NVML
//! facade.

mod container;
mod driver;
mod environment;
mod fabric_manager;
mod gpus;
mod graphics;
mod health;
mod links;
mod mig;
mod partitioning;
mod reset;
mod settings;
#[cfg(test)]
mod tests;
mod usage;

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs};
use hostler_sdk::health::{Health, Occasion, Report, Verdict};
use hostler_sdk::nvml::{self, Snapshot};
use hostler_sdk::{Device, Result, pci};

use settings::Settings;
use usage::Seen;

// The driver's nodes have no entry in sysfs, so the default grant does not cover them.
hostler_sdk::manifest!(
    r#"
name = "nvidia"
version = "0.1.0"
description = "Finds NVIDIA GPUs and MIG instances, and judges their health"
options = []
hardware = ["/proc/driver/nvidia", "/sys/module/nvidia", "pci:10de"]

[capabilities]
nvml = true
mig = true
nodes = ["/dev/nvidia*", "/dev/nvidia-caps/nvidia-cap*", "/dev/nvidia-caps-imex-channels/channel0"]
variables = ["CUDA_DEVICE_ORDER", "CUDA_MPS_PIPE_DIRECTORY", "TRITON_LIBCUDA_PATH"]
mounts = ["/run/nvidia-persistenced", "/run/nvidia-fabricmanager", "/etc/OpenCL/vendors/nvidia.icd"]
driver-files = ["libcuda*", "libnv*", "nvidia-*", "nvidia/*"]
kernel-log = ["SXid (PCI:", "NVRM: loading NVIDIA"]
run.reset = ["/usr/bin/nvidia-smi", "--gpu-reset", "-i", "{gpu}"]
run.reset-all = ["/usr/bin/nvidia-smi", "--gpu-reset"]
run.persistence = ["/usr/bin/nvidia-smi", "-i", "{gpu}", "-pm", "{mode}"]
"#
);
hostler_sdk::export_discovery!(Nvidia);
hostler_sdk::export_health!(Nvidia);
hostler_sdk::export_recovery!(Nvidia);
hostler_sdk::export_partitioning!(Nvidia);

const VENDOR: u16 = 0x10de;
const DISPLAY_CLASS: u16 = 0x03;

pub struct Nvidia;

impl Discovery for Nvidia {
    fn discover() -> Result<Findings> {
        let (snapshot, absent) = match nvml::latest() {
            Ok(snapshot) => (snapshot, None),
            Err(error @ nvml::Error::Absent(_)) => {
                let empty =
                    Snapshot { driver_version: String::new(), gpus: vec![], failures: vec![] };
                (empty, Some(explain(error)))
            }
            Err(error) => return Err(explain(error)),
        };
        let cards = driver::cards_missing_from(&snapshot)?;
        let (mut devices, mut notes) = gpus::list(&snapshot, &cards, absent.as_deref());
        let channel = driver::common_imex_channel();
        for device in &mut devices {
            device.nodes.extend(channel.clone());
            if let Some(function) = device.pci.clone().map(pci::Function::at) {
                function.locate(device);
                let gpu = snapshot.gpus.iter().find(|gpu| gpu.uuid == device.id);
                graphics::add_nodes(device, &function, gpu);
            }
        }
        if devices.is_empty() && notes.is_empty() {
            notes.extend(why_none(absent.as_deref()));
        } else {
            notes.extend(absent);
        }
        notes.extend(Settings::read().complaints);
        devices.extend(mig::instances(&snapshot.gpus, &devices));
        fabric_manager::withhold(&mut devices, &snapshot);
        let links = links::between(&snapshot.gpus, &devices);
        Ok(Findings { notes, ..Findings::new(devices, links) })
    }

    fn environment(job: &Job) -> Result<Needs> {
        Ok(environment::needs(job))
    }

    fn processes(device: &Device) -> Result<Option<Vec<u32>>> {
        let snapshot = match nvml::latest() {
            Ok(snapshot) => snapshot,
            Err(nvml::Error::Absent(_)) => return Ok(None),
            Err(error) => return Err(explain(error)),
        };
        Ok(Seen::find(&snapshot, device).and_then(|seen| seen.computing()))
    }
}

impl Health for Nvidia {
    fn check(
        device: &Device,
        occasion: &Occasion,
        _: Option<&Verdict>,
        state: &[u8],
    ) -> Result<Report> {
        health::check(device, occasion, state)
    }
}

fn explain(error: nvml::Error) -> String {
    match error {
        nvml::Error::Absent(why) => match driver::module_version() {
            Some(version) => format!("the kernel module is version {version}, and {why}"),
            None => why,
        },
        nvml::Error::Failed(why) => why,
        nvml::Error::Denied => "the plugin has not been granted nvml".into(),
    }
}

/// `None` on a node that has no NVIDIA card, or only cards on VFIO, where nothing is amiss.
fn why_none(absent: Option<&str>) -> Option<String> {
    let note = format!("no NVIDIA GPUs: {}", absent.unwrap_or("the driver reports none"));
    let functions = pci::of_vendor(VENDOR).unwrap_or_default();
    let cards = functions.iter().filter(|f| f.class().is_some_and(|c| c >> 8 == DISPLAY_CLASS));
    let (passed_through, cards): (Vec<_>, Vec<_>) =
        cards.partition(|card| card.driver().is_some_and(|driver| driver.contains("vfio")));
    let addresses: Vec<&str> = cards.iter().map(|card| card.address.as_str()).collect();
    if addresses.is_empty() {
        // The module loads only where it finds a GPU, which need not be on the PCI bus. It stays
        // loaded when its cards move to VFIO.
        return (passed_through.is_empty() && driver::module_version().is_some()).then_some(note);
    }
    let addresses = addresses.join(", ");
    Some(format!("{note}; the PCI bus has NVIDIA cards at {addresses}, so check the driver"))
}
