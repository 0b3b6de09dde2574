//! What the scenarios cannot show: a heartbeat that changes during a check, and unreadable files.

use hostler_plugin_tenstorrent::Tenstorrent;
use hostler_sdk::fake::{Checkup, Machine};
use hostler_sdk::health::Remedy;

use crate::machine::*;

const HUNG: &str = "tenstorrent 0000:01:00.0: ARC queue RPTR read returned all-1s; device gone?";

fn checkup() -> Checkup<Tenstorrent> {
    Checkup::of(&chips()[0])
}

fn remedy(checkup: &Checkup<Tenstorrent>) -> Option<Remedy> {
    checkup.fault().map(|fault| fault.remedy)
}

fn beat_while_watched(machine: &Machine) {
    machine.on_wait(|machine, waited| {
        machine.file(&file(0, "tt_heartbeat"), format!("{}\n", waited.as_millis()));
    });
}

#[test]
fn beating_heart_costs_no_wait_and_nothing_to_store() {
    let machine = two("p150a");
    machine.on_wait(|_, _| panic!("the check waits"));
    let mut checkup = checkup();
    for count in [u32::MAX - 9, 40, 90] {
        machine.file(&file(0, "tt_heartbeat"), format!("{count}\n"));
        assert_eq!(checkup.tick().unwrap().state, b"");
        assert_eq!(remedy(&checkup), None);
    }
}

#[test]
fn two_checks_between_beats_are_no_fault() {
    beat_while_watched(&two("p150a"));
    let mut checkup = checkup();
    for _ in 0..3 {
        checkup.tick().unwrap();
        assert_eq!(remedy(&checkup), None);
    }
}

#[test]
fn chip_that_its_job_resets_is_unknown_and_only_later_unhealthy() {
    let (machine, mut checkup) = (two("n300"), checkup());
    checkup.tick().unwrap();
    silence(&machine, 0);
    for _ in 0..5 {
        assert!(checkup.tick().unwrap_err().contains("may be in a reset"));
    }
    checkup.tick().unwrap();
    assert_eq!(remedy(&checkup), Some(Remedy::Reset));
}

#[test]
fn beat_from_before_a_fault_does_not_end_it() {
    let (machine, mut checkup) = (two("n300"), checkup());
    checkup.tick().unwrap();
    machine.file(&file(0, "tt_heartbeat"), "20\n");
    checkup.log(HUNG).unwrap();
    assert!(!checkup.tick().unwrap().fixed);
    checkup.occasion.maintenances += 1;
    machine.file(&file(0, "tt_heartbeat"), "0\n");
    assert!(!checkup.tick().unwrap().fixed, "the counter has started afresh, and stopped again");
}

#[test]
fn fault_ends_as_soon_as_the_heart_is_seen_to_beat() {
    let (machine, mut checkup) = (two("n300"), checkup());
    checkup.log(HUNG).unwrap();
    assert_eq!(remedy(&checkup), Some(Remedy::Reset));
    beat_while_watched(&machine);
    assert!(checkup.tick().unwrap().fixed);
}

#[test]
fn lines_of_other_chips_and_of_programs_are_no_fault() {
    two("n300");
    let mut checkup = checkup();
    for line in [HUNG.replace("01:00", "41:00"), format!("a.out[7]: segfault at 0 in {HUNG}")] {
        assert_eq!(checkup.log(&line).unwrap().verdict, None);
    }
    let late = checkup.log("tenstorrent 0000:01:00.0: Timeout waiting for ARC response").unwrap();
    assert_eq!((late.verdict, late.events.len()), (None, 1));
}

#[test]
fn chip_is_not_judged_by_the_one_that_has_taken_its_number() {
    let (machine, mut checkup) = (two("p150a"), checkup());
    unplug(&machine, 0, FIRST);
    unplug(&machine, 1, SECOND);
    plug(&machine, 0, SECOND, "p150a", 2, 0xb);
    checkup.tick().unwrap();
    assert_eq!(checkup.fault().unwrap().reason, "its driver no longer lists it");
}
