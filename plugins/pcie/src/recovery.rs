//! Follows an uncorrectable error from the kernel's report of it to the end of its recovery.

use hostler_sdk::health::{Baselines, Remedy, Report, Verdict};

use crate::message::Message;
use crate::path::Path;

/// While a fault that needs a reset stands: how many maintenances had ended before it.
pub const FATAL: &str = "fatal";
/// There if the kernel has given the device up. It may log a later recovery as a success without
/// having asked the driver, so that ends nothing.
pub const GIVEN_UP: &str = "given-up";
/// There from the kernel's word that the device does not answer until it is seen to answer.
pub const INACCESSIBLE: &str = "inaccessible";

const RESET: &str = "run `hostler reset` on it, or reboot";

/// Whether a line is about the device, a bridge above it, or an error on its link.
pub fn concerns(path: &Path, subject: &str, message: Message) -> bool {
    match message {
        Message::Enumerated | Message::CannotRecover => subject == path.own.address,
        Message::Error { source, .. } => path.shares_link_with(source),
        _ => path.has(subject),
    }
}

pub fn judge(subject: &str, message: Message, kept: &mut Baselines) -> Report {
    let given_up = kept.get(GIVEN_UP).is_some();
    match message {
        Message::Enumerated => {
            [FATAL, GIVEN_UP, INACCESSIBLE].iter().for_each(|name| kept.forget(name));
            Report { fixed: true, ..Report::new(None) }
        }
        // The first cause stays the reason.
        _ if given_up => Report::new(None),
        Message::Error { fatal: false, source } => Report::new(Verdict::degraded(
            format!("a non-fatal PCIe error at {source}"),
            Remedy::Time,
        )),
        Message::Error { fatal: true, source } => Report::new(Verdict::unhealthy(
            format!("a fatal PCIe error at {source}; {RESET}"),
            Remedy::Reset,
        )),
        Message::Contained => Report::new(Verdict::unhealthy(
            format!("the port {subject} shut its link after a PCIe error; {RESET}"),
            Remedy::Reset,
        )),
        Message::Recovery { succeeded: true } => {
            kept.forget(FATAL);
            let reason = format!("the kernel recovered from a PCIe error at {subject}");
            Report { fixed: true, ..Report::new(Verdict::degraded(reason, Remedy::Time)) }
        }
        Message::Recovery { succeeded: false } | Message::CannotRecover => {
            give_up(kept, format!("recovery from a PCIe error failed at {subject}"))
        }
        Message::NotReady => give_up(kept, format!("{subject} did not come back from a reset")),
        Message::Inaccessible => {
            kept.set(INACCESSIBLE, 1);
            let reason = format!("{subject} does not answer on the PCI bus");
            Report::new(Verdict::unhealthy(reason, Remedy::Time))
        }
        Message::SlotEmpty(what) => Report::new(Verdict::unhealthy(
            format!("its slot at {subject} reports: {what}"),
            Remedy::Time,
        )),
    }
}

/// `fixed` lets this take the place of the error that led to it.
fn give_up(kept: &mut Baselines, reason: String) -> Report {
    kept.set(GIVEN_UP, 1);
    let verdict = Verdict::unhealthy(format!("{reason}; {RESET}"), Remedy::Reset);
    Report { fixed: true, ..Report::new(verdict) }
}
