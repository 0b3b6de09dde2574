//! The MIG instances that exist. Making and removing them is left to `nvidia-smi`.

use hostler_sdk::nvml::{Gpu, Instance};
use hostler_sdk::{Attribute, Attributes, Device, DeviceNode, Scope, files};

pub const CLASS: &str = "mig";
const MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";

/// The instances of `gpus`, numbered through. Each is placed like its card in `cards`.
pub fn instances(gpus: &[Gpu], cards: &[Device]) -> Vec<Device> {
    let mut devices = Vec::new();
    // The file has thousands of lines, and most nodes have no use for it.
    let mut minors = None;
    for gpu in gpus {
        let Some(card) = cards.iter().find(|card| card.id == gpu.uuid) else { continue };
        let whole = gpu.attributes.flag("mig-enabled") == Some(false);
        for instance in gpu.instances.iter().filter(|_| !whole) {
            let minors = minors.get_or_insert_with(|| files::text(MINORS).map_err(String::from));
            let mut device = describe(instance, card, devices.len() as u32);
            match minors
                .as_deref()
                .map_err(String::clone)
                .and_then(|minors| capabilities(minors, gpu, instance))
            {
                Ok(nodes) => device.nodes.extend(nodes),
                Err(why) => device.withheld = Some(why),
            }
            devices.push(device);
        }
    }
    devices
}

fn describe(instance: &Instance, card: &Device, index: u32) -> Device {
    let name = instance.attributes.text("name");
    let profile = name.and_then(profile);
    let inherited = card.attributes.iter().filter(|attribute| attribute.name != "memory");
    let memory = instance.attributes.iter().filter(|attribute| attribute.name == "memory");
    let ids = [
        Attribute::new("gpu-instance", i64::from(instance.gpu_instance)),
        Attribute::new("compute-instance", i64::from(instance.compute_instance)),
    ];
    let resource = format!("nvidia.com/mig-{}", profile.as_deref().unwrap_or("unknown"));
    Device {
        model: name.unwrap_or(&card.model).into(),
        pci: card.pci.clone(),
        numa_node: card.numa_node,
        parent: Some(card.id.clone()),
        // Devices of one resource stand in for each other, which these may not.
        withheld: profile.is_none().then(|| "NVML does not give its MIG profile".into()),
        nodes: card.nodes.clone(),
        attributes: inherited.chain(memory).cloned().chain(ids).collect(),
        ..Device::new(&instance.uuid, index, &resource, CLASS)
    }
}

/// A resource's name has no room for the `+` of `1g.10gb+me` or the commas of a longer list.
fn profile(name: &str) -> Option<String> {
    let (_, profile) = name.rsplit_once("MIG ")?;
    Some(profile.trim().to_ascii_lowercase().replace(['+', ','], "."))
}

/// The driver names a card here by its minor, not by its index.
fn capabilities(minors: &str, gpu: &Gpu, instance: &Instance) -> Result<[DeviceNode; 2], String> {
    let node = |name: String, scope| {
        let mut entries = minors.lines().filter_map(|line| line.strip_prefix(name.as_str()));
        let minor = entries.find_map(|minor| minor.trim().parse::<u32>().ok());
        let minor = minor.ok_or_else(|| format!("{MINORS} has no entry for {name}"))?;
        Ok::<_, String>(DeviceNode::new(format!("/dev/nvidia-caps/nvidia-cap{minor}"), scope))
    };
    let gpu_instance = format!("gpu{}/gi{}", gpu.minor, instance.gpu_instance);
    Ok([
        // Several compute instances may be cut from one GPU instance.
        node(format!("{gpu_instance}/access"), Scope::Shared)?,
        node(format!("{gpu_instance}/ci{}/access", instance.compute_instance), Scope::Exclusive)?,
    ])
}

/// The part of a card that a process, an event or a device is in. An id that is absent means all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Part {
    pub gpu_instance: Option<i64>,
    pub compute_instance: Option<i64>,
}

impl Part {
    pub fn of(attributes: &[Attribute]) -> Self {
        Self {
            gpu_instance: attributes.integer("gpu-instance"),
            compute_instance: attributes.integer("compute-instance"),
        }
    }

    pub fn of_instance(instance: &Instance) -> Self {
        Self {
            gpu_instance: Some(instance.gpu_instance.into()),
            compute_instance: Some(instance.compute_instance.into()),
        }
    }

    pub fn is_whole(self) -> bool {
        self.gpu_instance.is_none()
    }

    pub fn contains(self, other: Self) -> bool {
        let within = |ours: Option<i64>, theirs| ours.is_none() || ours == theirs;
        within(self.gpu_instance, other.gpu_instance)
            && within(self.compute_instance, other.compute_instance)
    }
}
