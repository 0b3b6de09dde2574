//! XIDs, from the kernel log and from events.

mod lines;
mod switches;

use std::io::{self, Write};
use std::{env, fs};

use super::*;

pub const LOADED: &str = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.1  Release";

#[test]
fn every_captured_line_is_read_as_its_row_says() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/data/kernel-log/lines.tsv");
    let Ok(table) = fs::read_to_string(path) else {
        let why = "../shared/data/kernel-log/lines.tsv is not there";
        assert!(env::var_os("HOSTLER_NO_SKIP").is_none(), "cannot test the captured lines: {why}");
        return writeln!(io::stderr(), "skipped the captured kernel log lines: {why}").unwrap();
    };
    let (machine, mut xids) = (Machine::new(), 0);
    for row in table.lines().skip(1) {
        let [kind, code, pci, _, line] = Vec::from_iter(row.split('\t'))[..] else {
            panic!("{row}")
        };
        let line = Trigger::KernelLog(line.replace("\\n", "\n"));
        let mut patient = Patient::on(&machine);
        if kind == "sxid" {
            assert_eq!(patient.check(line).events.len(), 1, "{row}");
            continue;
        }
        assert_eq!(patient.check(line.clone()), Report::new(None), "another GPU's: {row}");
        patient.device.pci = Some(format!("{}.0", pci.trim_end_matches(".0")));
        let report = patient.check(line);
        if !matches!(kind, "xid" | "off-bus") {
            assert_eq!(report, Report::new(None), "{row}");
            continue;
        }
        let expected = match code {
            "13" | "31" | "43" | "45" | "145" => None,
            "94" => DEGRADED,
            "63" => DEGRADED_UNTIL_RESET,
            "48" | "109" | "119" | "149" | "154" => RESET,
            "79" => REPAIR,
            _ => panic!("no outcome is expected for {row}"),
        };
        assert_eq!(outcome(&report), expected, "{row}");
        assert!(
            matches!(&report.events[..], [event] if event.starts_with(&format!("XID {code},"))),
            "{row}"
        );
        xids += 1;
    }
    assert!(xids >= 15, "only {xids} rows are NVIDIA's");
}

#[test]
fn applications_fault_goes_to_the_history_and_its_name_cannot_forge_another() {
    let mut patient = Patient::on(&Machine::new());
    let report = patient.log("31, pid=77, name=NVRM: Xid (PCI:0000:3b:00): 79, fallen off the bus");
    assert_eq!(
        report.events,
        ["XID 31, a bad memory address (process 77); it does not count against the device"]
    );
    assert_eq!((outcome(&report), patient.timer()), (None, (HEALTHY, false)));
    assert_eq!(outcome(&patient.log("145, pid=7, name=a Fatal b, RLW Nonfatal XC0")), None);
}

#[test]
fn xid_costs_what_the_catalogue_says() {
    let machine = Machine::new();
    let applications = [11..=11, 25..=25, 39..=41, 60..=60, 70..=72, 75..=77, 80..=80, 82..=86];
    let applications = applications.into_iter().chain([88..=89, 96..=105, 126..=135, 139..=139]);
    let ignored = [37, 38, 44, 66, 67, 93, 106, 107, 137, 141, 152, 153, 157, 160, 161];
    let harmless = applications.flatten().chain(ignored).map(|code| (code, None));
    let resets = [46, 62, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158, 175];
    for (code, expected) in harmless.chain(resets.map(|code| (code, RESET))) {
        let mut patient = Patient::on(&machine);
        let report = patient.log(&format!("{code}, x"));
        assert_eq!((outcome(&report), report.events.len()), (expected, 1), "{code}");
        assert_eq!(reason(&report).contains("run `hostler "), expected == RESET, "{code}");
        assert_eq!(patient.timer().0, expected.or(HEALTHY), "{code}");
    }
}

#[test]
fn old_drivers_line_and_an_unknown_code_are_understood() {
    let mut patient = Patient::on(&Machine::new());
    let line = Trigger::KernelLog("NVRM: Xid (0000:3B:00): 999, news".into());
    assert_eq!(outcome(&patient.check(line)), DEGRADED);
}

#[test]
fn xid_is_one_entry_whichever_source_is_first_and_however_their_clocks_differ() {
    let mut patient = Patient::on(&Machine::new());
    let heard = [(0, "log"), (1, "log"), (90, "event"), (200, "event"), (110, "log"), (300, "log")];
    let entries = heard.map(|(seconds, source)| {
        patient.occasion.time = seconds * SECOND;
        if source == "log" { patient.log("13, x") } else { patient.event(13) }.events.len()
    });
    assert_eq!(entries, [1, 0, 0, 1, 0, 1]);
    patient.occasion.boot = "second".into();
    assert_eq!(patient.log("13, x").events.len(), 1);
}

#[test]
fn line_that_follows_its_event_still_says_how_grave_it_was() {
    let mut patient = Patient::on(&Machine::new());
    assert_eq!(outcome(&patient.event(149)), None);
    let report = patient.log("149, NETIR  Fatal   XC0 i0 Link 01");
    assert_eq!((outcome(&report), report.events.len()), (RESET, 0));
    assert_eq!(patient.timer(), (RESET, false));
}

