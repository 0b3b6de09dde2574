//! The plugin on a machine that is written here, and on a real card's files.

#![allow(clippy::unwrap_used)]

#[path = "links/bandwidth.rs"]
mod bandwidth;
#[path = "links/recovery.rs"]
mod recovery;
#[path = "links/reset.rs"]
mod reset;

use hostler_plugin_pcie::Pcie;
use hostler_sdk::fake::{Checkup, Machine};
use hostler_sdk::files::Cause;
use hostler_sdk::health::{Remedy, Verdict};
use hostler_sdk::{Attribute, Device};
use hostler_test_support::{captures, fuzz};

const ADDRESS: &str = "0000:03:00.0";
const LINK: &str = "/sys/bus/pci/devices/0000:03:00.0";
const PORT: &str = "/sys/devices/pci0000:00/0000:00:01.0";
const CARD: &str = "/sys/devices/pci0000:00/0000:00:01.0/0000:03:00.0";

fn device() -> Device {
    Device { pci: Some(ADDRESS.into()), ..Device::new("card", 0, "example.com/gpu", "gpu") }
}

struct Slot {
    machine: Machine,
    card: Checkup<Pcie>,
}

impl Slot {
    /// A card that runs at x8 of x16 and has had errors, after a first check.
    fn new() -> Self {
        let machine = Machine::new();
        for end in [PORT, CARD] {
            machine
                .file(&format!("{end}/aer_dev_correctable"), "Bad TLP 500\nTOTAL_ERR_COR 500\n")
                .file(&format!("{end}/aer_dev_nonfatal"), "TOTAL_ERR_NONFATAL 2\n")
                .file(&format!("{end}/aer_dev_fatal"), "TOTAL_ERR_FATAL 1\n")
                .file(&format!("{end}/max_link_width"), "16\n")
                .file(&format!("{end}/current_link_width"), "8\n");
        }
        machine.link(LINK, CARD).link("/sys/bus/pci/devices/0000:00:01.0", PORT);
        let mut slot = Self { machine, card: Checkup::of(&device()) };
        assert_eq!(slot.fault(), None);
        slot
    }

    fn fault(&mut self) -> Option<Verdict> {
        self.card.tick().unwrap();
        self.card.fault().cloned()
    }

    fn after(&mut self, end: &str, file: &str, text: &str) -> Option<Verdict> {
        self.machine.file(&format!("{end}/{file}"), text);
        self.fault()
    }
}

fn degraded(reason: &str) -> Option<Verdict> {
    Some(Verdict::degraded(reason, Remedy::Time))
}

fn out(reason: &str) -> Option<Verdict> {
    Some(Verdict::unhealthy(reason, Remedy::Time))
}

fn needs_reset(reason: &str) -> Option<Verdict> {
    Some(Verdict::unhealthy(
        format!("{reason}; run `hostler reset` on it, or reboot"),
        Remedy::Reset,
    ))
}

#[test]
fn a_real_cards_files_are_read_and_show_no_fault() {
    let Some(tree) = captures::tree("sysfs/amdgpu-vega10-card0") else { return };
    Machine::from_folder(tree).link(LINK, "/sys/class/drm/card0/device");
    let report = Checkup::<Pcie>::of(&device()).tick().unwrap();
    let errors = ["fatal", "non-fatal", "correctable"]
        .map(|kind| report.reading(&format!("pcie-{kind}-errors-total")));
    assert_eq!((report.reading("pcie-lanes"), errors), (Some(16.0), [Some(0.0); 3]));
    assert_eq!(report.verdict, Some(Verdict::healthy()));
}

