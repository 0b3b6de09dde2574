//! Resets a device through the driver's `reset` file.

use std::time::Duration;

use hostler_sdk::recovery::{Plan, Recovery, wait_for};
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Attribute, Device, Result, control, files};

use crate::layout::{self, State};
use crate::{CLASS, Neuron};

/// A monitor such as `neuron-ls` may open the node for a moment.
const KEEP_ASKING: Duration = Duration::from_secs(3);
/// The driver may go on for longer, but a step has five minutes.
const FINISH: Duration = Duration::from_secs(270);

impl Recovery for Neuron {
    fn plan(_: &Device, _: &[Device]) -> Result<Option<Plan>> {
        let no_reset = files::parse::<i32>("/sys/module/neuron/parameters/no_reset");
        if no_reset.is_ok_and(|flag| flag != 0) {
            return Err("the driver resets nothing while its parameter no_reset is set".into());
        }
        Ok(Some(Plan::alone()))
    }

    fn reset(devices: &[Device], _: &[Attribute]) -> Result<()> {
        let device = devices.first().ok_or("there is no device to reset")?;
        let entry = device.entry(CLASS).ok_or("its driver no longer lists it")?;
        // A step that was cut short may have left a reset under way.
        if !is_resetting(&entry) {
            let begun = wait_for(KEEP_ASKING, || match ask(device, &entry) {
                Ok(false) => None,
                outcome => Some(outcome),
            });
            begun
                .ok_or("the driver ignores the reset, because a process has the device open")??;
        }
        wait_for(FINISH, || (!is_resetting(&entry)).then_some(()))
            .ok_or("the driver is still resetting it")?;
        match layout::state(&entry) {
            Ok(State::Invalid) => Err("the driver could not reset it; see the kernel's log".into()),
            _ => Ok(()),
        }
    }
}

fn is_resetting(entry: &Entry) -> bool {
    layout::state(entry) == Ok(State::Resetting)
}

/// Whether the driver has begun a reset. The write succeeds even if it has not.
fn ask(device: &Device, entry: &Entry) -> Result<bool> {
    let requests =
        || layout::core_counter(layout::cores(entry).first()?, "other_info/reset_req_count");
    let before = requests();
    control::write(device, layout::reset_file(entry).0, "1")?;
    Ok(is_resetting(entry) || requests() > before)
}
