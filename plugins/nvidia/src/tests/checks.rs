//! What timer checks make of a snapshot.

mod nvlinks;
mod readings;

use hostler_sdk::nvml::{Error, Process};

use super::*;

const ECC: &str = "ecc-uncorrected";

#[test]
fn readings_are_those_that_the_driver_gave_and_a_well_gpu_changes_no_state() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    let bare = patient.check(Trigger::Timer);
    assert_eq!((outcome(&bare), &bare.readings[..]), (HEALTHY, &[][..]));

    let process = Process { pid: 7, attributes: integers(&[("memory", 512)]) };
    let attributes = integers(&[("temperature", 61), ("ecc-corrected", 3)]);
    answer(&machine, Gpu { attributes, processes: Some(vec![process]), ..gpu() });
    patient.occasion.time += SECOND;
    let report = patient.check(Trigger::Timer);
    assert_eq!(
        Vec::from_iter(report.readings.iter().map(|r| (&*r.name, r.value, r.process))),
        [
            ("temperature", 61.0, None),
            ("ecc-corrected-total", 3.0, None),
            ("memory-used", 512.0, Some(7))
        ]
    );
    patient.occasion.time += 3600 * SECOND;
    assert_eq!(patient.check(Trigger::Timer).state, report.state);
}

#[test]
fn uncorrectable_error_stays_until_the_count_shows_a_reset() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    assert_eq!(patient.shows(&machine, ECC, 2), (HEALTHY, false), "the baseline");
    assert_eq!(patient.shows(&machine, ECC, 3), (RESET, false));
    patient.occasion.maintenances += 1;
    assert_eq!(patient.shows(&machine, "temperature", 40), (RESET, false), "no count");
    assert_eq!(patient.shows(&machine, ECC, 3), (RESET, false), "nobody reset it");
    assert_eq!(patient.shows(&machine, ECC, 1), (RESET, false), "it failed again");
    assert_eq!(patient.shows(&machine, ECC, 0), (HEALTHY, true));
}

#[test]
fn count_that_is_back_at_zero_shows_no_reset_unless_persistence_mode_was_on_throughout() {
    let machine = Machine::new();
    let evidence: [fn(&mut Patient); 3] = [
        |it| it.occasion.maintenances += 1,
        |it| it.occasion.boot = "second".into(),
        |it| _ = it.check(Trigger::KernelLog(xids::LOADED.into())),
    ];
    for (modes, give) in [(false, false), (false, true), (true, false)].into_iter().zip(evidence) {
        let mut patient = Patient { persistent: modes.0, ..Patient::on(&machine) };
        patient.shows(&machine, ECC, 0);
        patient.shows(&machine, ECC, 1);
        patient.occasion.maintenances += 1;
        assert_eq!(patient.shows(&machine, ECC, 1), (RESET, false), "it was named, but not reset");
        patient.persistent = modes.1;
        for _ in 0..2 {
            assert_eq!(patient.shows(&machine, ECC, 0), (RESET, false), "{modes:?}");
        }
        give(&mut patient);
        assert_eq!(patient.shows(&machine, ECC, 0), (HEALTHY, true), "{modes:?}");
    }
}

#[test]
fn count_starts_from_zero_with_each_boot() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    patient.shows(&machine, ECC, 1);
    patient.occasion.boot = "second".into();
    assert_eq!(patient.shows(&machine, ECC, 1), (RESET, false));
    patient.occasion.boot = "third".into();
    assert_eq!(patient.shows(&machine, ECC, 0), (HEALTHY, true));
}

#[test]
fn ecc_event_withholds_at_once_and_an_older_count_does_not_undo_it() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    patient.shows(&machine, ECC, 0);
    assert_eq!(
        outcome(&patient.check(Trigger::DriverEvent(vec![Attribute::new(ECC, true)]))),
        RESET
    );
    assert_eq!(patient.timer(), (RESET, false));
    patient.occasion.maintenances += 1;
    assert_eq!(patient.timer(), (HEALTHY, true));
}

