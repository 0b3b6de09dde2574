//! Knows where the driver keeps its files. Version 2.31 moved many of them.

use hostler_sdk::files;
use hostler_sdk::sysfs::Entry;

/// The first of these files or folders that exists, or else the last.
fn first_of(entry: &Entry, names: &[&str]) -> String {
    let mut paths = names.iter().map(|name| entry.file(name));
    let found = paths.clone().find(|path| files::resolve(path).is_ok());
    found.or_else(|| paths.next_back()).unwrap_or_default()
}

pub fn connected_devices(entry: &Entry) -> Option<String> {
    files::text(&first_of(entry, &["info/connected_devices", "connected_devices"])).ok()
}

pub fn ecc_counters(entry: &Entry) -> Entry {
    Entry::at(first_of(entry, &["health_status/ecc_counters", "stats/hardware"]))
}

/// What the firmware says of itself. Older drivers have no such folder.
pub fn health_status(entry: &Entry) -> Entry {
    Entry::at(first_of(entry, &["health_status", "stats/hardware/health_status"]))
}

pub fn power(entry: &Entry) -> Entry {
    Entry::at(first_of(entry, &["stats/hardware/power", "stats/power"]))
}

pub fn cores(entry: &Entry) -> Vec<Entry> {
    let cores = files::numbered(&entry.path, "neuron_core").unwrap_or_default();
    cores.into_iter().map(|(_, path)| Entry::at(path)).collect()
}

/// A counter of one core, like `status/hw_error`.
pub fn core_counter(core: &Entry, name: &str) -> Option<u64> {
    let read = |folder| core.parse(&format!("{folder}/{name}/total"));
    read("stats/application").or_else(|| read("stats"))
}

/// The name in the manifest of the write that resets the device, and that file's path.
pub fn reset_file(entry: &Entry) -> (&'static str, String) {
    let path = first_of(entry, &["ctrl/reset", "reset"]);
    (if path.ends_with("/ctrl/reset") { "ctrl-reset" } else { "reset" }, path)
}

/// `enum neuron_device_state` in the driver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Resetting,
    Ready,
    /// Its last reset failed, and its node cannot be opened.
    Invalid,
}

pub fn state(entry: &Entry) -> hostler_sdk::Result<State> {
    match files::parse::<u32>(&reset_file(entry).1)? {
        0 => Ok(State::Resetting),
        1 => Ok(State::Ready),
        2 => Ok(State::Invalid),
        other => Err(format!("the driver gives it the unknown state {other}")),
    }
}
