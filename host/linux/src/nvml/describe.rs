//! Asks NVML what one GPU is made of.

use hostler_core::Value;
use nvml_wrapper::Device;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT;

use super::answer::{fields, optional, present, required, unsupported};
use super::{Fault, Gpu, Instance, NvLink, raw, readings};

const MOST_NVLINKS: u32 = 36;

/// With its readings, but without its links and peers, which take many calls and seldom change.
pub fn gpu(index: u32, device: &Device) -> Result<Gpu, Fault> {
    let uuid = required("UUID", device.uuid())?;
    let address = required("PCI address", device.pci_info())?.bus_id;
    // A GPU of unknown mode must not pass for a whole one.
    let mig = match device.mig_mode() {
        Err(error) if unsupported(&error) => None,
        mode => Some(required("MIG mode", mode)?.current != 0),
    };
    let capability = optional(device.cuda_compute_capability())?;
    let capability = capability.map(|c| Value::Text(format!("{}.{}", c.major, c.minor)));
    let mut attributes = readings::of(device)?;
    attributes.extend(present([
        ("compute-capability", capability),
        ("mig-enabled", mig.map(Value::Flag)),
    ]));
    Ok(Gpu {
        index,
        uuid,
        name: optional(device.name())?.unwrap_or_else(|| "NVIDIA GPU".into()),
        pci: sysfs_address(&address).ok_or(Fault::Address(address))?,
        minor: required("minor number", device.minor_number())?,
        nvlinks: Vec::new(),
        peers: Vec::new(),
        instances: if mig == Some(true) { instances(device)? } else { Vec::new() },
        processes: readings::processes(device)?,
        attributes,
    })
}

pub fn nvlinks(device: &Device) -> Result<Vec<NvLink>, Fault> {
    let mut links = Vec::new();
    for number in 0..MOST_NVLINKS {
        let link = device.link_wrapper_for(number);
        if optional(link.is_active())? != Some(true) {
            continue;
        }
        links.push(NvLink {
            remote: optional(link.remote_pci_info())?.and_then(|pci| sysfs_address(&pci.bus_id)),
            to_switch: match optional(raw::remote_type(device, number))? {
                None | Some(raw::UNKNOWN) => is_on_a_switch(device)?,
                Some(kind) => kind == raw::SWITCH,
            },
            version: optional(link.version())?.filter(|&version| version != 0),
        });
    }
    Ok(links)
}

/// Older drivers do not say where each link ends, but count those that end at a switch.
fn is_on_a_switch(device: &Device) -> Result<bool, Fault> {
    let [count] = fields(device, [NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT])?;
    Ok(matches!(count, Some(1..)))
}

fn instances(device: &Device) -> Result<Vec<Instance>, Fault> {
    let mut instances = Vec::new();
    // The count is of slots. Any of them may be empty, or be emptied while we look.
    for slot in 0..optional(device.mig_device_count())?.unwrap_or(0) {
        let found = device
            .mig_device_by_index(slot)
            .and_then(|instance| Ok((instance.uuid()?, raw::instance_ids(&instance)?, instance)));
        if let Some((uuid, (gpu_instance, compute_instance), instance)) = optional(found)? {
            let name = optional(instance.name())?.map(Value::Text);
            let mut attributes = readings::memory(&instance)?;
            attributes.extend(present([("name", name)]));
            instances.push(Instance { uuid, gpu_instance, compute_instance, attributes });
        }
    }
    Ok(instances)
}

/// NVML writes `00000000:3B:00.0` for sysfs's `0000:3b:00.0`, and all ones for a switch that a
/// virtual machine cannot see.
fn sysfs_address(text: &str) -> Option<String> {
    let parts = text.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok());
    match parts.collect::<Option<Vec<_>>>()?[..] {
        [domain, bus @ ..=0xff, device @ ..=0x1f, function @ ..=7] => {
            Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"))
        }
        _ => None,
    }
}
