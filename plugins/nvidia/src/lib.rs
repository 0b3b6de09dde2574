//! Finds NVIDIA GPUs and their MIG instances, and judges their health, through the host's NVML
//! facade.

mod container;
mod driver;
mod environment;
mod gpus;
mod health;
mod links;
mod mig;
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

[capabilities]
nvml = true
nodes = ["/dev/nvidia*", "/dev/nvidia-caps/nvidia-cap*"]
variables = ["CUDA_DEVICE_ORDER"]
mounts = ["/run/nvidia-persistenced", "/run/nvidia-fabricmanager"]
driver-files = ["libcuda*", "libnv*", "nvidia-*", "nvidia/*"]
"#
);
hostler_sdk::export_discovery!(Nvidia);
hostler_sdk::export_health!(Nvidia);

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
        for device in &mut devices {
            if let Some(address) = device.pci.clone() {
                pci::Function::at(address).locate(device);
            }
        }
        if devices.is_empty() && notes.is_empty() {
            notes.push(why_none(absent.as_deref()));
        } else {
            notes.extend(absent);
        }
        notes.extend(Settings::read().complaints);
        devices.extend(mig::instances(&snapshot.gpus, &devices));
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
        let processes = Seen::find(&snapshot, device).and_then(|seen| seen.processes());
        Ok(processes.map(|processes| processes.iter().map(|process| process.pid).collect()))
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

fn why_none(absent: Option<&str>) -> String {
    let mut note = format!("no NVIDIA GPUs: {}", absent.unwrap_or("the driver reports none"));
    let functions = pci::of_vendor(VENDOR).unwrap_or_default();
    let cards = functions.iter().filter(|f| f.class().is_some_and(|c| c >> 8 == DISPLAY_CLASS));
    let addresses: Vec<&str> = cards.map(|card| card.address.as_str()).collect();
    if !addresses.is_empty() {
        let addresses = addresses.join(", ");
        note += &format!("; the PCI bus has NVIDIA cards at {addresses}, so check the driver");
    }
    note
}
