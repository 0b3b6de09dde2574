//! Reading sysfs classes and PCI functions.

use hostler_sdk::fake::Machine;
use hostler_sdk::{Attributes, DeviceNode, Fields, Scope, pci, sysfs};

const CARD: &str = "0000:3b:00.0";

#[test]
fn numbered_entries_come_in_the_order_of_their_numbers_without_lookalikes() {
    let machine = Machine::new();
    let function = machine.pci(CARD, 0x1002, 0x0302);
    for name in ["card10", "card2", "card2-DP-1", "renderD128"] {
        machine.entry("drm", name, CARD, None);
    }
    let cards = sysfs::numbered("drm", "card").unwrap();
    let cards = Vec::from_iter(cards.iter().map(|(number, card)| (*number, card.name())));
    assert_eq!(cards, [(2, "card2"), (10, "card10")]);
    assert_eq!(function.entries("drm").len(), 4);
    assert_eq!(sysfs::class("absent"), Ok(vec![]));
}

#[test]
fn an_entry_becomes_a_device_with_its_node_and_its_place() {
    let machine = Machine::new();
    let function = machine.pci(CARD, 0x1da3, 0x1200);
    machine
        .file(&function.file("numa_node"), "1\n")
        .file(&function.file("local_cpulist"), "8-15\n");
    let entry = machine.entry("accel", "accel4", CARD, Some("/dev/accel/accel4"));
    let device = entry.device(4, "acme.com/card", "npu");
    assert_eq!(device.id, "acme.com-card-0000:3b:00.0");
    assert_eq!((device.pci.as_deref(), device.numa_node), (Some(CARD), Some(1)));
    assert_eq!(device.nodes, [DeviceNode::new("/dev/accel/accel4", Scope::Exclusive)]);
    assert_eq!(device.attributes.text("cpus"), Some("8-15"));
    assert_eq!(device.attributes.text("pci-path"), Some("pci0000:3b/0000:3b:00.0"));
    assert_eq!((function.vendor(), function.class()), (Some(0x1da3), Some(0x1200)));
}

#[test]
fn an_entry_without_uevent_or_function_is_known_by_its_name() {
    Machine::new().file("/sys/class/npu/npu!0/dev", "240:0\n").file("/sys/class/npu/ctl/x", "");
    let [control, npu] = &sysfs::class("npu").unwrap()[..] else { panic!() };
    let device = npu.device(0, "acme.com/npu", "npu");
    assert_eq!((device.id.as_str(), device.pci), ("acme.com-npu-npu-0", None));
    assert_eq!((npu.node().as_deref(), control.node()), (Some("/dev/npu/0"), None));
}

#[test]
fn a_virtual_entry_finds_its_function_and_that_its_bridge_and_driver() {
    let bridge = "/sys/devices/pci10000:00/10000:00:02.0";
    let card = format!("{bridge}/10000:01:00.0");
    Machine::new()
        .file(&format!("{card}/device"), "0x001c\n")
        .file("/sys/bus/pci/drivers/ve_drv/bind", "")
        .link(&format!("{card}/driver"), "/sys/bus/pci/drivers/ve_drv")
        .link("/sys/bus/pci/devices/10000:01:00.0", &card)
        .link("/sys/bus/pci/devices/10000:00:02.0", bridge)
        .link("/sys/class/ve/ve0/device", &card);
    let function = sysfs::Entry::at("/sys/class/ve/ve0").function().unwrap();
    assert_eq!((function.device_id(), function.driver()), (Some(0x1c), Some("ve_drv".into())));
    assert_eq!(function.upstream(), Some(pci::Function::at("10000:00:02.0")));
    assert_eq!(function.upstream().unwrap().upstream(), None);
}

#[test]
fn a_missing_empty_or_garbled_file_costs_only_its_value() {
    Machine::new()
        .file("/sys/c/empty", "\n")
        .file("/sys/c/junk", b"\xff7")
        .file("/sys/c/ok", "10\n");
    let entry = sysfs::Entry::at("/sys/c");
    for file in ["missing", "empty", "junk"] {
        assert_eq!((entry.parse::<u32>(file), entry.hex(file)), (None, None), "{file}");
    }
    assert_eq!((entry.parse("ok"), entry.hex("ok")), (Some(10), Some(16)));
}

#[test]
fn keys_may_hold_spaces_and_values_the_separator() {
    let counters = Fields::new("Bad TLP 3\nunique_id\t18446744073709551615 \nstray\n", ' ');
    assert_eq!((counters.parse("Bad TLP"), counters.parse("unique_id")), (Some(3), Some(u64::MAX)));
    assert_eq!(counters.iter().count(), 2);
    let information = Fields::new("Bus Location: \t 0000:3b:00.0\r\nue: n/a\n", ':');
    assert_eq!(information.text("Bus Location"), Some(CARD));
    assert_eq!(information.parse::<u32>("ue"), None);
}
