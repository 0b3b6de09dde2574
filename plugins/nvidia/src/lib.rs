//! Finds NVIDIA GPUs through the host's NVML facade.

mod driver;
mod environment;
mod gpus;
mod links;

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs};
use hostler_sdk::nvml::{self, Snapshot};
use hostler_sdk::{Device, Result, pci};

// The driver's nodes have no entry in sysfs, so the default grant does not cover them.
hostler_sdk::manifest!(
    r#"
name = "nvidia"
version = "0.1.0"
description = "Finds NVIDIA GPUs"

[capabilities]
nvml = true
nodes = ["/dev/nvidia*"]
variables = ["CUDA_DEVICE_ORDER"]
"#
);
hostler_sdk::export_discovery!(Nvidia);

const VENDOR: u16 = 0x10de;
const DISPLAY_CLASS: u16 = 0x03;

pub struct Nvidia;

impl Discovery for Nvidia {
    fn discover() -> Result<Findings> {
        let (snapshot, absent) = match nvml::latest() {
            Ok(snapshot) => (snapshot, None),
            Err(nvml::Error::Absent(why)) => {
                let empty =
                    Snapshot { driver_version: String::new(), gpus: vec![], failures: vec![] };
                (empty, Some(why))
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
        }
        let links = links::between(&snapshot.gpus, &devices);
        Ok(Findings { notes, ..Findings::new(devices, links) })
    }

    fn environment(job: &Job) -> Result<Needs> {
        Ok(environment::needs(job))
    }

    fn processes(device: &Device) -> Result<Option<Vec<u32>>> {
        let gpus = match nvml::latest() {
            Ok(snapshot) => snapshot.gpus,
            Err(nvml::Error::Absent(_)) => return Ok(None),
            Err(error) => return Err(explain(error)),
        };
        let processes =
            gpus.into_iter().find(|gpu| gpu.uuid == device.id).and_then(|g| g.processes);
        Ok(processes.map(|processes| processes.iter().map(|process| process.pid).collect()))
    }
}

fn explain(error: nvml::Error) -> String {
    match error {
        nvml::Error::Absent(why) | nvml::Error::Failed(why) => why,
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
