//! Turns what NVML and the driver know into devices.

use hostler_sdk::nvml::{Failure, Gpu, Snapshot};
use hostler_sdk::{Attribute, Attributes, Device, DeviceNode, Scope};

use crate::driver::Card;

const CONTROL_NODES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];
const LASTING: [&str; 3] = ["memory", "memory-reserved", "compute-capability"];
const NO_INSTANCE: &str =
    "it is in MIG mode and has no instance; split it or make it whole with `hostler partition`";
const NO_PERSISTENCE: &str = "persistence mode is off, so the driver can take minutes to start \
                              whenever nothing has a GPU open; start nvidia-persistenced at boot, \
                              without --no-persistence-mode";

/// The snapshot's GPUs and the `cards` that it lacks, by index; and notes.
///
/// Those cards are listed and withheld, because a device that is not listed is denied to nobody.
pub fn list(
    snapshot: &Snapshot,
    cards: &[Card],
    absent: Option<&str>,
) -> (Vec<Device>, Vec<String>) {
    let mut devices: Vec<Device> =
        snapshot.gpus.iter().map(|gpu| described(gpu, &snapshot.driver_version)).collect();
    let undescribed =
        |failure: &&Failure| snapshot.gpus.iter().all(|gpu| gpu.index != failure.index);
    let failures = Vec::from_iter(snapshot.failures.iter().filter(undescribed));
    // NVML counts in bus order, so failures and cards pair up if there are as many of each.
    let paired = failures.len() == cards.len();
    let mut unused = (0..).filter(|&index| snapshot.gpus.iter().all(|gpu| gpu.index != index));
    for (position, card) in cards.iter().enumerate() {
        let (index, reason) = match (failures.get(position).filter(|_| paired), absent) {
            (Some(failure), _) => {
                (Some(failure.index), format!("NVML cannot describe it: {}", failure.reason))
            }
            (None, Some(why)) => (unused.next(), format!("NVML is not available: {why}")),
            (None, None) => {
                (unused.next(), "the driver has it, but NVML cannot describe it".into())
            }
        };
        let id = card.uuid.clone().unwrap_or_else(|| format!("nvidia-{}", card.pci));
        let model = card.model.as_deref().unwrap_or("NVIDIA GPU");
        let device = device(id, index.unwrap_or_default(), model, &card.pci, card.minor);
        devices.push(Device { withheld: Some(reason), ..device });
    }
    devices.sort_by_key(|device| device.index);
    let unpaired = failures.iter().filter(|_| !paired);
    let notes = unpaired.map(|f| format!("NVML cannot describe GPU {}: {}", f.index, f.reason));
    (devices, notes.collect())
}

fn described(gpu: &Gpu, driver_version: &str) -> Device {
    let mut device = device(gpu.uuid.clone(), gpu.index, &gpu.name, &gpu.pci, Some(gpu.minor));
    // Readings change from one snapshot to the next, and would make the node look changed.
    let lasting = |a: &&Attribute| LASTING.contains(&a.name.as_str());
    device.attributes.extend(gpu.attributes.iter().filter(lasting).cloned());
    device.attributes.push(Attribute::new("driver-version", driver_version));
    let capability = gpu.attributes.text("compute-capability").unwrap_or_default();
    device.attributes.extend(labels("gpu.compute", &["major", "minor"], capability));
    device.attributes.extend(labels("cuda.driver", &["major", "minor", "rev"], driver_version));
    if gpu.attributes.flag("persistence-mode") == Some(false) {
        device.attributes.push(Attribute::new("advice.persistence", NO_PERSISTENCE));
    }
    if !gpu.instances.is_empty() {
        let own = device.nodes.iter_mut().filter(|node| node.scope == Scope::Exclusive);
        own.for_each(|node| node.scope = Scope::Shared);
    } else if gpu.attributes.flag("mig-enabled") == Some(true) {
        device.withheld = Some(NO_INSTANCE.into());
    }
    device
}

/// The parts of a version, as pods written for NVIDIA's own device plugin select nodes by them.
fn labels(name: &str, parts: &[&str], version: &str) -> impl Iterator<Item = Attribute> {
    let parts = parts.iter().zip(version.split_terminator('.'));
    parts.map(move |(part, number)| Attribute::new(&format!("node-label.{name}.{part}"), number))
}

fn device(id: String, index: u32, model: &str, pci: &str, minor: Option<u32>) -> Device {
    let own = minor.map(|minor| DeviceNode::new(format!("/dev/nvidia{minor}"), Scope::Exclusive));
    let control = CONTROL_NODES.map(|path| DeviceNode::new(path, Scope::Control));
    Device {
        model: model.into(),
        pci: Some(pci.into()),
        nodes: own.into_iter().chain(control).collect(),
        ..Device::new(id, index, "nvidia.com/gpu", "gpu")
    }
}
