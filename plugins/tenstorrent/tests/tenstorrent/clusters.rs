//! Machines with the boards of Tenstorrent's own cluster descriptors. Those are no sysfs trees, so
//! only the numbers of chips, the addresses and the serial numbers are real.

use std::collections::BTreeSet;
use std::fs;

use hostler_plugin_tenstorrent::Tenstorrent;
use hostler_sdk::Attributes;
use hostler_sdk::discovery::Discovery;
use hostler_sdk::fake::Machine;
use hostler_sdk::recovery::Recovery;
use hostler_test_support::captures;

use crate::machine::plug;

/// The lines below a key at the top of a descriptor, without their dashes.
fn section<'a>(text: &'a str, key: &str) -> impl Iterator<Item = &'a str> {
    let lines = text.lines().skip_while(move |line| line.strip_suffix(':') != Some(key)).skip(1);
    let lines = Vec::from_iter(lines.take_while(|line| line.starts_with(' ')));
    lines.into_iter().map(|line| line.trim_start_matches([' ', '-']))
}

fn value<'a>(text: &'a str, key: &str, chip: &str) -> Option<&'a str> {
    section(text, key).find_map(|line| line.strip_prefix(chip)?.strip_prefix(": "))
}

fn build(text: &str) {
    let (machine, mut board, mut card) = (Machine::new(), 0, "");
    for line in section(text, "boards") {
        match line.split_once(": ") {
            Some(("board_id", id)) => board = id.parse().unwrap(),
            Some(("board_type", "ubb")) => card = "galaxy-wormhole",
            Some(("board_type", "p150")) => card = "p150a",
            Some(("board_type", name)) => card = name,
            _ => {}
        }
        let Some(number) = value(text, "chips_with_mmio", line) else { continue };
        let number = number.parse().unwrap();
        let bus = value(text, "chip_to_bus_id", line)
            .map(|bus| u32::from_str_radix(&bus.trim_matches('"')[2..], 16).unwrap());
        let address = format!("0000:{:02x}:00.0", bus.unwrap_or(number));
        let asic = value(text, "chip_unique_ids", line);
        plug(&machine, number, &address, card, board, asic.unwrap().parse().unwrap());
    }
}

#[test]
fn every_chip_is_counted_once_and_each_device_is_reset_alone() {
    for (name, count) in [
        ("wormhole_N300_pci_bdf", 1),
        ("t3k_cluster_desc", 4),
        ("6u_cluster_desc", 32),
        ("blackhole_4xP150", 4),
        ("blackhole_8xP150", 8),
    ] {
        let Some(path) = captures::file(&format!("more-vendors/tt-{name}.yaml")) else { return };
        let text = fs::read_to_string(path).unwrap();
        build(&text);
        let found = Tenstorrent::discover().unwrap().topology;
        let ids = BTreeSet::from_iter(found.devices.iter().map(|device| &device.id));
        assert!(ids.len() == count && ids.iter().all(|id| id.starts_with("TT-")), "{name}");
        let chips: i64 = found.devices.iter().filter_map(|it| it.attributes.integer("chips")).sum();
        assert_eq!(chips as usize, section(&text, "arch").count(), "{name}");
        let plan = Tenstorrent::plan(&found.devices[0], &found.devices[1..]).unwrap().unwrap();
        assert!(plan.companions.is_empty() && found.links.is_empty(), "{name}");
    }
}
