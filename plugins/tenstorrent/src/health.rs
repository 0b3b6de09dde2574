//! A chip is healthy while its firmware's heartbeat goes on.

use std::time::Duration;

use hostler_sdk::health::{Check, Examine, Pulse};
use hostler_sdk::hwmon::Monitor;
use hostler_sdk::kernel_log::Sign;
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Result, files};

use crate::chips::board_serial;
use crate::{DRIVER, Tenstorrent};

/// Jobs reset their own chips with `tt-smi -r`, and the board has a watchdog. Either is over by then.
const GIVE_UP_AFTER: Duration = Duration::from_secs(30);

const NO_ANSWER: Sign = Sign::NeedsReset("its firmware does not answer the driver");
const MISSED_MESSAGE: Sign = Sign::Event("its firmware did not take a message from the driver");
const MESSAGES: &[(&str, Sign)] = &[
    ("ARC queue * read returned all-1s", Sign::NeedsReset("it reads as all ones, so it has hung")),
    ("Couldn't communicate with firmware", NO_ANSWER),
    ("Device is unresponsive, cannot reset", NO_ANSWER),
    ("Watchdog is disabled and device is unresponsive", NO_ANSWER),
    ("Timed out waiting for FW telemetry", NO_ANSWER),
    ("Timeout waiting for *ARC", MISSED_MESSAGE),
    ("Skipping message * due to FW not running", MISSED_MESSAGE),
    ("Failed to send ARC message for A0 state", MISSED_MESSAGE),
    ("Found a Tenstorrent ", Sign::Restarted),
];

impl Examine for Tenstorrent {
    fn examine(check: &mut Check) -> Result<()> {
        check.hear(DRIVER, MESSAGES);
        let Some(entry) = check.entry(DRIVER) else { return Ok(()) };
        let answers = board_serial(&entry).is_some();
        // Older drivers and firmware have no heartbeat.
        let has_heartbeat = files::resolve(&entry.file("tt_heartbeat")).is_ok();
        let pulse = match answers && !has_heartbeat {
            true => Pulse::Unknown,
            false => check.heartbeat(|| counter(&entry, "tt_heartbeat")),
        };
        let silence = match answers {
            true => "its firmware's heartbeat has stopped",
            false => "its firmware does not answer",
        };
        match pulse {
            Pulse::Still(time) if time >= GIVE_UP_AFTER => check.needs_reset(silence),
            Pulse::Still(_) if answers => check.unhealthy(silence),
            // A fault would evict a job that is only resetting its own chip.
            Pulse::Still(_) => return Err(format!("{silence}; it may be in a reset")),
            Pulse::Beating => {
                // Each fault that needs a reset is a silent firmware, so somebody has reset it.
                check.driver_restarted();
                measure(check, &entry);
            }
            Pulse::Unknown => measure(check, &entry),
        }
        Ok(())
    }
}

/// A chip that has hung reads as all ones.
fn counter(entry: &Entry, file: &str) -> Option<u64> {
    entry.parse::<u32>(file).filter(|&count| count != u32::MAX).map(u64::from)
}

fn measure(check: &mut Check, entry: &Entry) {
    check.sensors(entry);
    check.report.measure("clock-mhz", counter(entry, "tt_aiclk").map(|mhz| mhz as f64));
    if check.counter("thermal-trips", counter(entry, "tt_therm_trip_count")) > 0 {
        check.needs_repair("it overheated and shut down; check its cooling");
    }
    let limit = Monitor::of(entry).and_then(|monitor| monitor.celsius("temp1_max"));
    if let (Some(temperature), Some(limit)) = (check.report.reading("temperature"), limit)
        && limit > 0.0
        && temperature >= limit
    {
        check
            .degraded(format!("it has reached {limit:.0} °C, at which its firmware slows it down"));
    }
}
