//! The driver's layouts and its slow resets. The scenarios beside this file cover jobs and faults.

#![allow(clippy::unwrap_used)]

use std::time::Duration;

use hostler_plugin_gaudi::Gaudi;
use hostler_sdk::discovery::{Discovery, Variable};
use hostler_sdk::fake::{self, Checkup, Machine};
use hostler_sdk::recovery::Recovery;
use hostler_sdk::{Attributes, Device, DeviceNode, Scope};
use hostler_test_support::fuzz;

const PCI: &str = "0000:19:00.0";
const STATUS: &str = "/sys/class/accel/accel0/device/status";
const RESETS: &str = "/sys/class/accel/accel0/device/hard_reset_cnt";

fn devices() -> Vec<Device> {
    Gaudi::discover().unwrap().topology.devices
}

fn paths(card: &Device) -> Vec<&str> {
    card.nodes.iter().map(|node| node.path.as_str()).collect()
}

/// A card with no PCI parent, and with the driver's files in `folder`.
fn one_card_in(folder: &str) -> Machine {
    let machine = Machine::new();
    machine.pci(PCI, 0x1da3, 0x1200);
    for (file, text) in [("pci_addr", PCI), ("status", "Operational"), ("hard_reset_cnt", "0")] {
        machine.file(&format!("{folder}/{file}"), format!("{text}\n"));
    }
    machine
}

#[test]
fn a_card_has_its_compute_control_and_verbs_nodes_and_other_vendors_are_passed_over() {
    let machine = Machine::from_folder("tests/node");
    machine.entry("infiniband_verbs", "uverbs3", PCI, Some("/dev/infiniband/uverbs3"));
    machine.pci("0000:00:0b.0", 0x8086, 0x1200);
    machine.entry("accel", "accel2", "0000:00:0b.0", Some("/dev/accel/accel2"));
    let [card, _] = &devices()[..] else { panic!("{:?}", devices()) };
    assert_eq!((&*card.id, &*card.model), ("habana.ai-gaudi-0000:19:00.0", "Intel Gaudi2"));
    let nodes = [
        DeviceNode::new("/dev/accel/accel0", Scope::Exclusive),
        DeviceNode::new("/dev/accel/accel_controlD0", Scope::Shared),
        DeviceNode::new("/dev/infiniband/uverbs3", Scope::Exclusive),
    ];
    assert_eq!(card.nodes, nodes);
}

#[test]
fn the_other_layouts_give_the_same_id_and_are_judged_and_reset_in_their_own_way() {
    for (folder, nodes, name, action) in [
        ("habanalabs/hl2", ["/dev/hl2", "/dev/hl_controlD2"], "habanalabs hl", "reset-in-entry"),
        (
            "accel/accel2/device",
            ["/dev/accel/accel2", "/dev/accel/accel_controlD2"],
            "accel accel",
            "reset-below-entry",
        ),
    ] {
        let folder = format!("/sys/class/{folder}");
        let machine = one_card_in(&folder);
        let card = &devices()[0];
        assert_eq!((&*card.id, card.pci.as_deref()), ("habana.ai-gaudi-0000:19:00.0", Some(PCI)));
        assert_eq!(paths(card), nodes);

        let mut checkup = Checkup::<Gaudi>::of(card);
        checkup.log(&format!("{name}21: Going to reset device")).unwrap();
        checkup.log(&format!("{name}2: Going to reset device after release by user")).unwrap();
        checkup.log(&format!("a.out[7]: {name}2: Going to reset device")).unwrap();
        assert!(checkup.fault().is_none());
        checkup.log(&format!("{name}2: Going to reset device")).unwrap();
        assert!(checkup.fault().is_some());

        machine.on_write(action, move |machine, _, _| {
            machine.file(&format!("{folder}/hard_reset_cnt"), "1\n");
            Ok(())
        });
        Gaudi::reset(std::slice::from_ref(card), &[]).unwrap();
    }
}