#[test]
fn a_link_is_degraded_while_it_is_narrower_than_it_has_been_in_this_boot() {
    let mut slot = Slot::new();
    assert_eq!(slot.after(CARD, "current_link_speed", "2.5 GT/s PCIe"), None);
    assert_eq!(
        slot.after(CARD, "current_link_width", "4"),
        degraded("its PCIe link narrowed from x8 to x4")
    );
    assert_eq!(slot.fault(), degraded("its PCIe link narrowed from x8 to x4"));
    assert_eq!(slot.after(CARD, "current_link_width", "16"), None);
    assert_eq!(
        slot.after(CARD, "current_link_width", "8"),
        degraded("its PCIe link narrowed from x16 to x8")
    );
    slot.card.reboot();
    assert_eq!(slot.fault(), None);
}

#[test]
fn an_impossible_width_is_a_fault_only_where_there_was_a_link() {
    let mut slot = Slot::new();
    assert_eq!(
        slot.after(CARD, "current_link_width", "63"),
        out("it does not answer on the PCI bus")
    );
    assert_eq!(slot.after(CARD, "current_link_width", "8"), None);
    assert_eq!(slot.after(CARD, "current_link_width", "0"), out("its PCIe link is down"));
    slot.card.reboot();
    assert_eq!(slot.fault(), None);
}

#[test]
fn a_card_that_fell_off_before_the_first_check_is_out() {
    let mut slot = Slot::new();
    slot.card.reboot();
    let fault = slot.after(CARD, "current_link_width", "63");
    assert_eq!(fault, out("it does not answer on the PCI bus"));
}

#[test]
fn a_width_that_keeps_failing_to_read_is_a_fault_only_where_there_was_a_link() {
    let mut slot = Slot::new();
    let refused = Cause::Failed("Invalid argument".into());
    slot.machine.unreadable(&format!("{CARD}/current_link_width"), refused);
    assert_eq!([slot.fault(), slot.fault()], [None, out("it does not answer on the PCI bus")]);
    slot.card.reboot();
    assert_eq!([slot.fault(), slot.fault()], [None, None]);
}

#[test]
fn a_card_that_saves_power_is_healthy() {
    let mut slot = Slot::new();
    slot.machine.file(&format!("{CARD}/pp_dpm_pcie"), "0: 2.5GT/s, x1 *\n1: 16.0GT/s, x16\n");
    slot.machine.file(&format!("{PORT}/max_link_speed"), "16.0 GT/s PCIe");
    slot.machine.file(&format!("{PORT}/current_link_speed"), "2.5 GT/s PCIe");
    assert_eq!(slot.after(PORT, "current_link_width", "1"), None);
    assert_eq!(
        slot.after(PORT, "current_link_speed", "16.0 GT/s PCIe"),
        degraded("the PCIe link above it at 0000:00:01.0 narrowed from x8 to x1")
    );
    for status in ["suspending", "suspended", "resuming"] {
        slot.machine.file(&format!("{CARD}/power/runtime_status"), status);
        assert_eq!(slot.after(CARD, "current_link_width", "63"), None, "{status}");
    }
}

#[test]
fn a_reset_by_a_virtual_machine_costs_nothing_unless_the_link_stays_down() {
    let mut slot = Slot::new();
    slot.machine.file(&format!("{CARD}/uevent"), "DRIVER=vfio-pci");
    let widths = ["63", "8", "0", "8", "63", "63"];
    let faults = widths.map(|width| slot.after(CARD, "current_link_width", width));
    assert_eq!(faults, [None, None, None, None, None, out("it does not answer on the PCI bus")]);
}

#[test]
fn a_device_is_out_while_the_driver_that_it_had_is_unbound() {
    let mut slot = Slot::new();
    assert_eq!(slot.after(CARD, "uevent", "DRIVER=acme\nPCI_CLASS=30200"), None);
    assert_eq!(slot.after(CARD, "uevent", "PCI_CLASS=30200"), out("its driver has let go of it"));
    assert_eq!(slot.after(CARD, "uevent", "DRIVER=acme\nPCI_CLASS=30200"), None);
}

