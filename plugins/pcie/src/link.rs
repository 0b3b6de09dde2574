//! Watches the width of each link. A lower speed is no fault, since idle devices lower that.

use hostler_sdk::files::{self, Cause};
use hostler_sdk::health::{Baselines, Remedy, Report, Verdict};
use hostler_sdk::pci::Function;

use crate::bandwidth;
use crate::path::Path;
use crate::recovery::INACCESSIBLE;

/// The most lanes seen in this boot. Many healthy cards never get all that they could use.
const WIDEST: &str = "widest";
/// There if the last read of the width failed, or showed no link.
const UNREADABLE: &str = "unreadable";
pub const WIDTH: &str = "current_link_width";
/// A device that does not answer reads as all ones, and the field has six bits.
const NO_ANSWER: u8 = 63;
const SILENT: &str = "it does not answer on the PCI bus";
/// In GT/s: a link that saves power runs at one of PCIe's first two speeds.
pub const IDLE_SPEED: f32 = 5.0;

pub fn faults(path: &Path, kept: &mut Baselines, report: &mut Report) -> Vec<Verdict> {
    // Reading a width would wake it. One that did not answer is read all the same, because no job
    // wakes a device that is withheld.
    if is_asleep(&path.own) && kept.get(INACCESSIBLE).is_none() {
        return Vec::new();
    }
    let lanes = match own_lanes(&path.own, kept) {
        Ok(lanes) => lanes,
        Err(reason) => return vec![Verdict::unhealthy(reason, Remedy::Time)],
    };
    kept.forget(INACCESSIBLE);
    report.measure("pcie-lanes", lanes.map(f64::from));

    let (mut faults, mut widths) = (Vec::new(), Vec::new());
    for function in path.functions() {
        let (lanes, key, link) = if *function == path.own {
            (lanes, WIDEST.into(), "its PCIe link".into())
        } else {
            let (lanes, address) = (function.entry().parse(WIDTH), &function.address);
            (lanes, format!("{address}/{WIDEST}"), format!("the PCIe link above it at {address}"))
        };
        widths.push(lanes.filter(is_width));
        let Some(lanes) = lanes.filter(is_width).map(u64::from) else { continue };
        let widest = kept.get(&key).unwrap_or_default().max(lanes);
        kept.set(&key, widest);
        if lanes < widest && !is_saving_power(&path.own, function) {
            let reason = format!("{link} narrowed from x{widest} to x{lanes}");
            faults.push(Verdict::degraded(reason, Remedy::Time));
        }
    }
    bandwidth::measure(path, &widths, kept, report);
    faults
}

/// Its links are off to save power, or are going off or coming back.
fn is_asleep(function: &Function) -> bool {
    let status = function.entry().text("power/runtime_status");
    matches!(status.as_deref(), Some("suspending" | "suspended" | "resuming"))
}

pub fn is_width(lanes: &u8) -> bool {
    matches!(lanes, 1 | 2 | 4 | 8 | 12 | 16 | 32)
}

/// The device's own width if it has one, or why it is out of reach.
fn own_lanes(own: &Function, kept: &mut Baselines) -> Result<Option<u8>, &'static str> {
    let had_link = kept.get(WIDEST).is_some();
    let text = files::text(&own.file(WIDTH));
    // The kernel refuses the read once it holds the device to be disconnected.
    let is_refused = matches!(text, Err(files::Error { cause: Cause::Failed(_), .. }));
    let reason = match text.ok().and_then(|text| text.parse().ok()) {
        None if is_refused && had_link => SILENT,
        Some(NO_ANSWER) => SILENT,
        // Virtual and built-in functions show 0 from the start.
        Some(0) if had_link => "its PCIe link is down",
        lanes => {
            kept.forget(UNREADABLE);
            return Ok(lanes.filter(is_width));
        }
    };
    // A job resets a device that it passes to a virtual machine, and the link drops for a second.
    let may_pass = is_refused || own.driver().is_some_and(|driver| driver.contains("vfio"));
    let is_first = kept.get(UNREADABLE).is_none() && kept.get(INACCESSIBLE).is_none();
    kept.set(UNREADABLE, 1);
    if may_pass && is_first { Ok(None) } else { Err(reason) }
}

/// An idle AMD card gives up lanes along with speed, by the table in this file.
fn is_saving_power(own: &Function, end: &Function) -> bool {
    files::resolve(&own.file("pp_dpm_pcie")).is_ok()
        && speed(end, "current_link_speed")
            .zip(speed(end, "max_link_speed"))
            .is_some_and(|(now, most)| now <= IDLE_SPEED && now < most)
}

/// In GT/s. The kernel writes `8.0 GT/s PCIe`, or `Unknown`.
pub fn speed(end: &Function, file: &str) -> Option<f32> {
    let speed = end.entry().text(file)?.split(' ').next()?.parse().ok()?;
    (1.0..1000.0).contains(&speed).then_some(speed)
}