#[test]
fn a_reset_is_awaited_for_as_long_as_the_driver_is_at_it_but_not_for_ever() {
    for (takes, outcome) in [(90, Ok(())), (600, Err(true))] {
        let machine = Machine::from_folder("tests/node");
        machine.on_write("reset", |machine, _, _| {
            machine.file(STATUS, "In reset\n");
            Ok(())
        });
        machine.on_wait(move |machine, waited| {
            if waited >= Duration::from_secs(takes) {
                machine.file(STATUS, "Operational\n").file(RESETS, "1\n");
            }
        });
        let reset = Gaudi::reset(&devices()[..1], &[]);
        assert_eq!(reset.map_err(|why| why.contains("not finished")), outcome);
    }
}

#[test]
fn a_card_that_never_started_has_no_position_and_is_left_to_the_pci_reset() {
    let machine = Machine::from_folder("tests/node");
    machine.file(STATUS, "Disabled\n");
    for card in ["accel0", "accel1"] {
        machine.file(&format!("/sys/class/accel/{card}/device/module_id"), "0\n");
    }
    let cards = devices();
    let positions = Vec::from_iter(cards.iter().map(|card| card.attributes.integer("module-id")));
    assert_eq!(positions, [None, Some(0)]);
    assert_eq!(Gaudi::plan(&cards[0], &[]), Ok(None));
    assert!(Gaudi::plan(&cards[1], &[]).unwrap().is_some());
}

#[test]
fn a_position_that_two_cards_report_selects_neither() {
    Machine::from_folder("tests/node").file("/sys/class/accel/accel1/device/module_id", "5\n");
    let variables = Gaudi::environment(&fake::job(&devices()[..1])).unwrap().variables;
    assert!(variables.contains(&Variable::remove("HABANA_VISIBLE_MODULES")));
    assert!(variables.contains(&Variable::set("HABANA_VISIBLE_DEVICES", "0")));
}

#[test]
fn a_card_whose_number_went_to_another_is_not_judged_by_that_one() {
    let machine = Machine::from_folder("tests/node");
    let mut checkup = Checkup::<Gaudi>::of(&devices()[0]);
    machine.remove("/sys/class/accel/accel0").entry("accel", "accel0", "0000:9b:00.0", None);
    checkup.tick().unwrap();
    assert_eq!(checkup.fault().unwrap().reason, "its driver no longer lists it");
}

#[test]
fn a_card_without_a_driver_is_noted() {
    let machine = Machine::from_folder("tests/node");
    assert!(Gaudi::discover().unwrap().notes.is_empty());
    machine.pci("0000:34:00.0", 0x1da3, 0x1200);
    assert!(Gaudi::discover().unwrap().notes[0].contains("0000:34:00.0 has no driver"));
}

#[test]
fn no_damaged_file_loses_a_card_or_its_nodes_and_a_damaged_status_is_never_healthy() {
    let machine = Machine::from_folder("tests/node");
    machine.damage_each_file(|path| {
        let cards = devices();
        assert_eq!(cards.len(), 2, "{path}");
        assert_eq!(paths(&cards[0]), ["/dev/accel/accel0", "/dev/accel/accel_controlD0"], "{path}");
        let mut checkup = Checkup::<Gaudi>::of(&cards[0]);
        let is_healthy = checkup.tick().is_ok() && checkup.fault().is_none();
        assert_eq!(is_healthy, !path.ends_with("19:00.0/status"), "{path}");
    });
}

#[test]
fn fuzzing_any_file_gives_distinct_devices_and_reports_that_the_host_takes() {
    let machine = Machine::from_folder("tests/node");
    fuzz::each_file::<Gaudi>(&machine, || Ok(Gaudi::discover()?.topology.devices));
}

#[test]
fn fuzzing_a_log_line_counts_only_against_the_card_that_it_names() {
    let _machine = Machine::from_folder("tests/node");
    let lines = [
        format!("habanalabs {PCI}: Device heartbeat failed! PCI link is healthy"),
        format!("habanalabs {PCI}: {PCI} Failed to reset! Device is NOT usable"),
        "accel accel0: Going to reset device".into(),
    ];
    fuzz::each_line::<Gaudi>(&devices()[0], &[PCI, "accel0:"], &lines);
}
