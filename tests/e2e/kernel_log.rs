//! Every line of the kernel's log reaches the plugins that it concerns, and no others.

use std::fs::{self, File};
use std::io::Write;

use hostler_api::{DeviceState, Health};
use rustix::process::Signal;

use crate::health::{after_many_checks, becomes, check_often, device, events, withheld};
use crate::rig::*;

/// Lines about the GPU on a bus that all differ, with the GPU's loss among the first.
fn flood(bus: u8, sequence: std::ops::Range<u32>) -> String {
    let fatal = sequence.start + 10;
    let line = |n| match n == fatal {
        true => format!("NVRM: Xid (PCI:0000:0{bus}:00): 79, GPU has fallen off the bus."),
        false => format!("nvidia 0000:0{bus}:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT {n:#x}]"),
    };
    sequence.map(|n| format!("3,{n},{n},-;{}\n", line(n))).collect()
}

#[test]
fn fatal_line_amid_a_flood_about_the_same_device_is_judged_at_start_and_live() {
    on(NEW_V2, |rig| {
        rig.use_fake_nvml().plug_in(&[gpu("a", 1, 0), gpu("b", 2, 1), gpu("c", 3, 2)]);
        let log = rig.path("root/dev/kmsg");
        fs::write(&log, flood(1, 0..5000)).unwrap();
        assert_eq!(rig.start().run("--gpus 2").ask("echo $HOSTLER_DEVICES"), "GPU-b,GPU-c");
        let mut log = File::options().append(true).open(log).unwrap();
        log.write_all(flood(2, 5000..10_000).as_bytes()).unwrap();
        until("both are withheld", || withheld(rig) == [0, 1]);
    });
}

#[test]
fn lines_beyond_what_is_kept_are_reported_as_unjudged() {
    on(NEW_V2, |rig| {
        rig.use_fake_nvml().plug_in(&[gpu("a", 1, 0)]);
        let lines = (0..5000).map(|n| format!("6,{n},{n},-;{:8000}.\n", "noise"));
        fs::write(rig.path("root/dev/kmsg"), String::from_iter(lines)).unwrap();
        becomes(rig.start(), 0, Health::Healthy);
        until("the loss is told", || {
            let events = events(rig, "--kind health");
            events.into_iter().find(|event| event.text.contains("a fault may have gone unseen"))
        });
    });
}

#[test]
fn failed_recovery_at_a_port_costs_the_device_below_it_through_checks_and_restarts() {
    on(ANY, |rig| {
        check_often(rig).simulate("mixed").start();
        let path = device(rig, 2).attributes["pci-path"].clone();
        let hostler_core::Value::Text(path) = path else { panic!("{path:?}") };
        let port = path.rsplit('/').nth(1).unwrap();
        let log = |rig: &Rig, text| {
            rig.hostler(&format!("sim log 'pcieport {port}: AER: {text}'")).succeeded()
        };
        log(rig, "Corrected error message received from 0000:21:00.0");
        assert_eq!(withheld(rig), [0; 0]);
        log(rig, "device recovery failed");
        after_many_checks(rig);
        rig.stop(Signal::KILL);
        after_many_checks(rig.start());
        assert_eq!(withheld(rig), [2]);
        rig.hostler(&format!("clear {}", device(rig, 2).id)).succeeded();
        after_many_checks(rig);
        assert_eq!(withheld(rig), [0; 0]);
    });
}

#[test]
fn lines_that_name_none_of_a_plugins_devices_need_the_grant() {
    on(ANY, |rig| {
        let asking = unruly_as("unruly", "2", "capabilities.kernel-log = ['acme: ']");
        rig.add_plugin("unruly.wasm", &asking).start();
        until("it is refused", || {
            let list = rig.hostler("plugin list").stdout;
            list.find("asks for kernel-log:acme: , which it has not been granted")
        });
    });
}

/// How often the unruly plugin has been asked to check a device.
fn checks(rig: &Rig) -> u64 {
    let unruly = rig.plugins().into_iter().find(|plugin| plugin.name == "unruly").unwrap();
    unruly.calls.iter().find(|calls| calls.function == "check").map_or(0, |calls| calls.count)
}

/// Adds a plugin that asks for the lines with `acme: `, and has a device without a PCI address.
fn add_log_reader<'a>(rig: &'a mut Rig, settings: &str) -> &'a mut Rig {
    let asking = unruly_as("unruly", "2", "capabilities.kernel-log = ['acme: ']");
    rig.add_unruly_device(settings).add_plugin("unruly.wasm", &asking);
    rig.configure("plugins.unruly.grant = ['kernel-log']")
}

/// Unlike `hostler sim log`, this asks for no round of checks.
fn log_lines(rig: &Rig, lines: &[&str]) {
    let records = lines.iter().enumerate().map(|(n, line)| format!("3,{n},{n},-;{line}\n"));
    let mut log = File::options().append(true).open(rig.path("root/dev/kmsg")).unwrap();
    log.write_all(String::from_iter(records).as_bytes()).unwrap();
}

fn use_own_log(rig: &mut Rig) -> &mut Rig {
    rig.put("root/dev/kmsg", "", 0o644);
    rig.flags.clear();
    rig.configure("discovery.root = 'root'\nhealth.interval = '1h'")
}

#[test]
fn device_without_a_pci_address_is_handed_the_lines_that_its_plugin_names() {
    on(ANY, |rig| {
        add_log_reader(use_own_log(rig), "").start();
        rig.until("it is checked", |s| s.devices[0].state == Some(DeviceState::Usable));
        let before = checks(rig);
        log_lines(rig, &["other: 1", "acme: 2", "pci 0000:01:00.0: 3", "usb 1-1: acme: 4"]);
        until("both lines are judged", || checks(rig) == before + 2);
    });
}

#[test]
fn device_is_not_judged_while_it_is_cleaned_and_its_lines_are_judged_before_it_is_free() {
    for interval in ["'1h'", "'20ms'"] {
        on(ANY, |rig| {
            add_log_reader(use_own_log(rig), "clean-up = 'sleep'").reconfigure("'1h'", interval);
            rig.configure("plugins.unruly.limits.step-ms = 4000").start();
            rig.hostler("run --device own -- true").succeeded();
            rig.until("it is being cleaned", |status| status.devices[0].cleaning);
            let before = checks(rig);
            log_lines(rig, &["acme: 1", "acme: 2", "acme: 3"]);
            rig.hostler("status").printed(&[" cleaning ", "its devices are being cleaned"]);
            until("the clean-up is over", || {
                let (more, is_cleaning) = (checks(rig) - before, device(rig, 0).cleaning);
                // One check may have been under way.
                assert!(more <= 1 || !is_cleaning, "it was checked {more} times");
                !is_cleaning
            });
            rig.until_idle();
            assert!(checks(rig) >= before + 4);
        });
    }
}
