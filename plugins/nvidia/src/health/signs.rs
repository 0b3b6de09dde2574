//! What a snapshot shows to be wrong with a card.

use hostler_sdk::nvml::{Gpu, Snapshot};
use hostler_sdk::{Attribute, Attributes};

use super::action::{Action, Finding};
use super::notes::{Epoch, Notes};
use super::xid;

pub const UNCORRECTABLE: &str = "an uncorrectable ECC memory error; reset the GPU";

/// The other reasons for a lower clock are the GPU's normal ways.
const SLOWDOWNS: [(i64, &str); 3] =
    [(0x40, "it is too hot"), (0x80, "the power brake is on"), (0x8, "of heat or power")];

const MEMORY: [(&str, Action, &str); 3] = [
    ("rows-failed", Action::Repair, "a bad row of its memory could not be remapped"),
    (
        "rows-pending",
        Action::DegradeUntilReset,
        "a bad row of its memory is remapped at the next reset",
    ),
    ("pages-pending", Action::Reset, "a bad page of its memory is retired at the next reset"),
];

/// Why NVML has nothing fresh to say of it.
pub fn silence(snapshot: &Snapshot, gpu: &Gpu) -> Option<Finding> {
    let action = match gpu.attributes.text("fault")? {
        "lost" => Action::Repair,
        "needs-reset" => Action::Reset,
        _ => Action::Withhold,
    };
    Some(Finding::new(action, failure(snapshot, gpu.index)))
}

pub fn failure(snapshot: &Snapshot, index: u32) -> &str {
    let failure = snapshot.failures.iter().find(|failure| failure.index == index);
    failure.map_or("NVML cannot describe it", |failure| &failure.reason)
}

/// The faults that the driver itself keeps track of.
pub fn declared(gpu: &[Attribute]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut found = |name, action, reason: String| {
        findings.push(Finding { action, reason, evidence: Some(name) })
    };
    for (name, action, reason) in MEMORY {
        if let Some(1..) = gpu.integer(name) {
            found(name, action, reason.into());
        }
    }
    if let Some(number @ 1..) = gpu.integer("recovery-action") {
        let (action, what) = xid::recovery(number);
        found("recovery-action", action, format!("the driver asks for {what}"));
    }
    if let Some(state) = gpu.text("fabric").filter(|&state| state != "ready") {
        let reason = format!("its NVLink fabric is not ready ({state}); see nvidia-fabricmanager");
        found("fabric", Action::Withhold, reason);
    }
    findings
}

/// The first count that is seen is the baseline, so that an operator's clearing holds.
pub fn ecc(gpu: &[Attribute], notes: &mut Notes, now: Epoch) -> Option<Finding> {
    let count = gpu.integer("ecc-uncorrected");
    let maybe_reset = notes.ecc_fault.is_some_and(|then| then != now);
    match (notes.ecc_count, count) {
        (Some(before), Some(0)) if before > 0 || maybe_reset => notes.ecc_fault = None,
        // A lower count that is not 0 is a new error since a reset.
        (Some(before), Some(count)) if count != before => notes.ecc_fault = Some(now),
        // An event told of the error, and the count has nothing to add.
        (None | Some(0), None | Some(0)) if maybe_reset => notes.ecc_fault = None,
        _ => {}
    }
    notes.ecc_count = count.or(notes.ecc_count);
    notes.ecc_fault.map(|_| Finding::new(Action::Reset, UNCORRECTABLE))
}

pub fn throttling(
    gpu: &[Attribute],
    notes: &mut Notes,
    time: u64,
    seconds: u64,
) -> Option<Finding> {
    let reasons = gpu.integer("throttle-reasons").unwrap_or(0);
    let Some((_, why)) = SLOWDOWNS.iter().find(|(bit, _)| reasons & bit != 0) else {
        notes.throttled_since = None;
        return None;
    };
    let lasted = time.saturating_sub(*notes.throttled_since.get_or_insert(time)) / 1_000_000;
    let reason = format!("the hardware keeps slowing it down, because {why}");
    (lasted >= seconds).then(|| Finding::new(Action::Degrade, reason))
}
