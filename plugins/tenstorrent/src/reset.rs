//! Resets chips in the steps that `tt-smi -r` takes through the user-mode driver.

use std::time::Duration;

use hostler_sdk::recovery::{Plan, Recovery, wait_for};
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Attribute, Attributes, Device, Result, control, files};

use crate::chips::{board_serial, share_a_board};
use crate::{DRIVER, Tenstorrent};

/// `TENSTORRENT_RESET_DEVICE_*` in the driver's `ioctl.h`.
#[derive(Clone, Copy)]
enum Stage {
    PcieLink = 1,
    Asic = 4,
    PostReset = 6,
}

/// The first driver that the user-mode driver trusts with these stages.
const OLDEST_DRIVER: [u32; 3] = [2, 4, 1];
/// The driver takes the last stage only once, and fails it if the chip has not restarted by then.
const RESTART: Duration = Duration::from_secs(2);
const REAPPEAR: Duration = Duration::from_secs(10);
/// The driver waits as long for a Wormhole's telemetry.
const FIRMWARE_START: Duration = Duration::from_secs(120);

impl Recovery for Tenstorrent {
    fn plan(chip: &Device, others: &[Device]) -> Result<Option<Plan>> {
        // With no node there is no ioctl, but a scan of its bus may find the chip again.
        if chip.entry(DRIVER).is_none() {
            return Ok(None);
        }
        if let Some(version) = chip.attributes.text("driver-version")
            && numbers(version).is_some_and(|numbers| numbers < OLDEST_DRIVER)
        {
            return Err(format!("tt-kmd {version} is older than 2.4.1; upgrade it, or use tt-smi"));
        }
        let processor = files::text("/sys/devices/system/cpu/modalias").unwrap_or_default();
        if processor.starts_with("cpu:type:aarch64") {
            return Err("Tenstorrent does not support resets on ARM machines; reboot".into());
        }
        Ok(Some(Plan::with(others.iter().filter(|other| share_a_board(chip, other)))))
    }

    fn reset(chips: &[Device], _: &[Attribute]) -> Result<()> {
        for chip in chips {
            // The kernel cannot reset the link of a chip without a bridge, as in a virtual machine.
            // The next stage does not depend on it.
            begin(chip, Stage::PcieLink)?;
        }
        let mut outcome = Ok(());
        let mut restarted = Vec::new();
        for chip in chips {
            match begin(chip, Stage::Asic) {
                Ok(true) => restarted.push(chip),
                Ok(false) => outcome = Err(format!("{} does not answer; reboot", chip.label())),
                Err(error) => outcome = Err(error),
            }
        }
        wait_for(RESTART, || None::<()>);
        // A chip is unusable until its reset is finished, so another's failure must not prevent that.
        for chip in restarted {
            outcome = outcome.and(finish(chip));
        }
        outcome
    }
}

fn numbers(version: &str) -> Option<[u32; 3]> {
    let mut numbers = version.split(['.', '-']).map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}

/// The host makes the ioctl on the node that was discovered, which may be another chip's by now.
fn has_its_node(chip: &Device, entry: &Entry) -> bool {
    entry.name() == format!("tenstorrent!{}", chip.index)
}

fn begin(chip: &Device, stage: Stage) -> Result<bool> {
    if !chip.entry(DRIVER).is_some_and(|entry| has_its_node(chip, &entry)) {
        return Err(format!("{} no longer has its node; try again", chip.label()));
    }
    request(chip, stage)
}

fn finish(chip: &Device) -> Result<()> {
    let label = chip.label();
    let entry = wait_for(REAPPEAR, || chip.entry(DRIVER));
    let entry = entry.ok_or_else(|| format!("{label} has not come back to its driver"))?;
    // A chip with a new number was hot-plugged, and the driver has then set it up already.
    if has_its_node(chip, &entry) && !request(chip, Stage::PostReset)? {
        return Err(format!("{label} has not restarted"));
    }
    let serial = wait_for(FIRMWARE_START, || board_serial(&chip.entry(DRIVER)?));
    serial.map(drop).ok_or_else(|| format!("the firmware of {label} has not started"))
}

/// Whether the stage has worked. The ioctl itself succeeds either way.
fn request(chip: &Device, stage: Stage) -> Result<bool> {
    // In: the answer's size, and the stage. Out: that size again, and the result.
    let argument = [8, stage as u32, 0, 0].map(u32::to_ne_bytes);
    let answer = control::ioctl(chip, "reset", argument.as_flattened())?;
    Ok(answer.ends_with(&[0; 4]))
}
