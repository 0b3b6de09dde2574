//! What the SDK does on behalf of every vendor.

use std::time::Duration;

use hostler_sdk::fake::{Checkup, Machine};
use hostler_sdk::health::{Check, Examine, Remedy};
use hostler_sdk::hwmon::Monitor;
use hostler_sdk::kernel_log::Sign;
use hostler_sdk::{Device, Result, discovery, files, recovery, settings, sysfs};

const PCI: &str = "0000:3b:00.0";
const STATE: &str = "/sys/class/acme/acme0/state";

struct Acme;

impl Examine for Acme {
    fn examine(check: &mut Check) -> Result<()> {
        let table = [
            ("fatal", Sign::NeedsReset("it died")),
            ("burnt", Sign::NeedsRepair("it burnt")),
            ("probed", Sign::Restarted),
        ];
        check.hear("acme", &table);
        let Some(card) = check.entry("acme") else { return Ok(()) };
        if check.counter("errors", card.parse("errors")) > 0 {
            check.needs_reset("its errors rose");
        }
        if files::text(&card.file("state"))? != "ready" {
            check.unhealthy("it is busy");
        }
        Ok(())
    }
}

fn cards() -> Vec<Device> {
    sysfs::devices("acme", "acme", "acme.com/card", "card", |_, _| {}).unwrap()
}

fn one_card() -> (Machine, Checkup<Acme>) {
    let machine = Machine::new();
    machine.pci(PCI, 0x1234, 0x1200);
    machine.entry("acme", "acme0", PCI, Some("/dev/acme0"));
    machine.file(STATE, "ready\n");
    (machine, Checkup::of(&cards()[0]))
}

fn remedy_after_tick(checkup: &mut Checkup<Acme>) -> Option<Remedy> {
    checkup.tick().unwrap();
    checkup.fault().map(|fault| fault.remedy)
}

#[test]
fn a_fault_that_needs_a_reset_ends_only_after_one_and_once_the_device_works() {
    let cures: [fn(&mut Checkup<Acme>); 3] = [
        |checkup| checkup.occasion.maintenances += 1,
        Checkup::reboot,
        |checkup| drop(checkup.log("acme 0000:3b:00.0: probed")),
    ];
    for cure in cures {
        let (machine, mut checkup) = one_card();
        assert_eq!(checkup.log("acme 0000:af:00.0: fatal").unwrap().verdict, None);
        checkup.log("acme 0000:3b:00.0: fatal").unwrap();
        assert_eq!(remedy_after_tick(&mut checkup), Some(Remedy::Reset));
        machine.file(STATE, "booting\n");
        cure(&mut checkup);
        assert_eq!(remedy_after_tick(&mut checkup), Some(Remedy::Reset));
        machine.file(STATE, "ready\n");
        assert!(!checkup.log("acme 0000:3b:00.0: hello").unwrap().fixed);
        assert_eq!(remedy_after_tick(&mut checkup), None);
    }
}

#[test]
fn a_fault_that_needs_a_repair_outlasts_resets_and_reboots() {
    let (_machine, mut checkup) = one_card();
    checkup.log("acme 0000:3b:00.0: burnt").unwrap();
    checkup.occasion.maintenances += 1;
    checkup.reboot();
    assert_eq!(remedy_after_tick(&mut checkup), Some(Remedy::Repair));
}

#[test]
fn an_error_makes_the_verdict_unknown_but_hides_no_fault() {
    let (machine, mut checkup) = one_card();
    machine.file("/sys/class/acme/acme0/errors", "4\n");
    assert_eq!(checkup.tick().unwrap().reading("errors-total"), Some(4.0));
    machine.remove(STATE);
    assert!(checkup.tick().is_err());
    machine.file("/sys/class/acme/acme0/errors", "5\n");
    assert_eq!(remedy_after_tick(&mut checkup), Some(Remedy::Reset));
}

#[test]
fn a_device_follows_its_function_to_a_new_number_and_never_takes_anothers_entry() {
    let (machine, mut checkup) = one_card();
    machine.pci("0000:af:00.0", 0x1234, 0x1200);
    machine.remove("/sys/class/acme/acme0").entry(
        "acme",
        "acme0",
        "0000:af:00.0",
        Some("/dev/acme0"),
    );
    checkup.tick().unwrap();
    assert_eq!(checkup.fault().unwrap().reason, "its driver no longer lists it");
    let renumbered = machine.entry("acme", "acme5", PCI, Some("/dev/acme5"));
    assert_eq!(checkup.device.entry("acme"), Some(renumbered));
}

#[test]
fn only_a_serial_number_that_tells_a_device_apart_becomes_its_id() {
    let serials = ["A1", "twin", "twin", "0x0000", "FFFF", "has space", &"9".repeat(200)];
    let device = |(index, serial): (u32, &str)| {
        let mut device = Device::new("kept", index, "acme.com/card", "card");
        device.set("serial", Some(serial));
        device
    };
    let mut devices = Vec::from_iter((0..).zip(serials).map(device));
    discovery::identify(&mut devices, "acme-", "serial");
    assert_eq!(devices[0].id, "acme-A1");
    assert!(devices[1..].iter().all(|device| device.id == "kept"));
}

#[test]
fn peers_by_index_become_one_link_for_each_pair() {
    let devices = [4, 6, 7].map(|index| Device::new("card", index, "acme.com/card", "card"));
    let links = discovery::links(&devices, "wire", |device| match device.index {
        4 => vec![6, 6, 4, 9],
        6 => vec![4, 4],
        _ => vec![6],
    });
    assert_eq!(
        Vec::from_iter(links.iter().map(|it| (it.a, it.b, it.count))),
        [(0, 1, 2), (1, 2, 1)]
    );
}

#[test]
fn a_monitor_gives_its_lowest_sensors_in_the_units_of_a_report() {
    let (machine, _) = one_card();
    for (file, text) in
        [("temp10_input", "1"), ("temp2_input", "-4500"), ("power1_input", "2500000")]
    {
        machine.file(&format!("/sys/bus/pci/devices/{PCI}/hwmon/hwmon7/{file}"), text);
    }
    let monitor = Monitor::of(&sysfs::Entry::at("/sys/class/acme/acme0")).unwrap();
    assert_eq!(
        (monitor.temperature(), monitor.power(), monitor.energy()),
        (Some(-4.5), Some(2.5), None)
    );
}

#[test]
fn a_wait_ends_when_the_device_answers_or_at_its_limit() {
    let machine = Machine::new();
    machine.on_wait(|machine, waited| {
        if waited >= Duration::from_secs(5) {
            machine.file(STATE, "ready");
        }
    });
    let wait = || recovery::wait_for(Duration::from_secs(3), || files::text(STATE).ok());
    assert_eq!([wait(), wait()], [None, Some("ready".into())]);
}

#[test]
fn an_unknown_setting_is_noted_with_the_known_ones() {
    Machine::new().setting("fan", true).setting("typo", 1);
    assert_eq!(settings::flag("fan"), Ok(Some(true)));
    let note = "the setting typo is ignored: there are only fan and clock";
    assert_eq!(settings::unknown(&["fan", "clock"]), [note]);
}
