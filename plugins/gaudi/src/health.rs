//! Judges a card by the driver's status. The log tells of a fault before the next timed check would.

use hostler_sdk::Result;
use hostler_sdk::health::{Check, Examine};
use hostler_sdk::hwmon::Monitor;
use hostler_sdk::kernel_log::{self, Sign};

use crate::Gaudi;
use crate::card::{Card, Layout, Status};

/// When the routine reset that is under way was first seen.
const RELEASING: &str = "releasing";
/// In microseconds. That reset includes scrubbing the card's memory, if the driver is set to.
const LONGEST_RELEASE: u64 = 120_000_000;

const RESETTING: &str = "the driver is resetting it";
const NOT_STARTED: &str = "the driver could not start it";
const RESET_FAILED: &str = "the driver could not reset it, and has disabled it";

/// How each message starts. A `*` stands for any text. After every grave error the driver resets
/// the card, so the lines about the reset decide, and the error itself is only an event.
const MESSAGES: &[(&str, Option<Sign>)] = &[
    // device.c. The first is routine, and is logged only for debugging.
    ("Going to reset device after release", None),
    ("Going to reset device", Some(Sign::Unhealthy(RESETTING))),
    ("Device heartbeat failed", Some(Sign::Unhealthy("its firmware does not answer"))),
    ("*Failed to reset! Device is NOT usable", Some(Sign::NeedsReset(RESET_FAILED))),
    ("Failed to initialize * is NOT usable", Some(Sign::NeedsReset(NOT_STARTED))),
    // command_submission.c
    ("Command submission * has not finished in", Some(Sign::Event("a job's command timed out"))),
    // gaudi.c and gaudi2.c. The second puts the name of the event in front.
    ("*ECC error detected. address", Some(Sign::Event("it reported an ECC error"))),
    ("Clock throttling due to overheating", Some(Sign::Degraded("it slowed down from heat"))),
];

impl Examine for Gaudi {
    fn examine(check: &mut Check) -> Result<()> {
        if !check.is_timed() {
            hear(check);
            return Ok(());
        }
        let Some(card) = Card::of(check.device) else {
            check.unhealthy("its driver no longer lists it");
            return Ok(());
        };
        if let rise @ 1.. = check.counter("hard-resets", card.hard_resets()) {
            check.event(format!("its count of hard resets rose by {rise}"));
        }
        check.counter("soft-resets", card.files.parse("soft_reset_cnt"));

        let status = card.status()?;
        if status != Status::Releasing {
            check.kept.forget(RELEASING);
        }
        match status {
            Status::Operational => {
                // The driver keeps every lasting fault in the status until a reset has worked.
                check.driver_restarted();
                // The driver passes the firmware's figure for power on with no unit, so it is left out.
                let monitor = card.function().and_then(|function| Monitor::of(&function.entry()));
                check.report.measure("temperature", monitor.and_then(|it| it.temperature()));
            }
            Status::Releasing => {
                let began = check.kept.get(RELEASING).unwrap_or(check.occasion.time);
                check.kept.set(RELEASING, began);
                if check.occasion.time.saturating_sub(began) >= LONGEST_RELEASE {
                    check.unhealthy("the reset after its last job has not ended in two minutes");
                }
            }
            Status::Resetting => check.unhealthy(RESETTING),
            Status::Starting => check.unhealthy("the driver is still starting it"),
            Status::NeedsReset => check.needs_reset("a job hung, and the driver wants a reset"),
            Status::Disabled if card.never_started() => check.needs_reset(NOT_STARTED),
            Status::Disabled => check.needs_reset(RESET_FAILED),
            Status::Other(text) => check.unhealthy(format!("its driver's status is \"{text}\"")),
        }
        Ok(())
    }
}

/// Some builds of the driver name a card by its entry, as in `habanalabs hl2: `.
fn hear(check: &mut Check) {
    let layout = Layout::of(check.device);
    let by_entry = |line| kernel_log::message(line, layout.class, &layout.name(check.device.index));
    let message = check.message("habanalabs").or_else(|| by_entry(check.line()?));
    if let Some(sign) = message.and_then(|text| kernel_log::lookup(text, MESSAGES)).flatten() {
        check.note(sign);
    }
}
