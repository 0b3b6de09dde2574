//! The plugin on the node of its scenarios, and on a real machine's files.

#![allow(clippy::unwrap_used)]

mod discovery;
mod fuzzing;
mod health;
mod reset;
mod variables;

use hostler_plugin_intel::Intel;
use hostler_sdk::Device;
use hostler_sdk::discovery::Discovery;
use hostler_sdk::fake::Machine;

const INTEGRATED: &str = "0000:00:02.0";
/// An Arc B580 on `xe`.
const XE: &str = "0000:03:00.0";
/// An Arc A770 on `i915`.
const I915: &str = "0000:0b:00.0";
const DIVIDED: &str = "0000:21:00.0";
const VIRTUAL: [&str; 2] = ["0000:21:00.1", "0000:21:00.2"];

fn node() -> Machine {
    Machine::from_folder("tests/node")
}

fn file(address: &str, name: &str) -> String {
    format!("/sys/bus/pci/devices/{address}/{name}")
}

fn bind(machine: &Machine, address: &str, driver: &str) {
    let folder = format!("/sys/bus/pci/drivers/{driver}");
    machine.file(&format!("{folder}/unbind"), "").link(&file(address, "driver"), &folder);
}

fn devices() -> Vec<Device> {
    Intel::discover().unwrap().topology.devices
}

fn device(address: &str) -> Device {
    devices().into_iter().find(|device| device.pci.as_deref() == Some(address)).unwrap()
}
