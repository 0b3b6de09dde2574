//! Judges the PCIe link of every vendor's devices, from what the kernel says of any PCI function,
//! and resets the devices whose own plugin cannot.

mod aer;
mod bandwidth;
mod link;
mod message;
mod path;
mod recovery;
mod reset;

use hostler_sdk::health::{Baselines, Health, Occasion, Remedy, Report, Trigger, Verdict};
use hostler_sdk::{Attributes, Device, Result, files, pci};

use message::Message;
use path::Path;
use recovery::{FATAL, GIVEN_UP};

hostler_sdk::manifest!(
    r#"
name = "pcie"
version = "0.1.0"
description = "Judges the PCIe link of every device, and resets PCI functions"
hardware = ["/sys/bus/pci/devices"]

[capabilities]
judge = true
# These can name a bridge above the device, and not the device.
kernel-log = [
    "Uncorrect",
    "AER: device recovery",
    "DPC: containment event",
    "pciehp: Slot(",
    "inaccessible",
    "; giving up",
]

[capabilities.write]
unbind = "{driver}/unbind"
reset = "{pci}/reset"
remove = "{pci}/remove"
rescan = "{bus}/rescan"
probe = "{bus}/drivers_probe"
"#
);
hostler_sdk::export_health!(Pcie);
hostler_sdk::export_recovery!(Pcie);

/// There once the function's folder has been found in this boot.
const SEEN: &str = "seen";
/// There once the function has had a driver in this boot.
const BOUND: &str = "bound";

pub struct Pcie;

impl Health for Pcie {
    fn check(
        device: &Device,
        occasion: &Occasion,
        previous: Option<&Verdict>,
        state: &[u8],
    ) -> Result<Report> {
        let unchanged = || Report { state: state.into(), ..Report::new(None) };
        let logged = match &occasion.trigger {
            Trigger::Timer => None,
            Trigger::KernelLog(line) if let Some(logged) = message::parse(line) => Some(logged),
            _ => return Ok(unchanged()),
        };
        let Some(path) = Path::of(device) else {
            return Ok(Report::new(logged.is_none().then(Verdict::healthy)));
        };
        let mut kept = Baselines::recall(state, occasion);
        let mut report = match logged {
            Some((subject, message)) => on_line(&path, subject, message, &mut kept),
            None => on_timer(device, &path, &mut kept)?,
        };

        let needs_reset = |verdict: &Verdict| verdict.remedy == Remedy::Reset;
        let maintenances = u64::from(occasion.maintenances);
        if report.verdict.as_ref().is_some_and(needs_reset) {
            kept.set(FATAL, maintenances);
        } else if logged.is_none() && kept.get(FATAL) != Some(maintenances) {
            kept.forget(FATAL);
            kept.forget(GIVEN_UP);
            report.fixed = true;
        }
        report.fixed &= previous.is_some_and(needs_reset);
        Ok(Report { state: kept.state(), ..report })
    }
}

fn on_line(path: &Path, subject: &str, message: Message, kept: &mut Baselines) -> Report {
    if recovery::concerns(path, subject, message) {
        aer::settle(path, kept);
        return recovery::judge(subject, message, kept);
    }
    if matches!(message, Message::Error { .. }) && path.has(subject) {
        // The root port has counted an error that this line puts down to another device.
        aer::fatal_below_root(path, kept);
    }
    Report::new(None)
}

fn on_timer(device: &Device, path: &Path, kept: &mut Baselines) -> Result<Report> {
    let (mut report, mut faults) = (Report::new(None), Vec::new());
    if is_on_the_bus(&path.own)? {
        kept.set(SEEN, 1);
        faults.extend(link::faults(path, kept, &mut report));
        faults.extend(aer::faults(path, kept, &mut report)?);
        if path.own.driver().is_some() {
            kept.set(BOUND, 1);
        } else if kept.get(BOUND).is_some() {
            faults.push(Verdict::unhealthy("its driver has let go of it", Remedy::Time));
        }
    } else if kept.get(SEEN).is_some() || device.attributes.text("pci-path").is_some() {
        // A folder that nobody ever saw is only missing from a partial tree.
        let reason = format!("{} has left the PCI bus", path.own.address);
        faults.push(Verdict::unhealthy(reason, Remedy::Time));
    }
    Ok(Report { verdict: Some(Verdict::worst(faults)), ..report })
}

fn is_on_the_bus(function: &pci::Function) -> Result<bool> {
    match files::resolve(&function.entry().path) {
        Ok(_) => Ok(true),
        Err(files::Error { cause: files::Cause::NotFound, .. }) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
