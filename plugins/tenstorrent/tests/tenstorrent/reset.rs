//! The reset, against a driver that answers as `ioctl_reset_device` does.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use hostler_plugin_tenstorrent::Tenstorrent;
use hostler_sdk::Result;
use hostler_sdk::fake::Machine;
use hostler_sdk::recovery::Recovery;

use crate::machine::*;

/// Each ioctl as the last letter of the chip's id and the stage, like `A4`.
fn stages(machine: &Machine) -> String {
    let stage = |action: &String| format!("{}{}", &action[18..19], &action[35..36]);
    Vec::from_iter(machine.actions().iter().map(stage)).join(" ")
}

/// The driver fails the stages for which `fails` holds. It reports that only in the argument.
fn driver(machine: &Machine, fails: impl Fn(&str, u8) -> bool + 'static) {
    machine.on_ioctl("reset", move |_, id, argument| {
        assert_eq!(
            argument[..4],
            8_u32.to_ne_bytes(),
            "with less room it would not say the result"
        );
        let result = u32::from(fails(id, argument[4]));
        argument[8..].copy_from_slice([8, result].map(u32::to_ne_bytes).as_flattened());
        Ok(())
    });
}

fn reset_first() -> Result<()> {
    Tenstorrent::reset(&chips()[..1], &[])
}

#[test]
fn last_stage_waits_for_the_chip_and_the_step_for_its_firmware() {
    let (machine, clock) = (two("n150"), Rc::new(Cell::new(Duration::ZERO)));
    let (chip, time) = (chips().remove(0), clock.clone());
    driver(&machine, move |_, stage| stage == 6 && time.get() < Duration::from_secs(2));
    silence(&machine, 0);
    let time = clock.clone();
    machine.on_wait(move |machine, waited| {
        time.set(waited);
        if waited == Duration::from_secs(20) {
            machine.file(&file(0, "tt_serial"), "0000000000000001\n");
        }
    });
    Tenstorrent::reset(&[chip], &[]).unwrap();
    assert_eq!((&*stages(&machine), clock.get().as_secs()), ("A1 A4 A6", 20));
}

#[test]
fn only_the_links_stage_may_fail() {
    for (failing, outcome) in [
        (1, Ok(())),
        (4, Err("accelerator 0 does not answer; reboot".into())),
        (6, Err("accelerator 0 has not restarted".into())),
    ] {
        driver(&two("p150a"), move |_, stage| stage == failing);
        assert_eq!(reset_first(), outcome);
    }
}

#[test]
fn chip_is_brought_back_although_its_neighbour_fails() {
    let machine = two("p300a");
    driver(&machine, |id, stage| id.ends_with('A') && stage == 4);
    Tenstorrent::reset(&chips(), &[]).unwrap_err();
    assert_eq!(stages(&machine), "A1 B1 A4 B4 B6");
}

#[test]
fn chip_that_comes_back_under_a_new_number_gets_no_ioctl_on_its_old_node() {
    let machine = two("p150a");
    machine.on_wait(|machine, waited| match waited.as_millis() {
        250 => unplug(machine, 0, FIRST),
        4000 => plug(machine, 2, FIRST, "p150a", 1, 0xa),
        _ => {}
    });
    reset_first().unwrap();
    assert_eq!(stages(&machine), "A1 A4");
}

#[test]
fn chip_that_does_not_come_back_fails_the_step_and_is_left_to_another_plugin() {
    let (machine, chip) = (two("p150a"), chips().remove(0));
    machine.on_wait(|machine, waited| {
        if waited.as_millis() == 250 {
            unplug(machine, 0, FIRST);
        }
    });
    assert!(reset_first().unwrap_err().contains("has not come back"));
    assert_eq!(Tenstorrent::plan(&chip, &[]), Ok(None));
}

#[test]
fn node_that_has_become_another_chips_is_never_reset() {
    let (machine, stale) = (two("p150a"), chips());
    unplug(&machine, 0, FIRST);
    unplug(&machine, 1, SECOND);
    plug(&machine, 0, SECOND, "p150a", 2, 0xb);
    plug(&machine, 1, FIRST, "p150a", 1, 0xa);
    Tenstorrent::reset(&stale[..1], &[]).unwrap_err();
    assert_eq!(stages(&machine), "");
}

#[test]
fn reset_is_refused_where_the_vendors_tools_would_not_make_it() {
    let machine = two("p150a");
    let plan = || Tenstorrent::plan(&chips()[0], &[]);
    machine.file("/sys/module/tenstorrent/version", "2.3.0\n");
    assert!(plan().unwrap_err().contains("older than 2.4.1"));
    machine.file("/sys/module/tenstorrent/version", "2.10.1-pre\n");
    assert!(plan().unwrap().is_some());
    machine.file("/sys/devices/system/cpu/modalias", "cpu:type:aarch64:feature:,0000,0001\n");
    assert!(plan().unwrap_err().contains("ARM"));
}
