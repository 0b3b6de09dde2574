//! Describes each device.

use hostler_sdk::discovery::{identify, last_known};
use hostler_sdk::sysfs::{self, Entry};
use hostler_sdk::{Attributes, Device, Result};

use crate::{CLASS, layout};

pub const SERIAL: &str = "serial";
/// Physical cores.
pub const CORES: &str = "cores";
/// The number of its first physical core, for a process that can open every device.
pub const FIRST_CORE: &str = "first-core";
/// How many physical cores may form one logical core, like `1,2`.
pub const LNC_SIZES: &str = "lnc-sizes";
const NEIGHBOURS: &str = "connected-devices";

pub fn all() -> Result<Vec<Device>> {
    let version = Entry::at("/sys/module/neuron").line("version");
    let mut devices =
        sysfs::devices(CLASS, "neuron", "aws.amazon.com/neuron", "accelerator", describe)?;
    for (position, device) in (0..).zip(&mut devices) {
        // All devices of a machine are of one kind.
        device.set(FIRST_CORE, device.attributes.integer(CORES).map(|cores| position * cores));
        device.set("driver-version", version.clone());
    }
    identify(&mut devices, "NEURON-", SERIAL);
    Ok(devices)
}

pub fn neighbours(device: &Device) -> Vec<u32> {
    indexes(device.attributes.text(NEIGHBOURS).unwrap_or_default())
}

fn indexes(list: &str) -> Vec<u32> {
    // The driver has at most 64 devices.
    list.split(',').filter_map(|index| index.trim().parse().ok()).take(64).collect()
}

fn describe(device: &mut Device, entry: &Entry) {
    let class = Entry::at(format!("/sys/class/{CLASS}"));
    device.set_node(format!("/dev/neuron{}", device.index));
    // The file is empty while the firmware does not answer.
    let serial = entry.hex("info/serial_number").map(|serial| format!("{serial:016x}"));
    device.set(SERIAL, last_known(&entry.path, serial));

    let name = entry.line("info/architecture/device_name");
    device.model = format!("AWS {}", name.as_deref().unwrap_or("Neuron device"));
    let gib = class.parse::<u16>("neuron_soc/hbm_capacity").or(match name.as_deref() {
        Some("Inferentia") => Some(8),
        Some("Inferentia2" | "Trainium1") => Some(32),
        Some("Trainium2") => Some(96),
        _ => None,
    });
    device.set("memory", gib.map(|gib| i64::from(gib) << 30));

    let cores = class.parse("platform/num_cores_per_chip").or_else(|| entry.parse("core_count"));
    match cores {
        Some(cores @ 1_u8..) => device.set(CORES, Some(i64::from(cores))),
        _ => device.withheld = Some("the driver does not say how many cores it has".into()),
    }
    let sizes = match class.line("platform/supported_lnc_degrees") {
        Some(sizes) => sizes.replace(' ', ","),
        None if name.as_deref() == Some("Trainium2") => "1,2".into(),
        None => "1".into(),
    };
    device.set(LNC_SIZES, Some(sizes));

    let neighbours = layout::connected_devices(entry).map(|list| indexes(&list));
    let list = |indexes: Vec<u32>| Vec::from_iter(indexes.iter().map(u32::to_string)).join(",");
    device.set(NEIGHBOURS, neighbours.map(list));
    // The driver counts a process's cores from its first device on, as if it had the next ones too.
    device.set("connected-by", Some("consecutive"));
    locate(device, entry);
}

/// sysfs does not lead to the device's PCI function, but it may lead to the NIC beside it.
fn locate(device: &mut Device, entry: &Entry) {
    if device.pci.is_none()
        && let Some(nic) = Entry::at(entry.file("neuron_core0/info/efa_device")).function()
    {
        device.numa_node = nic.numa_node();
        device.set("cpus", nic.cpus());
    }
}
