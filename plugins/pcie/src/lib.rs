//! Judges the PCIe link of every vendor's devices, from what the kernel says of any PCI function.

mod aer;
mod link;

use hostler_sdk::health::{Baselines, Health, Occasion, Remedy, Report, Trigger, Verdict};
use hostler_sdk::{Attributes, Device, Result, files, pci};

hostler_sdk::manifest!(
    r#"
name = "pcie"
version = "0.1.0"
description = "Judges the PCIe link of every device"
hardware = ["/sys/bus/pci/devices"]

[capabilities]
judge = true
"#
);
hostler_sdk::export_health!(Pcie);

/// There once the function's folder has been found in this boot.
const SEEN: &str = "seen";
/// While a fatal error stands: how many maintenances had ended before it.
const FATAL: &str = "fatal";

pub struct Pcie;

impl Health for Pcie {
    fn check(
        device: &Device,
        occasion: &Occasion,
        previous: Option<&Verdict>,
        state: &[u8],
    ) -> Result<Report> {
        let timed = match &occasion.trigger {
            Trigger::Timer => true,
            // Corrected errors wait for the timer, or a burst would be counted in small parts.
            Trigger::KernelLog(line) if line.contains("severity=Uncorrect") => false,
            _ => return Ok(Report { state: state.into(), ..Report::new(None) }),
        };
        let Some(address) = &device.pci else { return Ok(Report::new(Verdict::healthy())) };
        let (function, mut kept) = (pci::Function::at(address), Baselines::recall(state, occasion));
        let mut report = Report::new(None);
        let mut faults = Vec::new();

        if is_on_the_bus(&function)? {
            kept.set(SEEN, 1);
            faults.extend(link::fault(&function, &mut kept, &mut report));
            faults.extend(aer::faults(&function, &mut kept, &mut report)?);
            let maintenances = u64::from(occasion.maintenances);
            if faults.iter().any(|fault| fault.remedy == Remedy::Reset) {
                kept.set(FATAL, maintenances);
            } else if timed && kept.get(FATAL) != Some(maintenances) {
                kept.forget(FATAL);
                report.fixed = previous.is_some_and(|fault| fault.remedy == Remedy::Reset);
            }
        } else if kept.get(SEEN).is_some() || device.attributes.text("pci-path").is_some() {
            // A folder that nobody ever saw is only missing from a partial tree.
            faults
                .push(Verdict::unhealthy(format!("{address} has left the PCI bus"), Remedy::Time));
        }
        report.verdict = (timed || !faults.is_empty()).then(|| Verdict::worst(faults));
        Ok(Report { state: kept.state(), ..report })
    }
}

fn is_on_the_bus(function: &pci::Function) -> Result<bool> {
    match files::resolve(&function.entry().path) {
        Ok(_) => Ok(true),
        Err(files::Error { cause: files::Cause::NotFound, .. }) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