#[test]
fn fault_that_the_driver_declares_ends_when_it_says_so_not_when_it_says_nothing() {
    let machine = Machine::new();
    for (name, value, expected) in [
        ("rows-failed", 1, REPAIR),
        ("rows-pending", 1, DEGRADED_UNTIL_RESET),
        ("pages-pending", 1, RESET),
        ("recovery-action", 4, RESET),
        ("recovery-action", 6, RESET),
        ("recovery-action", 7, RESET),
        ("sram-threshold-exceeded", 1, REPAIR),
        ("memory-unrepairable", 1, REPAIR),
        ("tpc-repair-pending", 1, RESET),
        ("channel-repair-pending", 1, DEGRADED_UNTIL_RESET),
    ] {
        let mut patient = Patient::on(&machine);
        assert_eq!(patient.shows(&machine, name, value), (expected, false), "{name}");
        let report = patient.check(Trigger::Timer);
        assert_eq!(reason(&report).contains("run `hostler "), expected != REPAIR, "{name}");
        assert_eq!(patient.shows(&machine, "temperature", 40), (HEALTHY, false), "{name}");
        assert_eq!(patient.shows(&machine, name, 0), (HEALTHY, true), "{name}");
    }
}

#[test]
fn gpu_that_is_silent_or_not_ready_is_out_until_it_answers_well() {
    let machine = Machine::new();
    for (name, value, expected, lasts) in [
        ("fault", "lost", REPAIR, true),
        ("fault", "needs-reset", RESET, true),
        ("fault", "unresponsive", WITHHELD, false),
        ("fabric", "in-progress", WITHHELD, false),
        ("fabric-health", "unhealthy", WITHHELD, false),
        ("fabric-health", "limited-capacity", DEGRADED, false),
        ("fabric-health", "healthy", HEALTHY, false),
    ] {
        let mut patient = Patient::on(&machine);
        assert_eq!(patient.shows(&machine, name, value), (expected, false), "{value}");
        assert_eq!(patient.shows(&machine, "fabric", "ready"), (HEALTHY, lasts), "{value}");
    }
}

#[test]
fn gpu_in_mig_mode_need_not_have_joined_the_fabric() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    for (name, value) in
        [("fabric", "not-started"), ("fabric", "in-progress"), ("fabric-health", "unhealthy")]
    {
        let attributes = vec![Attribute::new("mig-enabled", true), Attribute::new(name, value)];
        answer(&machine, Gpu { attributes, ..gpu() });
        assert_eq!(patient.timer().0, HEALTHY, "{value}");
    }
}

#[test]
fn only_a_hardware_slowdown_that_goes_on_for_a_minute_degrades() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    let seen =
        [(0, 0x24), (90, 0x24), (100, 0x8), (150, 0x1), (170, 0x48), (229, 0x48), (230, 0x80)];
    let outcomes = seen.map(|(seconds, bits)| {
        patient.occasion.time = seconds * SECOND;
        patient.shows(&machine, "throttle-reasons", bits).0
    });
    assert_eq!(outcomes, [HEALTHY, HEALTHY, HEALTHY, HEALTHY, HEALTHY, HEALTHY, DEGRADED]);
    machine.setting("throttle-seconds", 61);
    assert_eq!(patient.timer().0, HEALTHY);
}

#[test]
fn without_nvml_a_check_cannot_tell_but_the_log_is_still_read() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    let version = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.86.15  Release";
    machine
        .nvml(Err(Error::Absent("no match".into())))
        .file("/proc/driver/nvidia/version", version);
    let why = Nvidia::check(&patient.device, &patient.occasion, None, b"\xff garbled").unwrap_err();
    assert_eq!(why, "the kernel module is version 570.86.15, and no match");
    assert_eq!(outcome(&patient.log("79, x")), REPAIR);
}
