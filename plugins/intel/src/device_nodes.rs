//! Finds every node that reaches a GPU, and decides who may open it.

use hostler_sdk::{Device, Scope, sysfs};

use crate::functions::{Gpu, numbered};
use crate::gpus::is_left_to_desktop;

/// The classes of the nodes that no job needs, gravest first: the firmware's update channel, the
/// flash chip, the framebuffer, and the buses to the monitors and the card's own controllers.
const OTHER_CLASSES: [&str; 5] = ["mei", "mtd", "graphics", "drm_dp_aux_dev", "i2c-dev"];
/// The most that the host takes in one device's `denied-nodes`.
const MOST_DENIED: usize = 32;

pub fn claim(gpu: &Gpu, device: &mut Device) {
    let hardware = gpu.function.entry();
    let is_for_desktop = is_left_to_desktop(device);
    let has_display = !is_for_desktop && hardware.drives_display();
    device.set("drives-display", has_display.then_some(true));
    for (prefix, is_open) in [("renderD", is_for_desktop), ("card", is_for_desktop || has_display)]
    {
        let entries = numbered(&hardware, "drm", prefix);
        let paths = entries.iter().map(|entry| format!("/dev/dri/{}", entry.name()));
        device.claim(paths, if is_open { Scope::Control } else { Scope::Exclusive });
    }
}

/// Denies the GPUs' other nodes to every job, and returns notes for the operator. These nodes hang
/// at several depths below the function, so they are found by their classes.
pub fn deny_others(devices: &mut [Device]) -> Vec<String> {
    if devices.iter().all(is_left_to_desktop) {
        return Vec::new();
    }
    let entries = OTHER_CLASSES.iter().flat_map(|class| sysfs::class(class).unwrap_or_default());
    let nodes = Vec::from_iter(entries.filter_map(|it| Some((it.function()?, it.node()?))));
    let mut notes = Vec::new();
    for device in devices.iter_mut().filter(|device| !is_left_to_desktop(device)) {
        let own = nodes.iter().filter(|(function, _)| Some(function) == device.function().as_ref());
        let own = Vec::from_iter(own.map(|(_, path)| path.as_str()));
        let (denied, rest) = own.split_at(own.len().min(MOST_DENIED));
        if let [first, ..] = rest {
            let label = device.label();
            notes.push(format!(
                "{label} has too many nodes, so jobs can open {first} and later ones"
            ));
        }
        device.set("denied-nodes", (!denied.is_empty()).then(|| denied.join(",")));
    }
    notes
}
