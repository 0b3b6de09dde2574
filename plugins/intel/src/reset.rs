//! Recovers a GPU as its driver asks for: unbind the driver, reset the function, and bind it again.

use std::time::Duration;

use hostler_sdk::control;
use hostler_sdk::recovery::{self, Plan, Recovery};
use hostler_sdk::{Attribute, Attributes, Device, Result, log};

use crate::Intel;
use crate::functions::Gpu;
use crate::gpus::is_left_to_desktop;
use crate::health::LASTING;

const START_TIMEOUT: Duration = Duration::from_secs(30);

impl Recovery for Intel {
    /// The host asks about the physical function, also when a virtual one has the fault.
    fn plan(device: &Device, others: &[Device]) -> Result<Option<Plan>> {
        // A card that has left the bus is for the plugin `pcie` to find again.
        let Some(gpu) = device.function().and_then(Gpu::at) else { return Ok(None) };
        if gpu.needs_firmware() {
            return Err("only new firmware ends survivability mode; flash it with fwupd".into());
        }
        if gpu.virtual_functions() > 0 {
            return plan_for_virtual_functions(device, others).map(Some);
        }
        if is_left_to_desktop(device) || gpu.function.entry().drives_display() {
            return Err("a desktop may be using it, and would lose its display; reboot".into());
        }
        if gpu.function.shows_the_console() {
            return Err(
                "it shows the kernel's console, on which its driver can hang; reboot".into()
            );
        }
        Ok(Some(Plan::alone()))
    }

    fn reset(devices: &[Device], _: &[Attribute]) -> Result<()> {
        match devices {
            [] => Err("there is no device to reset".into()),
            [alone] => rebind(alone),
            [_, virtual_functions @ ..] => virtual_functions.iter().try_for_each(rebind),
        }
    }
}

/// Unbinding the physical function would remove them all, those of virtual machines included.
fn plan_for_virtual_functions(physical: &Device, others: &[Device]) -> Result<Plan> {
    let own = Vec::from_iter(others.iter().filter(|it| it.parent.as_ref() == Some(&physical.id)));
    if own.is_empty() || physical.attributes.value(&format!("fault.{LASTING}")).is_some() {
        return Err("a reset would remove its virtual functions; remove them first".into());
    }
    Ok(Plan::with(own))
}

fn rebind(device: &Device) -> Result<()> {
    let function = device.function().ok_or("it has no PCI address")?;
    // It has no driver if an earlier reset was cut short.
    control::write_if_present(device, "unbind", "")?;
    // The driver resets a wedged GPU itself as it lets go, so it may start without this.
    if function.has("reset")
        && let Err(error) = control::write(device, "reset", "1")
    {
        log::warn(error);
    }
    control::write(device, "probe", "")?;
    let started = recovery::wait_for(START_TIMEOUT, || Gpu::at(function.clone())?.card());
    started.map(drop).ok_or(format!("the driver did not start {} again", function.address))
}
