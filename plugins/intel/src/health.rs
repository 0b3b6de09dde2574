//! Judges a GPU by the kernel log, by what its firmware says, and by its temperature.

use hostler_sdk::health::{Check, Examine, Remedy, Verdict};
use hostler_sdk::kernel_log::Sign;
use hostler_sdk::{Attribute, Result, files};

use crate::functions::{Driver, Gpu};
use crate::kernel_log::{self, FAILED_TO_START, NEEDS_FIRMWARE};
use crate::{Intel, sensors};

/// The attribute of every lasting verdict. It tells a reset that the fault is this function's own.
pub const LASTING: &str = "lasting";
/// Kept from the driver's line about survivability mode until the driver starts again, because the
/// driver may fail to make the file that shows the mode.
const SURVIVING: &str = "surviving";

impl Examine for Intel {
    fn examine(check: &mut Check) -> Result<()> {
        let function = check.device.function().ok_or("it has no PCI address")?;
        if let Some(sign) = check.line().and_then(|it| kernel_log::sign(it, &function.address)) {
            note(check, sign);
        }
        if check.is_timed() {
            match Gpu::at(function) {
                Some(gpu) => look_at(&gpu, check),
                None => check.unhealthy("its driver no longer has it"),
            }
        }
        Ok(())
    }
}

fn note(check: &mut Check, sign: Sign) {
    match sign {
        Sign::NeedsReset(reason) => lasting(check, reason, Remedy::Reset),
        Sign::NeedsRepair(reason) => {
            check.kept.set(SURVIVING, 1);
            lasting(check, reason, Remedy::Repair);
        }
        Sign::Restarted => {
            check.kept.forget(SURVIVING);
            check.driver_restarted();
        }
        _ => check.note(sign),
    }
}

fn lasting(check: &mut Check, reason: &str, remedy: Remedy) {
    let attributes = vec![Attribute::new(LASTING, true)];
    check.fault(Verdict { attributes, ..Verdict::unhealthy(reason, remedy) });
}

fn look_at(gpu: &Gpu, check: &mut Check) {
    if gpu.needs_firmware() || check.kept.get(SURVIVING).is_some() {
        return lasting(check, NEEDS_FIRMWARE, Remedy::Repair);
    }
    let Some(card) = gpu.card() else {
        return check.unhealthy("its driver has no DRM card for it");
    };
    // `i915` stays for the display's sake if the GPU does not start, and then lists no engine.
    let engines = card.file("engine");
    let is_empty = || files::list(&engines).is_ok_and(|names| names.is_empty());
    if gpu.driver == Driver::I915 && files::resolve(&engines).is_ok() && is_empty() {
        return lasting(check, FAILED_TO_START, Remedy::Reset);
    }
    if gpu.function.entry().text("power/runtime_status").as_deref() == Some("error") {
        return check.unhealthy("the kernel could not suspend or wake it");
    }
    check.report.fixed = check.previous.is_some_and(|fault| fault.remedy == Remedy::Repair);

    let sample = sensors::take(gpu, check.occasion.time);
    check.report.measure("utilisation", sample.is_idle.then_some(0.0));
    check.report.measure("temperature", sample.temperature);
    check.report.measure("power", sample.power);
    if sample.is_too_hot {
        check.unhealthy("it has reached its critical temperature");
    }
    match sample.indicator.as_deref() {
        Some("warning") => check.degraded("its health indicator says warning"),
        Some("critical") => check.unhealthy("its health indicator says critical"),
        _ => {}
    }
}
