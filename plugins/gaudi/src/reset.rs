//! Has the driver hard-reset a card. The write only schedules that, and always succeeds.

use std::time::Duration;

use hostler_sdk::recovery::{Plan, Recovery, wait_for};
use hostler_sdk::{Attribute, Device, Result, control};

use crate::Gaudi;
use crate::card::{Card, Status};

/// The status changes during the write. But a reset that ends at once is counted a moment later.
const TO_BEGIN: Duration = Duration::from_secs(2);
/// The reset loads the firmware again.
const TO_END: Duration = Duration::from_secs(240);

impl Recovery for Gaudi {
    /// The driver refuses to reset a card that never started, so that one is left to `pcie`, which
    /// binds the driver again.
    fn plan(device: &Device, _: &[Device]) -> Result<Option<Plan>> {
        Ok(Card::of(device).filter(|card| !card.never_started()).map(|_| Plan::alone()))
    }

    fn reset(devices: &[Device], _: &[Attribute]) -> Result<()> {
        let device = devices.first().ok_or("there is no device to reset")?;
        let card = Card::of(device).ok_or("its driver no longer lists it")?;
        let before = card.hard_resets().ok_or("its hard_reset_cnt cannot be read")?;
        let is_busy = || matches!(card.status(), Ok(Status::Resetting | Status::Releasing));
        let is_counted = || card.hard_resets() > Some(before);

        control::write(device, card.reset_action(), "1")?;
        wait_for(TO_BEGIN, || (is_busy() || is_counted()).then_some(()))
            .ok_or("the driver did not begin the reset; see the kernel's log")?;
        wait_for(TO_END, || (is_counted() && !is_busy()).then_some(()))
            .ok_or("the driver has not finished the reset in four minutes")?;
        match card.status()? {
            Status::Operational => Ok(()),
            _ => Err("the driver's reset failed; reload the driver, or reboot".into()),
        }
    }
}
