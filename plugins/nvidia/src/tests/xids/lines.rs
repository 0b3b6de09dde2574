//! The driver's lines that have no XID, and what ends a logged fault.

use super::*;

const FIRST_XID: &str = "NVRM: GPU at PCI:0000:3b:00: GPU-a";
const ASKS_FOR_RESET: &str =
    "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)";

fn say(patient: &mut Patient, line: &str) -> Report {
    patient.check(Trigger::KernelLog(line.into()))
}

#[test]
fn each_way_in_which_the_driver_loses_a_gpu_withholds_it() {
    let machine = Machine::new();
    for (message, expected) in [
        ("GPU @.0: GPU has fallen off the bus.", REPAIR),
        ("GPU at @.0 has fallen off the bus.", REPAIR),
        (
            "The NVIDIA GPU @.0\nNVRM: (PCI ID: 10de:2330) installed in this system has\n\
             NVRM: fallen off the bus and is not responding to commands.",
            REPAIR,
        ),
        ("GPU @.0: GPU does not have the necessary power cables connected.", REPAIR),
        ("GPU @.0: RmInitAdapter failed! (0x62:0x40:1860)", WITHHELD),
        ("GPU @.0: rm_init_adapter failed, device minor number 2", WITHHELD),
        ("GPU @.0: request_irq() failed (-22)", WITHHELD),
        ("GPU @.0: Device is currently unavailable", WITHHELD),
        ("Device start failed for @.0 (ret=-5)", WITHHELD),
        ("GPU @.0: A fatal error was detected.", RESET),
        ("GPU @.0: PCI channel for the device is offline", RESET),
        ("Attempting to remove device @.0 with non-zero usage count!", RESET),
        ("Rate limiting GSP RPC error prints for GPU at PCI:@ (printing 1 of every 30).", RESET),
        ("GPU @.0: GPU serial number is 1.", None),
        ("GPU @.0: RmInitAdapter succeeded!", None),
        ("GPU @.0 is already bound to vfio-pci.", None),
        ("GPU at PCI:@: GPU-a", None),
    ] {
        let mut patient = Patient::on(&machine);
        let line = |address| format!("NVRM: {}", message.replace('@', address));
        assert_eq!(say(&mut patient, &line("0000:3c:00")), Report::new(None), "{message}");
        assert_eq!(outcome(&say(&mut patient, &line("0000:3b:00"))), expected, "{message}");
        // NVML describes the GPU, so it has started after all.
        let later = if [None, WITHHELD].contains(&expected) { HEALTHY } else { expected };
        assert_eq!(patient.timer().0, later, "{message}");
    }
}

#[test]
fn gpu_that_fails_to_start_again_and_again_is_one_entry() {
    let mut patient = Patient::on(&Machine::new());
    let entries = [0, 60, 120].map(|seconds| {
        patient.occasion.time = seconds * SECOND;
        say(&mut patient, "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x23:0x65:1)")
            .events
            .len()
    });
    assert_eq!(entries, [1, 0, 0]);
}

#[test]
fn users_text_in_a_kernel_line_neither_condemns_nor_clears() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    patient.log("119, x");
    for text in [
        LOADED,
        FIRST_XID,
        "NVRM: Xid (PCI:0000:3b:00): 79, x",
        "nvidia-nvswitch0: SXid (PCI:0000:c0:00.0): 23001, Fatal, Link 01 x",
    ] {
        for program in ["a", "[", "[] ", "kernel: ", "kern  :warn  : ", "NVRM: "] {
            let line = format!("{program}[77]: segfault at 0 ip 1 sp 2 error 4 in ] {text}[1+2]");
            let report = say(&mut patient, &line);
            assert_eq!((report.verdict, report.events.len()), (None, 0), "{line}");
        }
        patient.log(&format!("13, pid=7, name={text}, x"));
    }
    assert_eq!(patient.timer(), (RESET, false));
}

#[test]
fn fault_from_before_a_driver_reload_ends_with_a_clean_check_and_a_later_one_stays() {
    let machine = Machine::new();
    for code in [119, 79] {
        let mut patient = Patient::on(&machine);
        patient.log(&format!("{code}, x"));
        say(&mut patient, LOADED);
        assert_eq!(patient.shows(&machine, "fault", "unresponsive"), (WITHHELD, false));
        assert_eq!(patient.shows(&machine, "temperature", 40), (HEALTHY, true));
    }
    let mut patient = Patient::on(&machine);
    patient.log("119, x");
    say(&mut patient, LOADED);
    patient.log("119, x");
    assert_eq!(patient.timer(), (RESET, false));
}