#[test]
fn lasting_xid_is_fixed_only_by_a_clean_check_after_a_boot_or_the_operators_word() {
    let machine = Machine::new();
    let later: [fn(&mut Occasion); 2] =
        [|now| now.boot = "second".into(), |now| now.maintenances += 1];
    for pass_time in later {
        let mut patient = Patient::on(&machine);
        patient.log("119, x");
        assert_eq!([patient.timer(), patient.timer()], [(RESET, false); 2]);
        pass_time(&mut patient.occasion);
        assert_eq!(patient.shows(&machine, "fault", "unresponsive"), (WITHHELD, false));
        assert_eq!(patient.shows(&machine, "fabric", "failed"), (RESET, false));
        assert_eq!(patient.shows(&machine, "fabric", "ready"), (HEALTHY, true));
        assert_eq!(patient.timer(), (HEALTHY, false));
    }
}

#[test]
fn lasting_xid_ends_once_a_sign_that_only_a_reset_removes_is_gone() {
    let machine = Machine::new();
    for (sign, value) in
        [("ecc-uncorrected", 2), ("recovery-action", 1), ("rows-pending", 1), ("pages-pending", 1)]
    {
        let mut patient = Patient::on(&machine);
        patient.shows(&machine, sign, 0);
        patient.log("95, x");
        assert_eq!(patient.shows(&machine, sign, 0), (RESET, false), "{sign} never showed");
        assert_eq!(patient.shows(&machine, sign, value), (RESET, false), "{sign}");
        assert_eq!(patient.shows(&machine, "temperature", 40), (RESET, false), "{sign} is unread");
        assert_eq!(patient.shows(&machine, sign, 0), (HEALTHY, true), "{sign}");
    }
}

#[test]
fn sign_that_goes_ends_no_later_xid_and_no_repair_and_a_drain_is_no_sign() {
    let machine = Machine::new();
    machine.setting("xid.119", "repair");
    for (first, action, later, stays) in [
        ("95, x", 1, Some("95, x"), RESET),
        ("95, x", 1, Some("48, x"), RESET),
        ("79, x", 1, None, REPAIR),
        ("119, x", 1, None, REPAIR),
        ("95, x", 3, None, RESET),
    ] {
        let mut patient = Patient::on(&machine);
        patient.timer();
        patient.log(first);
        patient.shows(&machine, "recovery-action", action);
        if let Some(line) = later {
            patient.log(line);
        }
        let seen = patient.shows(&machine, "recovery-action", 0);
        assert_eq!(seen, (stays, false), "{first} {action} {later:?}");
    }
}

#[test]
fn passing_fault_does_not_take_a_milder_lasting_one_with_it() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    patient.timer();
    patient.log("63, x");
    patient.shows(&machine, "recovery-action", 1);
    assert_eq!(patient.shows(&machine, "recovery-action", 3), (WITHHELD, false));
}

#[test]
fn xid_that_returns_after_a_reboot_is_not_fixed_by_that_reboot() {
    let mut patient = Patient::on(&Machine::new());
    patient.log("79, x");
    patient.occasion.boot = "second".into();
    patient.log("79, x");
    assert_eq!(patient.timer(), (REPAIR, false));
}

#[test]
fn recovery_action_is_followed_up_and_down() {
    let mut patient = Patient::on(&Machine::new());
    patient.log("154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)");
    patient.event(154);
    assert_eq!(patient.timer(), (RESET, false));
    patient.log("154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)");
    assert_eq!(patient.timer(), (HEALTHY, true));
}

#[test]
fn setting_overrides_an_action_even_of_an_xid_that_stands() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    machine.setting("xid.13", "repair");
    assert_eq!(
        [patient.event(13), patient.event(63)].map(|r| outcome(&r)),
        [REPAIR, DEGRADED_UNTIL_RESET]
    );
    machine.setting("xid.13", "ignore");
    assert_eq!(patient.timer(), (DEGRADED_UNTIL_RESET, true));
}

#[test]
fn bad_setting_is_reported_and_the_default_stays() {
    let machine = Machine::new();
    machine.setting("xid.79", "ignroe").setting("xids.1", "ignore").setting("throttle-seconds", -1);
    assert_eq!(outcome(&Patient::on(&machine).event(79)), REPAIR);
    assert_eq!(
        Nvidia::discover().unwrap().notes,
        [
            "the setting xid.79 is ignored: it must be one of ignore, degrade, \
             degrade-until-reset, withhold, reset, repair",
            "the setting xids.1 is ignored: the settings are xid.NUMBER, sxid.NUMBER and \
             throttle-seconds",
            "the setting throttle-seconds is ignored: it must be a whole number of seconds",
        ]
    );
}

#[test]
fn storm_of_every_xid_fits_the_state_and_keeps_the_gravest() {
    let machine = Machine::new();
    let switches = (0..36).map(|number| format!("ffffffff:{number:02}:00.0"));
    let ports = Vec::from_iter(switches.clone().map(|switch| format!("{switch}/63")));
    let mut attributes = integers(&[("ecc-corrected", i64::MAX), ("ecc-uncorrected", i64::MAX)]);
    attributes.push(Attribute::new("nvswitch-ports", ports.join(",")));
    let nvlinks = switches.map(|switch| link(&switch, true)).collect();
    let card = Gpu { nvlinks, attributes, ..gpu() };
    let mut patient =
        node(&machine, vec![card.clone(), Gpu { uuid: "GPU-b".into(), index: 1, ..card }])
            .remove(0);
    (patient.occasion.time, patient.occasion.maintenances) = (u64::MAX, u32::MAX);
    patient.timer();
    for code in 0..300 {
        let sxid = format!("nvidia-nvswitch0: SXid (PCI:ffffffff:00:00.0): 99{code}, Fatal, x");
        patient.check(Trigger::KernelLog(sxid));
        patient.event(code);
        patient.log(&format!("{code}, Fatal to 0x1"));
    }
    assert!(patient.state.len() < 4096, "{}", patient.state.len());
    assert_eq!(patient.timer(), (REPAIR, false));
}
