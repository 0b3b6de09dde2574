//! Uncorrectable errors, as the kernel logs and counts them.

use super::*;

const FAILED: &str = "pcieport 0000:00:01.0: AER: device recovery failed";
const RECOVERED: &str = "pcieport 0000:00:01.0: AER: device recovery successful";
const FATAL: &str =
    "pcieport 0000:00:01.0: AER: Uncorrected (Fatal) error message received from 0000:03:00.0";
const BELOW: &str = "aer_rootport_total_err_fatal";

impl Slot {
    fn logs(&mut self, lines: &[&str]) -> Option<Verdict> {
        lines.iter().for_each(|line| drop(self.card.log(line).unwrap()));
        self.card.fault().cloned()
    }

    /// A card below a switch, whose ports are at 0000:01:00.0 and 0000:02:08.0.
    fn behind_a_switch() -> Self {
        let machine = Machine::new();
        let mut folder = "/sys/devices/pci0000:00".to_owned();
        for address in ["0000:00:01.0", "0000:01:00.0", "0000:02:08.0", ADDRESS] {
            folder = format!("{folder}/{address}");
            machine
                .file(&format!("{folder}/current_link_width"), "16\n")
                .file(&format!("{folder}/aer_dev_correctable"), "TOTAL_ERR_COR 0\n")
                .link(&format!("/sys/bus/pci/devices/{address}"), &folder);
        }
        let mut slot = Self { machine, card: Checkup::of(&device()) };
        assert_eq!(slot.after(PORT, BELOW, "0"), None);
        slot
    }
}

#[test]
fn a_fatal_error_is_read_in_every_kernels_spelling() {
    for line in [
        FATAL,
        "pcieport 0000:00:01.0: AER: Uncorrected (Fatal) error received: 0000:03:00.0",
        "pcieport 0000:00:01.0: AER: Multiple Uncorrectable (Fatal) error message received from \
         0000:03:00.0 (no details found)",
        "acme 0000:03:00.0: AER: PCIe Bus Error: severity=Uncorrected (Fatal), type=Inaccessible",
        "acme 0000:03:00.0: CXL Bus Error: severity=Uncorrectable (Fatal), type=Data Link Layer",
    ] {
        let mut slot = Slot::new();
        assert_eq!(slot.logs(&[line]), needs_reset("a fatal PCIe error at 0000:03:00.0"), "{line}");
    }
}

#[test]
fn a_device_that_the_kernel_gave_up_stays_out_until_it_is_found_anew() {
    let cannot = "acme 0000:03:00.0: AER: can't recover (no error_detected callback)";
    let late = "pcieport 0000:00:01.0: not ready 65535ms after DPC; giving up";
    for (lines, reason) in [
        (&[FAILED][..], "recovery from a PCIe error failed at 0000:00:01.0"),
        (&[FATAL, cannot, FAILED], "recovery from a PCIe error failed at 0000:03:00.0"),
        (&[late], "0000:00:01.0 did not come back from a reset"),
    ] {
        let mut slot = Slot::new();
        assert_eq!(slot.logs(lines), needs_reset(reason));
        slot.logs(&[RECOVERED]);
        assert_eq!([slot.fault(), slot.fault()], [needs_reset(reason), needs_reset(reason)]);
        slot.logs(&["pci 0000:03:00.0: [1af4:1050] type 00 class 0x038000 PCIe Endpoint"]);
        assert_eq!(slot.fault(), None);
    }
}

#[test]
fn a_device_that_the_kernel_recovered_comes_back_whether_count_or_line_is_seen_first() {
    let contained = "pcieport 0000:00:01.0: DPC: containment event, status:0x1f01 source:0x0000";
    for (first, counted_first) in [(FATAL, false), (FATAL, true), (contained, false)] {
        let mut slot = Slot::new();
        slot.after(PORT, BELOW, "0");
        slot.machine.file(&format!("{PORT}/{BELOW}"), "1");
        slot.machine.file(&format!("{CARD}/aer_dev_fatal"), "TOTAL_ERR_FATAL 2");
        if counted_first {
            slot.fault();
        }
        assert_eq!(slot.logs(&[first]).unwrap().remedy, Remedy::Reset);
        let recovered = degraded("the kernel recovered from a PCIe error at 0000:00:01.0");
        assert_eq!(slot.logs(&[RECOVERED]), recovered);
        assert_eq!(slot.fault(), None);
    }
}

#[test]
fn without_a_log_the_root_ports_count_shows_a_fatal_error() {
    let reason = "fatal PCIe errors below 0000:00:01.0 rose by 1";
    let mut slot = Slot::new();
    assert_eq!(slot.after(PORT, BELOW, "4"), None);
    assert_eq!(slot.after(PORT, BELOW, "5"), Some(Verdict::unhealthy(reason, Remedy::Reset)));
    assert_eq!(Slot::behind_a_switch().after(PORT, BELOW, "1"), degraded(reason));
}

