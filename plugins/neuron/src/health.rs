//! Judges a device by the driver's state, its firmware's own verdict, and the error counters.

use hostler_sdk::health::{Check, Examine, Pulse, Remedy, Verdict};
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Result, files};

use crate::layout::{self, State};
use crate::{CLASS, Neuron, kernel_log};

/// Kept while the device's state is invalid.
const WAS_INVALID: &str = "was-invalid";
/// Without these, the device still works alone.
const OUTER_LINKS: [&str; 4] = ["link_intraserver", "link_interserver", "link_switch", "link_efa"];

impl Examine for Neuron {
    fn examine(check: &mut Check) -> Result<()> {
        if let Some(line) = check.line() {
            kernel_log::judge(check, line);
        }
        let Some(entry) = check.entry(CLASS) else { return Ok(()) };
        let state = layout::state(&entry);
        if state == Ok(State::Resetting) {
            // The firmware does not answer meanwhile, and each read would add an error to the log.
            check.driver_restarted();
            check.unhealthy("the driver is resetting it");
            return Ok(());
        } else if state == Ok(State::Invalid) {
            check.kept.set(WAS_INVALID, 1);
            check.needs_reset("its last reset failed, so the driver lets nobody open it");
        } else if state.is_ok() && check.kept.get(WAS_INVALID).is_some() {
            check.kept.forget(WAS_INVALID);
            check.driver_restarted();
        }
        let has_firmware_verdict = firmware(check, &layout::health_status(&entry));
        memory_errors(check, &layout::ecc_counters(&entry));
        cores(check, &layout::cores(&entry));
        check.report.measure("power-share", power_share(&layout::power(&entry)));
        if has_firmware_verdict { Ok(()) } else { state.map(drop) }
    }
}

/// Returns whether the firmware gives a verdict at all.
fn firmware(check: &mut Check, status: &Entry) -> bool {
    let Ok(components) = files::text(&status.file("unhealthy_components")) else { return false };
    for component in components.split(',').map(str::trim).filter(|it| !it.is_empty()).take(16) {
        let reason = format!("its firmware reports a fault of {component:.64}");
        match component {
            "device_unreachable" => check.unhealthy("the driver cannot reach it"),
            _ if OUTER_LINKS.contains(&component) => check.degraded(reason),
            _ => check.unhealthy(reason),
        }
    }
    let heartbeat = || status.parse("healthcheck_heartbeat");
    if heartbeat().is_some() && matches!(check.heartbeat(heartbeat), Pulse::Still(_)) {
        check.unhealthy("its firmware's heartbeat has stopped");
    }
    true
}

/// The firmware keeps these counts, so an error from before the daemon started counts too.
fn memory_errors(check: &mut Check, counters: &Entry) {
    let mut has = |file: &str| {
        let count = counters.parse::<u64>(file);
        let name = format!("{}-total", file.replace('_', "-"));
        check.report.measure(&name, count.map(|count| count as f64));
        count.is_some_and(|count| count > 0)
    };
    has("sram_ecc_corrected");
    has("mem_ecc_corrected");
    let (sram, memory) = (has("sram_ecc_uncorrected"), has("mem_ecc_uncorrected"));
    if has("mem_ecc_repairable_uncorrected") {
        check.needs_reset("its memory has an uncorrectable error that waits to be repaired");
    }
    for (has_failed, part) in [(sram, "SRAM"), (memory, "memory")] {
        if has_failed {
            check.needs_repair(format!(
                "its {part} had an uncorrectable error; replace the instance"
            ));
        }
    }
}

fn cores(check: &mut Check, cores: &[Entry]) {
    let sum = |name: &str| {
        let counts = cores.iter().map(|core| layout::core_counter(core, name));
        counts.reduce(|a, b| a?.checked_add(b?)).flatten()
    };
    // For memory, `total` is what is in use now.
    check.report.measure("memory-used", sum("memory_usage/device_mem").map(|bytes| bytes as f64));
    // The driver adds each failure to every core.
    let failures =
        cores.first().and_then(|it| layout::core_counter(it, "other_info/reset_fail_count"));
    if check.counter("failed-resets", failures) > 0 {
        check.needs_reset("the driver could not reset its cores");
    }
    // The jobs' own runtimes count the rest, so none of it takes the device out of use.
    if check.counter("dma-aborts", sum("status/hw_dma_abort_error")) > 0 {
        check.fault(Verdict::degraded("a job's DMA engine aborted", Remedy::Reset));
    }
    if check.counter("hardware-errors", sum("status/hw_error")) > 0 {
        check.event("a job's runtime counted a hardware error");
    }
    check.counter("timeouts", sum("status/timeout"));
}

/// The last minute's average, from a line like `POWER_STATUS_VALID,TIME,MIN,MAX,AVERAGE` in percent.
fn power_share(power: &Entry) -> Option<f64> {
    let line = power.text("utilization")?;
    let percent: f64 = line.strip_prefix("POWER_STATUS_VALID,")?.split(',').nth(3)?.parse().ok()?;
    percent.is_finite().then_some(percent / 100.0)
}
