//! Load, memory, heat and power.

use hostler_sdk::health::{Reading, Report};
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Attributes, Device, files};

use crate::gpus::GPU_ID;

const PROCESSES: &str = "/sys/class/kfd/kfd/proc";

pub fn take(device: &Device, card: &Entry, report: &mut Report) {
    let number = |entry: &Entry, file: &str| entry.parse::<u64>(file).map(|number| number as f64);
    let monitors = files::numbered(&card.file("hwmon"), "hwmon").unwrap_or_default();
    let monitor = monitors.into_iter().next().map(|(_, path)| Entry::at(path));
    // Which of the two a card has depends on its generation.
    let sensor = |files: [&str; 2]| files.iter().find_map(|file| number(monitor.as_ref()?, file));

    // Under the usual names, a card would be counted once for each of its partitions.
    let whose = if device.parent.is_some() { "card-" } else { "" };
    let busy = number(card, "gpu_busy_percent").filter(|&percent| percent <= 100.0);
    let microwatts = sensor(["power1_average", "power1_input"]);
    report.measure(&format!("{whose}utilisation"), busy.map(|percent| percent / 100.0));
    report.measure(&format!("{whose}memory-used"), number(card, "mem_info_vram_used"));
    report.measure(&format!("{whose}power"), microwatts.map(|microwatts| microwatts / 1e6));
    report.measure("temperature", sensor(["temp1_input", "temp2_input"]).map(|milli| milli / 1e3));
    report.measure("pcie-replays-total", number(card, "pcie_replay_count"));

    for (pid, bytes) in memory_by_process(device).into_iter().flatten() {
        let reading = Reading::new("memory-used", bytes as f64);
        report.readings.push(Reading { process: Some(pid), ..reading });
    }
}

/// The processes that hold memory on a GPU through the compute driver, which a monitor does not.
/// `None` if the driver does not list its processes.
pub fn memory_by_process(device: &Device) -> Option<Vec<(u32, u64)>> {
    let file = format!("vram_{}", device.attributes.integer(GPU_ID)?);
    // A folder that is missing would list as empty.
    files::resolve(PROCESSES).ok()?;
    // A process has a file for every GPU that it can see.
    let held = |(pid, path)| Some((pid, Entry::at(path).parse(&file).filter(|&bytes| bytes > 0)?));
    Some(files::numbered(PROCESSES, "").ok()?.into_iter().filter_map(held).collect())
}