#[test]
fn a_neighbour_behind_the_same_switch_costs_nothing() {
    let mut slot = Slot::behind_a_switch();
    slot.machine.file(&format!("{PORT}/{BELOW}"), "1");
    let lines = [
        &*FATAL.replace(ADDRESS, "0000:04:00.0"),
        "acme 0000:04:00.0: AER: can't recover (no error_detected callback)",
        "pcieport 0000:02:10.0: AER: device recovery failed",
    ];
    assert_eq!([slot.logs(&lines), slot.fault()], [None, None]);
    assert_eq!(slot.logs(&[FAILED]).unwrap().remedy, Remedy::Reset);
}

#[test]
fn every_link_up_to_the_root_port_is_judged() {
    let mut slot = Slot::behind_a_switch();
    assert_eq!(
        slot.after(&format!("{PORT}/0000:01:00.0"), "current_link_width", "4"),
        degraded("the PCIe link above it at 0000:01:00.0 narrowed from x16 to x4")
    );
    assert_eq!(
        Slot::behind_a_switch().after(PORT, "aer_dev_correctable", "TOTAL_ERR_COR 50"),
        degraded("correctable PCIe errors at 0000:00:01.0 rose by 50")
    );
}

#[test]
fn a_non_fatal_error_of_another_function_of_the_card_degrades_it() {
    let line = "snd_hda_intel 0000:03:00.1: PCIe Bus Error: severity=Uncorrectable (Non-Fatal), \
                type=Transaction Layer, (Requester ID)";
    let mut slot = Slot::new();
    assert_eq!(slot.logs(&[line]), degraded("a non-fatal PCIe error at 0000:03:00.1"));
    assert_eq!(slot.fault(), None);
}

#[test]
fn a_device_that_is_out_of_reach_is_out_until_it_answers() {
    let asleep = format!("{CARD}/power/runtime_status");
    for line in [
        "acme 0000:03:00.0: Unable to change power state from D3cold to D0, device inaccessible",
        "acme 0000:03:00.0: can't change power state from D3cold to D0 (config space inaccessible)",
        "acme 0000:03:00.0: Device config space inaccessible; unable to save state",
    ] {
        let mut slot = Slot::new();
        slot.machine.file(&asleep, "suspended");
        assert_eq!(slot.logs(&[line]), out("0000:03:00.0 does not answer on the PCI bus"));
        let silent = out("it does not answer on the PCI bus");
        assert_eq!(slot.after(CARD, "current_link_width", "63"), silent);
        // Nothing but the check wakes a device that is withheld.
        assert_eq!(slot.after(CARD, "current_link_width", "8"), None);
        assert_eq!(slot.after(CARD, "current_link_width", "63"), None, "it sleeps again");
    }
    let unplugged = Slot::new().logs(&["pcieport 0000:00:01.0: pciehp: Slot(0-2): Link Down"]);
    assert_eq!(unplugged, out("its slot at 0000:00:01.0 reports: Link Down"));
}

#[test]
fn harmless_lines_and_text_that_a_user_chose_change_nothing() {
    let mut slot = Slot::new();
    let state = slot.card.state.clone();
    for line in [
        "pcieport 0000:00:01.0: AER: Corrected error message received from 0000:03:00.0",
        "acme 0000:03:00.0: PCIe Bus Error: severity=Correctable, type=Physical Layer",
        "acme 0000:03:00.0:    [22] UncorrIntErr",
        "acme 0000:03:00.0: not ready 1023ms after FLR; waiting",
        "acme 0000:03:00.0: Refused to change power state from D0 to D3hot",
        "pcieport 0000:00:01.0: pciehp: Slot(0): Link Down/Up ignored (recovered by DPC)",
        "pcieport 0000:00:01.0: DPC: enabled with IRQ 26",
        &format!("a[7]: segfault at 0 ip 1 sp 2 error 4 in {FAILED}[400000+1000]"),
        &format!("x 0000:03:00.0: page allocation failure: cpuset={FATAL}"),
    ] {
        assert_eq!((slot.logs(&[line]), &slot.card.state), (None, &state), "{line}");
    }
}

#[test]
fn a_program_that_is_named_like_the_device_ends_no_fault() {
    let mut slot = Slot::new();
    let fault = slot.logs(&[FAILED]);
    let crash = " 0000:03:00.0: [7]: segfault at 0 ip 1 sp 2 error 4 in a] type 00 class 0x[4+1]";
    assert_eq!([slot.logs(&[crash]), slot.fault()], [fault.clone(), fault]);
}

#[test]
fn fuzzing_a_log_line_counts_only_if_it_names_the_card_or_its_port() {
    let _slot = Slot::new();
    let lines = [FATAL.into(), format!("{FATAL}\n{RECOVERED}\n{FATAL}\n{FAILED}")];
    fuzz::each_line::<Pcie>(&device(), &[ADDRESS, "0000:00:01.0"], &lines);
}
