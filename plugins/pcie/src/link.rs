//! Watches a link's width. Its speed says nothing, since idle devices lower that.

use hostler_sdk::health::{Baselines, Remedy, Report, Verdict};
use hostler_sdk::pci::Function;

/// The most lanes seen in this boot. Many healthy cards never get all that they could use.
const WIDEST: &str = "widest";
/// A device that does not answer reads as all ones, and the field has six bits.
const NO_ANSWER: u8 = 63;

pub fn fault(function: &Function, kept: &mut Baselines, report: &mut Report) -> Option<Verdict> {
    let widest = kept.get(WIDEST);
    let unhealthy = |reason| Some(Verdict::unhealthy(reason, Remedy::Time));
    let lanes = match function.entry().parse::<u8>("current_link_width")? {
        lanes @ (1 | 2 | 4 | 8 | 12 | 16 | 32) => lanes,
        // A virtual function shows such widths from the start.
        _ if widest.is_none() => return None,
        0 => return unhealthy("its PCIe link is down"),
        NO_ANSWER => return unhealthy("it does not answer on the PCI bus"),
        _ => return None,
    };
    report.measure("pcie-lanes", Some(lanes.into()));
    let widest = widest.unwrap_or_default().max(lanes.into());
    kept.set(WIDEST, widest);
    let reason = || format!("its PCIe link narrowed from x{widest} to x{lanes}");
    (widest > lanes.into()).then(|| Verdict::degraded(reason(), Remedy::Time))
}
