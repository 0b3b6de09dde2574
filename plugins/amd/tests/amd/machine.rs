//! Small machines with AMD GPUs.

use hostler_plugin_amd::Amd;
use hostler_sdk::Device;
use hostler_sdk::discovery::Discovery;
use hostler_sdk::fake::Machine;

pub const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";
/// The card on bus 3.
pub const CARD: &str = "/sys/bus/pci/devices/0000:03:00.0";

pub fn devices() -> Vec<Device> {
    Amd::discover().unwrap().topology.devices
}

pub fn ids() -> Vec<String> {
    devices().into_iter().map(|device| device.id).collect()
}

/// A machine with one CPU, which is node 0.
pub fn bare() -> Machine {
    let machine = Machine::new();
    machine.file(&format!("{NODES}/0/properties"), "cpu_cores_count 8\nsimd_count 0\n");
    machine.file(&format!("{NODES}/0/gpu_id"), "0\n");
    machine
}

/// Its `gpu_id` is 100 more than its number.
pub fn add_node(machine: &Machine, node: u32, (bus, low): (u32, u32), unique_id: u64, minor: u32) {
    let location = bus << 8 | low;
    let properties = format!(
        "cpu_cores_count 0\nsimd_count 416\ngfx_target_version 90010\ndevice_id 29711\n\
         location_id {location}\ndomain 0\ndrm_render_minor {minor}\nunique_id {unique_id}\n"
    );
    machine
        .file(&format!("{NODES}/{node}/properties"), properties)
        .file(&format!("{NODES}/{node}/gpu_id"), format!("{}\n", 100 + node))
        .file(&format!("{NODES}/{node}/mem_banks/0/properties"), "size_in_bytes 68702699520\n");
    add_link(machine, node, "io_links/0", 2, 0);
}

pub fn add_link(machine: &Machine, node: u32, folder: &str, kind: u32, to: u32) {
    let properties = format!("type {kind}\nnode_from {node}\nnode_to {to}\nmax_bandwidth 50000\n");
    machine.file(&format!("{NODES}/{node}/{folder}/properties"), properties);
}

/// A whole card on bus 3 with every file that the plugin reads, joined by XGMI to a card on bus 4
/// that is split in two.
pub fn furnished() -> Machine {
    let machine = bare();
    add_node(&machine, 1, (3, 0), 0xa1, 128);
    add_node(&machine, 2, (4, 0), 0xb2, 129);
    add_node(&machine, 3, (4, 1), 0xb2, 130);
    for (from, link, to) in [(1, 1, 2), (1, 2, 3), (2, 1, 1), (2, 2, 3), (3, 1, 1), (3, 2, 2)] {
        add_link(&machine, from, &format!("io_links/{link}"), 11, to);
    }
    for (pci, card, render) in [("0000:03:00.0", 1, 128), ("0000:04:00.0", 2, 129)] {
        machine.pci(pci, 0x1002, 0x0380);
        machine.entry("drm", &format!("card{card}"), pci, None);
        machine.entry("drm", &format!("renderD{render}"), pci, None);
    }
    let partition = "/sys/devices/platform/amdgpu_xcp_0";
    machine
        .link(&format!("{partition}/drm/card3/device"), partition)
        .link(&format!("{partition}/drm/renderD130/device"), partition)
        .link("/sys/class/drm/renderD130", &format!("{partition}/drm/renderD130"))
        .file("/sys/bus/pci/devices/0000:04:00.0/current_compute_partition", "DPX\n")
        .file("/sys/bus/pci/devices/0000:04:00.0/gpu_busy_percent", "80\n")
        .file("/sys/class/kfd/kfd/proc/4242/vram_101", "4096\n")
        .file("/sys/class/kfd/kfd/proc/4242/vram_102", "0\n");
    for (file, text) in [
        ("product_name", "Instinct MI210"),
        ("current_compute_partition", "SPX"),
        ("unique_id", "a1"),
        ("local_cpulist", "0-7"),
        ("gpu_busy_percent", "25"),
        ("mem_info_vram_used", "8192"),
        ("hwmon/hwmon4/temp2_input", "41500"),
        ("hwmon/hwmon4/power1_input", "93000000"),
        ("ras/umc_err_count", "ue: 1\nce: 7\nde: 0"),
        ("ras/gfx_err_count", "ue: 0\nce: 2"),
        ("ras/gpu_vram_bad_pages", "0x00000001 : 0x00001000 : R"),
    ] {
        machine.file(&format!("{CARD}/{file}"), format!("{text}\n"));
    }
    machine
}
