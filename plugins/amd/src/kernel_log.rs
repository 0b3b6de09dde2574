//! Reads what `amdgpu` writes to the kernel log, as Linux 5.10 to 7.2 spell it.

use hostler_sdk::kernel_log::{self, starts_like};

#[derive(Clone, Copy)]
pub enum Event<'a> {
    RingTimeout(&'a str),
    /// It goes to the history, and costs nothing.
    Harmless(&'static str),
    ResetBegan,
    ResetDone,
    ResetFailed,
    /// The driver was asked to reset the card, and its settings forbid that.
    ResetRefused,
    Uncorrectable,
    /// The card cannot work until it is reset, for this reason.
    Fatal(&'static str),
    /// Its power controller did not answer, which it may do again.
    Unresponsive,
    TooManyBadPages,
    DriverLoaded,
}

const LOST: Event = Event::Fatal("it was lost from the PCI bus");
const OVERHEATED: Event = Event::Fatal("it reached its critical temperature");

/// How each message starts. A `*` stands for any text.
const MESSAGES: &[(&str, Event)] = &[
    // amdgpu_device.c
    ("device lost from bus", LOST),
    ("pci_channel_io_perm_failure", LOST),
    ("PCIe error recovery failed", Event::Fatal("it did not recover from a PCIe error")),
    ("GPU jobs stop begin", Event::Fatal("the driver stopped its work after a fatal error")),
    ("GPU recovery disabled", Event::ResetRefused),
    ("GPU reset begin", Event::ResetBegan),
    ("GPU reset succeeded, trying", Event::Harmless("the GPU is resuming after a reset")),
    ("VRAM is lost", Event::Harmless("the reset lost what was in the GPU's memory")),
    ("GPU reset(*) succeeded", Event::ResetDone),
    ("GPU reset(*) failed", Event::ResetFailed),
    ("GPU reset end with ret = -", Event::ResetFailed),
    ("GPU mode1 reset failed", Event::ResetFailed),
    ("GPU link reset failed", Event::ResetFailed),
    ("ASIC reset failed", Event::ResetFailed),
    // amdgpu_job.c. A ring reset that fails is followed by a reset of the whole card.
    ("amdgpu_job_timedout - device unplugged", LOST),
    ("GPU Recovery Failed", Event::ResetFailed),
    ("Ring * reset succeeded", Event::Harmless("a ring was reset")),
    ("Ring * reset fail", Event::Harmless("a ring could not be reset alone")),
    // amdgpu_reset.c and mxgpu_*.c
    ("xgmi reset on init: *failed", Event::ResetFailed),
    ("VF is in an unrecoverable state", Event::Fatal("its host reports an unrecoverable error")),
    // amdgpu_ras.c and amdgpu_ras_eeprom.c. Lines that give counts are read further down.
    ("uncorrectable hardware error", Event::Uncorrectable),
    ("Uncorrectable hardware error", Event::Uncorrectable),
    ("Uncorrectable error detected in UMC", Event::Uncorrectable),
    ("Saved bad pages* reaches threshold", Event::TooManyBadPages),
    ("RAS records:* exceed threshold", Event::TooManyBadPages),
    ("Exceeding the bad_page_threshold", Event::TooManyBadPages),
    ("This GPU is in BAD status", Event::TooManyBadPages),
    // smu_cmn.c and its neighbours. A register of a card that does not answer reads as all ones.
    ("SMU: response:0xFFFFFFFF", Event::Unresponsive),
    ("failed send message:* response 0xffffffff", Event::Unresponsive),
    ("SMU is in hanged state", Event::Unresponsive),
    ("ERROR: GPU HW Critical Temperature Fault", OVERHEATED),
    ("ERROR: GPU over temperature range", OVERHEATED),
];

/// What a line says about the PCI function at this address.
pub fn event<'a>(line: &'a str, address: &str) -> Option<Event<'a>> {
    if starts_like(line, &format!("[drm] Initialized amdgpu * for {address} on minor")) {
        return Some(Event::DriverLoaded);
    }
    let message = message(kernel_log::message(line, "amdgpu", address)?);
    kernel_log::lookup(message, MESSAGES)
        .or_else(|| ring_timeout(message))
        .or_else(|| uncorrectable_count(message))
        .or_else(|| bad_page_count(message))
}

/// Without the driver's name, and without the number that error reports carry, as in `{7}`.
fn message(text: &str) -> &str {
    let text = text.strip_prefix("amdgpu: ").unwrap_or(text);
    let numbered = text.strip_prefix('{').and_then(|text| text.split_once('}'));
    numbered.map_or(text, |(_, rest)| rest.trim_start())
}

fn ring_timeout(message: &str) -> Option<Event<'_>> {
    let (ring, rest) = message.strip_prefix("ring ")?.split_once(' ')?;
    rest.starts_with("timeout").then_some(Event::RingTimeout(ring))
}

/// Like `socket: 0, die: 1, 2 new uncorrectable hardware errors`. The count may be 0.
fn uncorrectable_count(message: &str) -> Option<Event<'static>> {
    let (before, _) = message.split_once(" uncorrectable hardware errors")?;
    let before = before.strip_suffix(" new").unwrap_or(before);
    let count = if before.starts_with("socket: ") { before.rsplit_once(' ')?.1 } else { before };
    (count.parse::<u64>().ok()? > 0).then_some(Event::Uncorrectable)
}

/// With its default settings, a newer driver starts with only this warning even past the threshold.
fn bad_page_count(message: &str) -> Option<Event<'static>> {
    let counts = message.strip_prefix("RAS records:")?;
    let (pages, threshold) = counts.split_once(" exceeds 90% of threshold:")?;
    let (pages, threshold): (u32, u32) = (pages.parse().ok()?, threshold.trim().parse().ok()?);
    match threshold {
        // The operator has turned the retirement of pages off.
        0 => None,
        _ if pages > threshold => Some(Event::TooManyBadPages),
        _ => Some(Event::Harmless("its bad memory pages are near the driver's threshold")),
    }
}
