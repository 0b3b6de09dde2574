//! Makes a device of each function.

use hostler_sdk::pci::Function;
use hostler_sdk::{Attributes, Device};

use crate::functions::Gpu;
use crate::{device_nodes, memory, products};

/// The class of an integrated GPU.
pub const INTEGRATED_CLASS: &str = "igpu";
pub const TILES: &str = "tiles";
/// The attribute with the number of a device's first tile, for a process that can open every GPU.
pub const FIRST_TILE: &str = "first-tile";
/// The attribute that lists the indexes of the integrated GPUs that every job can open.
pub const OPEN_GPUS: &str = "open-gpus";

/// The devices come in Level Zero's order: cards first, and otherwise by address.
pub fn list(gpus: &[Gpu], integrated_as_gpu: bool) -> Vec<Device> {
    let (integrated, cards): (Vec<_>, Vec<_>) = gpus.iter().partition(|gpu| gpu.is_integrated());
    let integrated_class = if integrated_as_gpu { "gpu" } else { INTEGRATED_CLASS };
    let cards = cards.into_iter().map(|gpu| (gpu, "gpu"));
    let all = cards.chain(integrated.into_iter().map(|gpu| (gpu, integrated_class)));

    let (mut devices, mut next_tile) = (Vec::new(), 0);
    for (index, (gpu, class)) in (0..).zip(all) {
        let mut device = describe(gpu, index, class);
        if gpu.card().is_some() {
            device.set(FIRST_TILE, Some(next_tile));
            next_tile += device.attributes.integer(TILES).unwrap_or(1);
        }
        devices.push(device);
    }

    let open = devices.iter().filter(|it| is_left_to_desktop(it) && !it.nodes.is_empty());
    let open = Vec::from_iter(open.map(|device| device.index.to_string())).join(",");
    if !open.is_empty() {
        devices.iter_mut().for_each(|device| device.set(OPEN_GPUS, Some(open.as_str())));
    }
    devices
}

/// No desktop draws on a virtual function of the machine's own GPU.
pub fn is_left_to_desktop(device: &Device) -> bool {
    device.class == INTEGRATED_CLASS && device.parent.is_none()
}

fn id(function: &Function) -> String {
    format!("intel-{}", function.address)
}

fn describe(gpu: &Gpu, index: u32, class: &str) -> Device {
    let mut device = Device::new(id(&gpu.function), index, &format!("intel.com/{class}"), class);
    device.model = products::model(gpu.product());
    device.parent = gpu.function.physical().as_ref().map(id);
    device.withheld = why_withheld(gpu);
    gpu.function.locate(&mut device);
    device.set("driver", Some(gpu.driver.name()));
    device.set(TILES, i64::try_from(gpu.tiles()).ok());
    device.set("memory", memory::size(gpu));
    device_nodes::claim(gpu, &mut device);
    device
}

fn why_withheld(gpu: &Gpu) -> Option<String> {
    let physical = gpu.function.physical();
    if gpu.card().is_none() {
        let why = match gpu.needs_firmware() {
            true => "it started in survivability mode, so its firmware must be flashed",
            false => "its driver has made no DRM card for it",
        };
        Some(why.into())
    } else if gpu.virtual_functions() > 0 {
        // This holds even if all of them belong to virtual machines, and so none is listed.
        Some("it is divided into virtual functions".into())
    } else if physical.and_then(|it| it.driver()).is_some_and(|it| it.contains("vfio")) {
        Some("its physical function is bound to VFIO, and may have another owner".into())
    } else {
        None
    }
}
