//! Resets, on a machine that answers the writes as the kernel does.

use hostler_sdk::control;
use hostler_sdk::recovery::{Plan, Recovery};

use super::*;

impl Slot {
    /// A GPU that has a way to be reset, and this driver.
    fn resettable(driver: &str) -> Self {
        let slot = Self::new();
        slot.set("class", "0x030200").set("reset", "").set("driver_override", "(null)");
        slot.set("uevent", &format!("DRIVER={driver}"));
        slot.machine.on_write("remove", |machine, _, _| Ok(_ = machine.remove(LINK)));
        slot.machine.on_write("rescan", |machine, _, _| Ok(_ = machine.link(LINK, CARD)));
        slot
    }

    fn set(&self, file: &str, text: &str) -> &Self {
        self.machine.file(&format!("{CARD}/{file}"), text);
        self
    }

    /// The outcome, and the names of the writes.
    fn reset(&self) -> (Result<(), String>, String) {
        let outcome = Pcie::reset(&[device()], &[]);
        let actions = self.machine.actions();
        let names = Vec::from_iter(actions.iter().filter_map(|action| action.split(' ').nth(1)));
        (outcome, names.join(" "))
    }
}

#[test]
fn a_card_is_reset_without_its_driver_and_found_anew_which_ends_a_failed_recovery() {
    let mut slot = Slot::resettable("acme");
    slot.card.log("pcieport 0000:00:01.0: AER: device recovery failed").unwrap();
    assert_eq!(slot.fault().unwrap().remedy, Remedy::Reset);
    assert_eq!(Pcie::plan(&device(), &[]), Ok(Some(Plan::alone())));
    assert_eq!(slot.reset(), (Ok(()), "unbind reset remove rescan".into()));

    // The kernel counts the errors of the new function from 0.
    slot.set("aer_dev_fatal", "TOTAL_ERR_FATAL 0");
    slot.card.occasion.maintenances += 1;
    assert_eq!(slot.fault(), None);
}

#[test]
fn a_card_that_an_interrupted_reset_left_off_the_bus_is_found_first() {
    let slot = Slot::resettable("acme");
    slot.machine.remove(LINK).on_write("unbind", |_, _, _| Err(control::Cause::NotFound));
    assert_eq!(Pcie::plan(&device(), &[]), Ok(Some(Plan::alone())));
    assert_eq!(slot.reset(), (Ok(()), "rescan unbind reset remove rescan".into()));
}

#[test]
fn a_card_that_does_not_come_back_fails_its_reset() {
    let slot = Slot::resettable("acme");
    slot.machine.on_write("rescan", |_, _, _| Ok(()));
    assert_eq!(slot.reset().0, Err("a scan of its bus does not find 0000:03:00.0".into()));
}

#[test]
fn a_card_whose_reset_the_kernel_refuses_gets_its_driver_back_and_fails() {
    let slot = Slot::resettable("acme");
    slot.machine.on_write("reset", |_, _, _| Err(control::Cause::Failed((25, "no".into()))));
    let failure = Err("`reset` failed on gpu 0: no".into());
    assert_eq!(slot.reset(), (failure, "unbind reset remove rescan".into()));
}

#[test]
fn a_passed_through_card_and_a_virtual_function_stay_on_the_bus() {
    let slot = Slot::resettable("vfio-pci");
    slot.set("driver_override", "vfio-pci");
    assert_eq!(Pcie::plan(&device(), &[]), Ok(Some(Plan::alone())));
    assert_eq!(slot.reset(), (Ok(()), "reset".into()));

    let slot = Slot::resettable("acme");
    slot.machine.link(&format!("{CARD}/physfn"), PORT);
    assert_eq!(slot.reset(), (Ok(()), "unbind reset probe".into()));
}

#[test]
fn only_the_devices_of_the_same_function_are_companions() {
    let _slot = Slot::resettable("acme");
    let at = |id: &str, pci: &str| Device { id: id.into(), pci: Some(pci.into()), ..device() };
    let others = [at("port", ADDRESS), at("beside", "0000:03:00.1")];
    assert_eq!(Pcie::plan(&device(), &others).unwrap().unwrap().companions, ["port"]);
}

#[test]
fn a_reset_that_would_harm_more_than_the_card_is_refused_with_the_reason() {
    for (file, text, reason) in [
        ("net/eth0/flags", "0x1003", "carries the network interface eth0"),
        ("sriov_numvfs", "2", "has virtual functions"),
        ("driver_override", "uio_pci_generic", "would lose its driver_override"),
    ] {
        Slot::resettable("acme").set(file, text);
        let refusal = Pcie::plan(&device(), &[]).unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
    Slot::resettable("acme").set("net/eth0/flags", "0x1002").set("sriov_numvfs", "0");
    assert_eq!(Pcie::plan(&device(), &[]), Ok(Some(Plan::alone())));
}

#[test]
fn the_card_that_shows_the_kernels_console_is_refused() {
    for (buffer, boot_vga, bind, is_refused) in [
        ("fb0", "0", "1", true),
        ("fb1", "1", "1", true),
        ("fb1", "0", "1", false),
        ("fb0", "1", "0", false),
    ] {
        let slot = Slot::resettable("acme");
        slot.set(&format!("graphics/{buffer}/dev"), "29:0").set("boot_vga", boot_vga);
        slot.machine.file("/sys/class/vtconsole/vtcon1/name", "(M) frame buffer device\n");
        slot.machine.file("/sys/class/vtconsole/vtcon1/bind", bind);
        assert_eq!(Pcie::plan(&device(), &[]).is_err(), is_refused, "{buffer} {boot_vga} {bind}");
    }
}

#[test]
fn there_is_no_plan_for_a_usb_controller_or_without_a_method_of_reset() {
    Slot::resettable("xhci_hcd").set("class", "0x0c0330");
    assert_eq!(Pcie::plan(&device(), &[]), Ok(None));
    Slot::resettable("acme").machine.remove(&format!("{CARD}/reset"));
    assert_eq!(Pcie::plan(&device(), &[]), Ok(None));
    assert_eq!(Pcie::plan(&Device { pci: None, ..device() }, &[]), Ok(None));
}
