//! The reset, against a driver that acts as `driver_reset_store` and its reset thread do.

use std::cell::Cell;

use hostler_plugin_neuron::Neuron;
use hostler_sdk::Result;
use hostler_sdk::fake::Machine;
use hostler_sdk::recovery::Recovery;

use crate::machine::*;

/// The driver ignores the first writes, and after 20 seconds leaves the device in the state `end`.
fn driver(layout: &'static Layout, ignored: u32, end: &'static str) -> Machine {
    let (machine, writes) = (layout.machine(), Cell::new(0));
    machine.on_write(&layout.reset.replace('/', "-"), move |machine, _, _| {
        if writes.replace(writes.get() + 1) >= ignored {
            machine.file(&file(0, layout.reset), "0\n");
            machine.file(&layout.counter(0, 0, "other_info/reset_req_count"), "1\n");
        }
        Ok(())
    });
    machine.on_wait(move |machine, waited| {
        if waited.as_secs() == 20 {
            machine.file(&file(0, layout.reset), end);
        }
    });
    machine
}

fn reset() -> Result<()> {
    Neuron::reset(&devices()[..1], &[])
}

#[test]
fn step_ends_as_the_drivers_reset_does() {
    for layout in [&OLD, &NEW] {
        let machine = driver(layout, 0, "1\n");
        assert_eq!((reset(), machine.actions().len()), (Ok(()), 1));
        driver(layout, 0, "2\n");
        assert!(reset().unwrap_err().contains("could not reset"));
        driver(layout, 0, "0\n");
        assert!(reset().unwrap_err().contains("still resetting"));
    }
}

#[test]
fn ignored_write_is_repeated_for_a_moment_and_then_fails_the_step() {
    let machine = driver(&OLD, 2, "1\n");
    assert_eq!((reset(), machine.actions().len()), (Ok(()), 3));
    driver(&OLD, u32::MAX, "1\n");
    assert!(reset().unwrap_err().contains("a process has the device open"));
}

#[test]
fn repeated_step_waits_for_the_reset_that_is_under_way() {
    let machine = driver(&OLD, 0, "1\n");
    machine.file(&file(0, "reset"), "0\n");
    assert_eq!((reset(), machine.actions().len()), (Ok(()), 0));
}

#[test]
fn driver_that_would_only_pretend_is_not_asked() {
    OLD.machine().file("/sys/module/neuron/parameters/no_reset", "1\n");
    assert!(Neuron::plan(&devices()[0], &[]).unwrap_err().contains("no_reset"));
}
