//! Reads what `mlx5_core` writes to the kernel log, as Linux 5.10 to 7.2 spell it.

use hostler_sdk::kernel_log;

#[derive(Clone, Copy)]
pub enum Event {
    /// The firmware does not answer. It may again, and the driver does not always say so.
    Stalled,
    /// The NIC cannot work until the driver starts it afresh, for this reason.
    Fatal(&'static str),
    /// The driver is starting it afresh. If that fails, a fatal line follows.
    Restarted,
    Recovered,
    /// It goes to the history, and costs nothing.
    Harmless(&'static str),
}

const LOST: Event = Event::Fatal("it was lost from the PCI bus");
const NOT_RECOVERED: Event = Event::Fatal("the driver could not recover it");
const NOT_STARTED: Event = Event::Fatal("its firmware did not start");

/// How each message starts. A `*` stands for any text. A command that the firmware refuses, and a
/// warning about the slot's power, are left out: sound NICs have both.
const MESSAGES: &[(&str, Event)] = &[
    // cmd.c. Each of these starts with the command's name or slot.
    ("*) No done completion", Event::Stalled),
    ("*timeout. Will cause a leak of a command resource", Event::Stalled),
    ("*) canceled on out of queue timeout", Event::Stalled),
    ("*) timed out while waiting for a slot", Event::Stalled),
    ("*) timeout while waiting for command semaphore", Event::Stalled),
    // health.c
    ("device's health compromised", Event::Stalled),
    ("Fatal error * detected", Event::Fatal("its firmware had a fatal error")),
    ("PCI slot is unavailable", LOST),
    ("health recovery flow aborted", LOST),
    ("health recovery failed", NOT_RECOVERED),
    ("Driver is in error state", NOT_RECOVERED),
    ("Cold reset is required", Event::Fatal("its firmware asks for a power cycle")),
    ("health recovery succeeded", Event::Recovered),
    ("Health issue observed", Event::Harmless("its firmware reported a health issue")),
    // main.c
    ("firmware version: ", Event::Restarted),
    ("Firmware over * state, aborting", NOT_STARTED),
    ("mlx5_pci_slot_reset: * failed with error code", NOT_RECOVERED),
    ("mlx5_pci_slot_reset: wait_vital timed out", NOT_RECOVERED),
    ("mlx5_pci_resume: mlx5_load_one failed", NOT_RECOVERED),
    ("mlx5_pci_resume *, device Failed", NOT_RECOVERED),
    ("mlx5_pci_resume*device recovered", Event::Recovered),
    // fw_reset.c
    ("reset reload flow aborted", LOST),
    ("Firmware is not responsive", NOT_STARTED),
    ("PCI link not ready", LOST),
    // events.c. A port that suffers from either goes down, or counts errors.
    ("High temperature on sensors", Event::Harmless("it reported a high temperature")),
    ("Port module event[error]", Event::Harmless("it reported an error of a cable or module")),
];

/// What a line says about the PCI function at this address. The driver watches each function of a
/// card by itself, so a fault of the whole card is logged for each.
pub fn event(line: &str, address: &str) -> Option<Event> {
    let text = kernel_log::message(line, "mlx5_core", address)?;
    // Warnings and errors say where they come from, as in `wait_func:1132:(pid 4243): `.
    let origin = text.split_once(":(pid ").filter(|(place, _)| !place.contains(' '));
    let message = origin.and_then(|(_, rest)| rest.split_once("): ")).map_or(text, |it| it.1);
    kernel_log::lookup(message, MESSAGES)
}
