//! Reads what `i915` and `xe` write to the kernel log, as Linux 6.12 and 7.3 spell it.

use hostler_sdk::kernel_log::{self, Sign, starts_like};

use crate::functions::Driver;

pub const NEEDS_FIRMWARE: &str = "it is in survivability mode, so its firmware must be flashed";
pub const FAILED_TO_START: &str = "its driver could not start it";

const WEDGED: Sign = Sign::NeedsReset("its driver has declared it wedged");
const RESET_FAILED: Sign = Sign::NeedsReset("its driver could not reset it");
const UNCORRECTABLE: Sign = Sign::NeedsReset("it had an uncorrectable hardware error");
const CHIP_RESET: Sign = Sign::Event("the driver reset the GPU");
const ENGINE_RESET: Sign = Sign::Event("the driver reset an engine");

/// One message of `i915` starts with a program's name, which is up to 15 bytes that a user chooses.
/// So every pattern for a fault is longer than that.
const I915: &[(&str, Sign)] = &[
    ("device wedged, needs recovery", WEDGED),
    ("Failed to initialize GPU, declaring it wedged", Sign::NeedsReset(FAILED_TO_START)),
    ("Failed to re-initialize GPU*declaring it wedged", WEDGED),
    ("Failed to reset chip", RESET_FAILED),
    ("Failed to initialise HW following reset", RESET_FAILED),
    ("GPU reset not supported", RESET_FAILED),
    ("intel_gt_reset_global timed out", RESET_FAILED),
    // A job's endless kernel causes these. If it harmed the GPU, one of the lines above follows.
    ("GPU HANG: ecode ", Sign::Event("a job hung the GPU")),
    ("Resetting chip for ", CHIP_RESET),
    ("Resetting * for ", ENGINE_RESET),
];

const XE: &[(&str, Sign)] = &[
    ("CRITICAL: Xe has declared device", WEDGED),
    ("device wedged, needs recovery", WEDGED),
    ("reset failed (", RESET_FAILED),
    ("[Hardware Error]: *uncorrectable-errors detected", UNCORRECTABLE),
    ("[Hardware Error]: *uncorrectable-errors reported", UNCORRECTABLE),
    ("[Hardware Error]: *uncorrectable-errors, bit", UNCORRECTABLE),
    ("In Survivability Mode", Sign::NeedsRepair(NEEDS_FIRMWARE)),
    ("Runtime Survivability mode enabled", Sign::NeedsRepair(NEEDS_FIRMWARE)),
    ("Timedout job: ", Sign::Event("a job hung the GPU")),
    ("Engine memory CAT error", Sign::Event("a job made an invalid memory access")),
    ("Engine reset: ", ENGINE_RESET),
    ("reset done", CHIP_RESET),
];

/// What a line says about the PCI function at this address. The function may have had the other
/// driver when the line was logged.
pub fn sign(line: &str, address: &str) -> Option<Sign> {
    Driver::ALL.into_iter().find_map(|driver| {
        let name = driver.name();
        if starts_like(line, &format!("[drm] Initialized {name} * for {address} on minor")) {
            return Some(Sign::Restarted);
        }
        let table = if driver == Driver::Xe { XE } else { I915 };
        kernel_log::lookup(without_prefixes(kernel_log::message(line, name, address)?), table)
    })
}

/// Takes off as much of `[drm] *ERROR* Tile0: GT1: ` as a message has.
fn without_prefixes(message: &str) -> &str {
    let message = message.strip_prefix("[drm] ").unwrap_or(message);
    let message = message.strip_prefix("*ERROR* ").unwrap_or(message);
    ["Tile", "GT"].iter().fold(message, |message, unit| {
        let numbered = message.strip_prefix(unit).and_then(|rest| rest.split_once(": "));
        numbered.filter(|(number, _)| number.parse::<u8>().is_ok()).map_or(message, |it| it.1)
    })
}
