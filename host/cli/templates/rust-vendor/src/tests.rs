use hostler_sdk::fake::{self, Checkup, Machine};

use super::*;

#[test]
fn each_card_is_found_with_its_node_and_its_place() {
    Machine::from_folder("node");
    let devices = Cards::discover().unwrap().topology.devices;
    assert_eq!(devices.len(), 2);
    assert_eq!(devices[1].id, "acme-SN1001");
    assert_eq!(devices[1].nodes[0].path, "/dev/acme1");
    assert_eq!(devices[1].pci.as_deref(), Some("0000:af:00.0"));
}

#[test]
fn a_machine_without_cards_says_so() {
    Machine::new();
    assert_eq!(Cards::discover().unwrap().notes, ["the acme driver lists no cards"]);
}

#[test]
fn a_job_is_told_which_cards_it_has() {
    Machine::from_folder("node");
    let job = fake::job(&Cards::discover().unwrap().topology.devices);
    let needs = Cards::environment(&job).unwrap();
    assert_eq!(needs.variables, [Variable::set("ACME_VISIBLE_DEVICES", "0,1")]);
}

#[test]
fn a_card_that_is_not_ready_is_unhealthy() {
    let machine = Machine::from_folder("node");
    let mut checkup = Checkup::<Cards>::of(&Cards::discover().unwrap().topology.devices[0]);
    assert_eq!(checkup.tick().unwrap().reading("temperature"), Some(41.0));
    assert!(checkup.fault().is_none());
    machine.file("/sys/class/acme/acme0/state", "resetting\n");
    checkup.tick().unwrap();
    assert_eq!(checkup.fault().unwrap().reason, "it is resetting");
}
