//! Resets a PCI function with what the kernel offers for any of them.

use hostler_sdk::control;
use hostler_sdk::pci::Function;
use hostler_sdk::recovery::{Plan, Recovery};
use hostler_sdk::{Attribute, Device, Result};

use crate::{Pcie, is_on_the_bus};

/// `IFF_UP` in a network interface's flags.
const UP: u64 = 1;

impl Recovery for Pcie {
    /// The kernel resets a whole bus only for a function that is alone on it, so the functions
    /// beside this one are not disturbed.
    fn plan(device: &Device, others: &[Device]) -> Result<Option<Plan>> {
        let Some(function) = device.function() else { return Ok(None) };
        if is_on_the_bus(&function)? {
            if !is_accelerator(&function) || !function.has("reset") {
                return Ok(None);
            }
            if let Some(obstacle) = obstacle(&function) {
                return Err(format!("{} {obstacle}", function.address));
            }
        }
        Ok(Some(Plan::with(others.iter().filter(|other| other.pci == device.pci))))
    }

    fn reset(devices: &[Device], _: &[Attribute]) -> Result<()> {
        let device = devices.first().ok_or("there is no device to reset")?;
        let function = device.function().ok_or("it has no PCI address")?;
        // It has fallen off the bus, or an earlier reset was cut short.
        if !is_on_the_bus(&function)? {
            rescan(device, &function)?;
        }
        // This driver expects resets, and restores the function's addresses by itself.
        if is_passed_through(&function) {
            return Ok(control::write(device, "reset", "1")?);
        }
        // Most drivers would go on using the function in the middle of its reset.
        control::write_if_present(device, "unbind", "")?;
        let reset = control::write(device, "reset", "1");
        if function.has("physfn") {
            // A virtual function cannot be removed, and its addresses are its parent's to keep.
            control::write(device, "probe", "")?;
        } else {
            // A failed recovery has reset the link and so wiped the function's addresses, and the
            // kernel has marked it as frozen. Only finding it anew undoes both.
            control::write(device, "remove", "1")?;
            rescan(device, &function)?;
        }
        Ok(reset?)
    }
}

fn rescan(device: &Device, function: &Function) -> Result<()> {
    control::write(device, "rescan", "")?;
    match is_on_the_bus(function)? {
        true => Ok(()),
        false => Err(format!("a scan of its bus does not find {}", function.address)),
    }
}

/// Why a reset would cost more than the device's own jobs.
fn obstacle(function: &Function) -> Option<String> {
    let entry = function.entry();
    let is_up = |flags: u64| flags & UP != 0;
    let mut interfaces = function.entries("net").into_iter();
    if let Some(up) = interfaces.find(|interface| interface.hex("flags").is_some_and(is_up)) {
        let name = up.name();
        return Some(format!("carries the network interface {name}; take that down first"));
    }
    if function.shows_the_console() {
        return Some("shows the kernel's console, on which its driver can hang; reboot".into());
    }
    if entry.parse::<u32>("sriov_numvfs").is_some_and(|count| count > 0) {
        return Some("has virtual functions, which a reset would remove; remove them first".into());
    }
    let chosen = entry.text("driver_override").filter(|driver| driver != "(null)")?;
    let is_lost = !is_passed_through(function) && !function.has("physfn");
    is_lost.then(|| format!("would lose its driver_override ({chosen}); reset it by hand"))
}

/// The host allows writes only to functions of these classes. The address of a USB device, for
/// example, is its controller's.
fn is_accelerator(function: &Function) -> bool {
    matches!(function.class(), Some(0x0200..=0x03ff | 0x0b40 | 0x0c06 | 0x1200..=0x12ff | 0xff00..))
}

fn is_passed_through(function: &Function) -> bool {
    function.driver().is_some_and(|driver| driver.contains("vfio"))
}
