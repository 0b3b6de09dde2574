//! The MIG instances that exist.

use std::collections::BTreeSet;

use hostler_sdk::nvml::{Gpu, Instance};
use hostler_sdk::{Attribute, Attributes, Device, DeviceNode, Scope, files};

use crate::graphics;

pub const CLASS: &str = "mig";
const MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";
const OF_THE_CARD: [&str; 4] =
    ["memory", "memory-reserved", "advice.persistence", "drives-display"];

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
    let inherited = card.attributes.iter().filter(|it| !OF_THE_CARD.contains(&it.name.as_str()));
    let memory = instance.attributes.iter().filter(|attribute| attribute.name == "memory");
    let ids = [
        Attribute::new("gpu-instance", i64::from(instance.gpu_instance)),
        Attribute::new("compute-instance", i64::from(instance.compute_instance)),
    ];
    // Only a profile like `1g.24gb+gfx` can draw.
    let draws =
        profile.as_deref().is_some_and(|it| it.split(['.', '+', ',']).any(|part| part == "gfx"));
    let nodes = card.nodes.iter().filter(|node| draws || !graphics::is_node(&node.path));
    let resource = resource(profile.as_deref().unwrap_or("unknown"));
    Device {
        model: name.unwrap_or(&card.model).into(),
        pci: card.pci.clone(),
        numa_node: card.numa_node,
        parent: Some(card.id.clone()),
        // Devices of one resource stand in for each other, which these may not.
        withheld: profile.is_none().then(|| "NVML does not give its MIG profile".into()),
        nodes: nodes.cloned().collect(),
        attributes: inherited.chain(memory).cloned().chain(ids).collect(),
        ..Device::new(&instance.uuid, index, &resource, CLASS)
    }
}

fn profile(name: &str) -> Option<String> {
    let (_, profile) = name.rsplit_once("MIG ")?;
    Some(profile.trim().to_ascii_lowercase())
}

/// A resource's name has no room for the `+` of `1g.10gb+me` or the commas of a longer list.
pub fn resource(profile: &str) -> String {
    format!("nvidia.com/mig-{}", profile.replace(['+', ','], "."))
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

/// What a job's user should know if one CUDA process cannot use all of these devices.
pub fn enumeration_warning(devices: &[Device]) -> Option<String> {
    let instances = Vec::from_iter(devices.iter().filter(|device| device.class == CLASS));
    let version = instances.first()?.attributes.text("driver-version").unwrap_or_default();
    let release = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    let gpu_instances = BTreeSet::from_iter(
        instances.iter().map(|it| (&it.parent, it.attributes.integer("gpu-instance"))),
    );
    let limit = if release.is_some_and(|release| release < 570) && devices.len() > 1 {
        format!(
            "with driver {version}, a CUDA process that sees a MIG instance sees no other device"
        )
    } else if gpu_instances.len() < instances.len() {
        "a CUDA process sees only one of the MIG instances that share a GPU instance".into()
    } else {
        return None;
    };
    Some(format!("{limit}; start one process for each, with its id alone in CUDA_VISIBLE_DEVICES"))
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
