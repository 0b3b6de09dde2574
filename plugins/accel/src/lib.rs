//! Makes a plain device of each card in the kernel's `accel` class that has no plugin of its own.
//!
//! The class defines a node and nothing else, so there are no readings, and `pcie` does the resets.

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs, Variable};
use hostler_sdk::health::{Check, Examine};
use hostler_sdk::sysfs::{self, Entry};
use hostler_sdk::{Device, Result, Scope, files, settings};

hostler_sdk::manifest!(
    r#"
name = "accel"
version = "0.1.0"
description = "Finds the cards of the kernel's accel class"
options = []
hardware = ["/sys/class/accel/accel*"]

[capabilities]
nodes = ["/dev/accel/accel*"]
variables = ["ACCEL_DEVICE_NODES"]
"#
);
hostler_sdk::export_discovery!(Accel);
hostler_sdk::export_health!(Accel);

const INTEGRATED: &str = "integrated";
const VARIABLE: &str = "ACCEL_DEVICE_NODES";
/// These NPUs are PCI functions, but part of the processor.
const INTEGRATED_DRIVERS: [&str; 2] = ["intel_vpu", "amdxdna"];

pub struct Accel;

impl Discovery for Accel {
    fn discover() -> Result<Findings> {
        // A desktop's programs use an integrated NPU without asking, and the fence would stop them.
        let with_integrated = settings::flag(INTEGRATED)?.unwrap_or(false);
        let mut devices: Vec<Device> = Vec::new();
        for (index, entry) in sysfs::numbered("accel", "accel")? {
            let Some(driver) = entry.driver().filter(|driver| is_plain(&entry, driver)) else {
                continue;
            };
            let is_integrated =
                entry.function().is_none() || INTEGRATED_DRIVERS.contains(&&*driver);
            if is_integrated && !with_integrated {
                continue;
            }
            let device = describe(index, &entry, &driver, is_integrated);
            // Nothing says that the nodes of one piece of hardware can be kept apart.
            match devices.iter_mut().find(|other| other.id == device.id) {
                Some(same) => same.claim(device.nodes.iter().map(|it| &it.path), Scope::Exclusive),
                None => devices.push(device),
            }
        }
        let notes = settings::unknown(&[INTEGRATED]);
        Ok(Findings { notes, ..Findings::new(devices, Vec::new()) })
    }

    fn environment(job: &Job) -> Result<Needs> {
        Ok(Needs::variables([Variable::list_or_remove(VARIABLE, job.first_nodes())]))
    }
}

impl Examine for Accel {
    fn examine(check: &mut Check) -> Result<()> {
        // The one fault that the class can show is that the entry has gone.
        check.entry("accel");
        Ok(())
    }
}

/// Gaudi cards have their own plugin, and so does a GPU that has a node in this class too.
fn is_plain(entry: &Entry, driver: &str) -> bool {
    let class = entry.function().and_then(|function| function.class());
    driver != "habanalabs" && class.is_none_or(|class| class >> 8 != 0x03)
}

fn describe(index: u32, entry: &Entry, driver: &str, is_integrated: bool) -> Device {
    let resource = format!("accel/{}", fit(driver));
    let mut device =
        entry.device(index, &resource, if is_integrated { "npu" } else { "accelerator" });
    device.set_node(format!("/dev/accel/accel{index}"));
    device.model = fit(driver);
    device.set("driver", Some(fit(driver)));
    if let Some(function) = device.function() {
        if let Some((vendor, product)) = function.vendor().zip(function.device_id()) {
            device.model += &format!(" {vendor:04x}:{product:04x}");
        }
        // The host grants a function's other nodes only if its class is an accelerator's.
        if matches!(function.class(), Some(0x0b40 | 0x1200..=0x12ff)) {
            device.claim(function.nodes(), Scope::Exclusive);
        }
    } else if let Ok(path) = files::resolve(&entry.file("device")) {
        // A platform device is named after its address.
        device.id = format!("accel-{}-{}", fit(driver), fit(Entry::at(path).name()));
    }
    device
}

/// Within the host's rules for ids and for the names of resources.
fn fit(name: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "_.".contains(c) { c } else { '-' };
    name.chars().map(plain).take(48).collect::<String>().trim_matches(['-', '_', '.']).into()
}
