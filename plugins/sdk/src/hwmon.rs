//! Reads the kernel's hardware monitors, in the units of a health report.

use crate::files;
use crate::sysfs::Entry;

/// A folder like `hwmon/hwmon3`. A sensor that is missing, or that refuses the read, gives `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Monitor {
    pub entry: Entry,
}

impl Monitor {
    /// The first monitor of a PCI function, or of a class's entry or its `device`.
    pub fn of(hardware: &Entry) -> Option<Self> {
        // The kernel makes no `hwmon` folder below a parent that belongs to a class itself.
        let folders =
            [hardware.file("hwmon"), hardware.file("device/hwmon"), hardware.path.clone()];
        let first = |folder: &String| files::numbered(folder, "hwmon").ok()?.into_iter().next();
        folders.iter().find_map(first).map(|(_, path)| Self { entry: Entry::at(path) })
    }

    /// In °C, from the sensor with the lowest number.
    pub fn temperature(&self) -> Option<f64> {
        self.celsius(&self.lowest("temp", "_input")?)
    }

    /// In °C, from a file like `temp1_max`.
    pub fn celsius(&self, file: &str) -> Option<f64> {
        Some(self.entry.parse::<i64>(file)? as f64 / 1e3)
    }

    /// In watts, from the sensor with the lowest number. An average is preferred.
    pub fn power(&self) -> Option<f64> {
        ["_average", "_input"].iter().find_map(|suffix| self.millionths("power", suffix))
    }

    /// In joules since the counter started, from the sensor with the lowest number.
    pub fn energy(&self) -> Option<f64> {
        self.millionths("energy", "_input")
    }

    fn millionths(&self, kind: &str, suffix: &str) -> Option<f64> {
        Some(self.entry.parse::<u64>(&self.lowest(kind, suffix)?)? as f64 / 1e6)
    }

    /// Only one sensor is read, because a read is often a command to the device's firmware.
    fn lowest(&self, kind: &str, suffix: &str) -> Option<String> {
        let number = |name: &String| name.strip_prefix(kind)?.strip_suffix(suffix)?.parse().ok();
        let lowest: u32 = files::list(&self.entry.path).ok()?.iter().filter_map(number).min()?;
        Some(format!("{kind}{lowest}{suffix}"))
    }
}
