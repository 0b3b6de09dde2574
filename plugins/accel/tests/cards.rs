//! Which entries of the class become devices. The scenarios beside this file cover jobs and faults.

#![allow(clippy::unwrap_used)]

use hostler_plugin_accel::Accel;
use hostler_sdk::Device;
use hostler_sdk::discovery::Discovery;
use hostler_sdk::fake::{Checkup, Machine};
use hostler_test_support::fuzz;

fn devices() -> Vec<Device> {
    Accel::discover().unwrap().topology.devices
}

fn ids() -> Vec<String> {
    devices().into_iter().map(|card| card.id).collect()
}

#[test]
fn integrated_npus_are_left_alone_unless_the_operator_asks() {
    let machine = Machine::from_folder("tests/node");
    machine
        .file("/sys/devices/platform/fdab0000.npu/uevent", "DRIVER=rocket\n")
        .link("/sys/class/accel/accel3/device", "/sys/devices/platform/fdab0000.npu");
    let cards = ["accel-qaic-0000:41:00.0", "accel-qaic-0000:42:00.0"];
    assert_eq!(ids(), cards);
    assert_eq!(devices()[0].model, "qaic 17cb:a100");

    machine.setting("integrated", true);
    let npus = ["accel-intel_vpu-0000:00:0b.0", "accel-rocket-fdab0000.npu"];
    assert_eq!(ids(), [npus[0], cards[0], cards[1], npus[1]]);
    machine.setting("integrated", "yes");
    assert!(Accel::discover().unwrap_err().contains("must be true or false"));
}

#[test]
fn gaudi_cards_and_gpus_are_left_to_their_own_plugins() {
    let machine = Machine::new();
    for (name, pci, class, driver) in
        [("accel0", "0000:19:00.0", 0x1200, "habanalabs"), ("accel1", "0000:1a:00.0", 0x0302, "xe")]
    {
        let function = machine.pci(pci, 0x8086, class);
        machine.file(&function.file("uevent"), format!("DRIVER={driver}\n"));
        machine.entry("accel", name, pci, None);
    }
    assert_eq!(devices(), []);
}

#[test]
fn all_nodes_of_one_function_make_one_device() {
    let machine = Machine::from_folder("tests/node");
    machine.entry("accel", "accel7", "0000:41:00.0", Some("/dev/accel/accel7"));
    machine.entry("misc", "qaic-log", "0000:41:00.0", Some("/dev/qaic-log"));
    let devices = devices();
    let paths = Vec::from_iter(devices[0].nodes.iter().map(|node| &node.path));
    assert_eq!(paths, ["/dev/accel/accel1", "/dev/accel/accel7", "/dev/qaic-log"]);
    assert_eq!(devices.len(), 2);
}

#[test]
fn a_card_that_leaves_the_class_is_unhealthy() {
    let machine = Machine::from_folder("tests/node");
    let mut checkup = Checkup::<Accel>::of(&devices()[0]);
    checkup.tick().unwrap();
    assert!(checkup.fault().is_none());
    machine.remove("/sys/class/accel/accel1");
    checkup.tick().unwrap();
    assert_eq!(checkup.fault().unwrap().reason, "its driver no longer lists it");
}

#[test]
fn fuzzing_any_file_gives_distinct_devices_and_reports_that_the_host_takes() {
    let machine = Machine::from_folder("tests/node");
    fuzz::each_file::<Accel>(&machine, || Ok(Accel::discover()?.topology.devices));
}