#[test]
fn errors_at_either_end_degrade_a_device_while_they_rise() {
    let mut slot = Slot::new();
    assert_eq!(slot.after(CARD, "aer_dev_correctable", "TOTAL_ERR_COR 509"), None);
    let burst = degraded("correctable PCIe errors at 0000:03:00.0 rose by 10");
    assert_eq!(slot.after(CARD, "aer_dev_correctable", "TOTAL_ERR_COR 519"), burst);
    let at_port = degraded("non-fatal PCIe errors at 0000:00:01.0 rose by 1");
    assert_eq!(slot.after(PORT, "aer_dev_nonfatal", "TOTAL_ERR_NONFATAL 3"), at_port);
    assert_eq!(slot.fault(), None);
}

#[test]
fn the_operator_says_how_many_corrected_errors_are_too_many() {
    let mut slot = Slot::new();
    slot.machine.setting("correctable-burst", 1000);
    assert_eq!(slot.after(CARD, "aer_dev_correctable", "TOTAL_ERR_COR 1499"), None);
    slot.machine.setting("correctable-burst", 0);
    assert_eq!(
        slot.card.tick().unwrap_err(),
        "the setting `correctable-burst` must be a whole number above 0"
    );
}

#[test]
fn a_misspelt_setting_is_named() {
    let Slot { machine, mut card } = Slot::new();
    machine.setting("correctable_burst", 1000);
    let error = card.tick().unwrap_err();
    assert_eq!(error, "it has no setting correctable_burst, only correctable-burst");
}

#[test]
fn a_fatal_error_counts_at_its_log_line_and_stays_until_the_operators_word_or_a_reboot() {
    let cures: [fn(&mut Checkup<Pcie>); 2] =
        [Checkup::reboot, |card| card.occasion.maintenances += 1];
    for cure in cures {
        let mut slot = Slot::new();
        slot.machine.file(&format!("{CARD}/aer_dev_fatal"), "TOTAL_ERR_FATAL 2");
        assert_eq!(slot.card.log("acme 0000:03:00.0: hello").unwrap().verdict, None);
        let line = "acme 0000:03:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal)";
        let fault = needs_reset("a fatal PCIe error at 0000:03:00.0");
        assert_eq!(slot.card.log(line).unwrap().verdict, fault);
        assert_eq!(slot.fault(), fault);
        cure(&mut slot.card);
        assert_eq!(slot.fault(), None);
    }
}

#[test]
fn a_device_that_left_the_bus_is_out_until_it_is_back() {
    let mut slot = Slot::new();
    slot.machine.remove(LINK);
    assert_eq!(slot.fault(), out("0000:03:00.0 has left the PCI bus"));
    slot.machine.link(LINK, CARD);
    assert_eq!(slot.fault(), None);
}

#[test]
fn a_missing_folder_is_a_fault_only_if_somebody_has_seen_it() {
    Machine::new();
    let verdict = |device: Device| Checkup::<Pcie>::of(&device).tick().unwrap().verdict;
    assert_eq!(verdict(device()), Some(Verdict::healthy()));
    assert_eq!(verdict(Device { pci: None, ..device() }), Some(Verdict::healthy()));
    let attributes = vec![Attribute::new("pci-path", "pci0000:00/0000:03:00.0")];
    assert_eq!(
        verdict(Device { attributes, ..device() }),
        out("0000:03:00.0 has left the PCI bus")
    );
}

#[test]
fn a_damaged_file_costs_one_reading_and_no_baseline() {
    let Slot { machine, mut card } = Slot::new();
    let sound = card.tick().unwrap();
    machine.damage_each_file(|path| {
        let report = card.tick().unwrap();
        assert_eq!(report.verdict, Some(Verdict::healthy()), "{path}");
        let kept = String::from_utf8(report.state).unwrap().replace("unreadable 1\n", "");
        assert_eq!(kept.as_bytes(), sound.state, "{path}");
        assert!(report.readings.len() >= 3, "{path}");
        assert!(report.readings.iter().all(|reading| sound.readings.contains(reading)), "{path}");
    });
}

#[test]
fn fuzzing_any_file_gives_reports_that_the_host_takes() {
    fuzz::each_file::<Pcie>(&Slot::new().machine, || Ok(vec![device()]));
}