#[test]
fn line_before_the_first_xid_of_a_restarted_gpu_ends_older_faults_but_not_its_own_event() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    patient.log("95, x");
    say(&mut patient, FIRST_XID);
    patient.log("13, x");
    assert_eq!(patient.timer(), (HEALTHY, true));

    patient.event(95);
    say(&mut patient, FIRST_XID);
    assert_eq!(patient.timer(), (RESET, false));
    patient.log("64, x");
    say(&mut patient, FIRST_XID);
    assert_eq!(patient.timer().0, REPAIR);
}

#[test]
fn new_start_of_a_gpu_without_persistence_mode_ends_no_fault() {
    let machine = Machine::new();
    for (sign, expected) in [
        ("ecc-uncorrected", RESET),
        ("recovery-action", RESET),
        ("pages-pending", RESET),
        ("rows-pending", HEALTHY),
    ] {
        let mut patient = Patient { persistent: false, ..Patient::on(&machine) };
        patient.log("95, x");
        patient.log(ASKS_FOR_RESET);
        patient.shows(&machine, sign, 1);
        say(&mut patient, FIRST_XID);
        assert_eq!(patient.shows(&machine, sign, 0).0, expected, "{sign}");
    }
}

#[test]
fn replayed_fault_ends_if_the_driver_no_longer_asks_for_the_reset_that_it_logged() {
    let machine = Machine::new();
    let after = |replayed: bool, lines: &[&str], name, value: i64| {
        let mut patient = Patient::on(&machine);
        if !replayed {
            patient.timer();
        }
        lines.iter().for_each(|line| _ = patient.log(line));
        patient.shows(&machine, name, value).0
    };
    assert_eq!(after(true, &["119, x", ASKS_FOR_RESET], "recovery-action", 0), HEALTHY);
    assert_eq!(after(true, &["119, x", ASKS_FOR_RESET], "recovery-action", 1), RESET);
    assert_eq!(after(true, &["119, x"], "recovery-action", 0), RESET);
    assert_eq!(after(false, &["119, x", ASKS_FOR_RESET], "recovery-action", 0), RESET);
    assert_eq!(after(true, &["63, x"], "rows-pending", 0), HEALTHY);
    assert_eq!(after(true, &["48, x", "63, x"], "rows-pending", 0), RESET);
}

#[test]
fn only_a_fault_that_was_logged_while_nobody_looked_names_clear() {
    let machine = Machine::new();
    let mut first_start = Patient::on(&machine);
    assert!(reason(&first_start.log("119, x")).contains("`hostler clear GPU-a`"));
    assert!(reason(&first_start.check(Trigger::Timer)).contains("`hostler clear GPU-a`"));

    for (seconds, replayed) in [(5, false), (3600, true)] {
        let mut patient = Patient::on(&machine);
        patient.timer();
        assert_eq!(
            reason(&patient.log("119, x")),
            "XID 119, a call to the GSP firmware timed out; run `hostler reset` on it"
        );
        patient.occasion.time = seconds * SECOND;
        let report = patient.check(Trigger::Timer);
        assert_eq!(outcome(&report), RESET);
        assert_eq!((reason(&report).contains("hostler clear"), report.fixed), (replayed, replayed));
        patient.occasion.time += 3600 * SECOND;
        assert_eq!(patient.timer(), (RESET, false));
    }
}

#[test]
fn state_of_the_first_release_is_read_whole() {
    let machine = Machine::new();
    let mut patient = Patient::on(&machine);
    patient.timer();
    let state = String::from_utf8(patient.state.clone()).unwrap();
    let boot = state.lines().next().unwrap().strip_prefix("boot ").unwrap();
    let old = format!(
        "boot {boot}\nxid 79 repair {boot}/0\nxid 154 reset {boot}/0\nheard 13 0 -\necc-count 2\n\
         throttled 0\nheld repair - {boot}/0"
    );
    patient.state = old.into_bytes();
    assert_eq!(patient.log("13, x").events.len(), 0);
    assert_eq!(reason(&patient.check(Trigger::Timer)), "XID 79, fell off the bus");
    machine.setting("xid.79", "ignore");
    assert_eq!(patient.timer(), (RESET, true));
    machine.setting("xid.154", "ignore");
    assert_eq!(patient.shows(&machine, "ecc-uncorrected", 3), (RESET, false));
}
