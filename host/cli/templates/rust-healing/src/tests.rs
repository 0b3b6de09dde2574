use hostler_sdk::fake::{Checkup, Machine};
use hostler_sdk::recovery::Recovery;

use super::*;

#[test]
fn a_fatal_error_stands_until_the_card_has_been_reset() {
    Machine::from_folder("node");
    let mut checkup = Checkup::<Cards>::of(&Cards::discover().unwrap().topology.devices[0]);
    checkup.log("acme 0000:3b:00.0: fatal error 7").unwrap();
    checkup.tick().unwrap();
    assert_eq!(checkup.fault().unwrap().reason, "fatal error 7");
    checkup.occasion.maintenances += 1;
    checkup.tick().unwrap();
    assert!(checkup.fault().is_none());
}

#[test]
fn a_reset_writes_to_its_own_card_only() {
    let machine = Machine::from_folder("node");
    let cards = Cards::discover().unwrap().topology.devices;
    Cards::reset(&cards[1..], &[]).unwrap();
    assert_eq!(machine.actions(), ["acme-SN1001 reset 1"]);
}
