//! Checks a plugin's `recovery` and `lease-clean-up` interfaces. It runs neither step, so it is safe
//! on real hardware.

use hostler_core::{Device, Inventory};
use hostler_daemon::Workbench;
use hostler_sandbox::{Fault, Interface, Plugin};

use super::placement;
use super::report::{Report, Verdict};

pub fn test(plugin: &Plugin, bench: &Workbench, report: &mut Report) -> anyhow::Result<()> {
    let Some(mut resetter) = plugin.resetter(bench.hardware.clone()) else { return Ok(()) };
    let mut found = vec![(report.name.clone(), report.found.clone())];
    if plugin.manifest().capabilities.judge {
        let mut vendors = bench.bundled_vendors()?;
        vendors.retain(|vendor| vendor.manifest().name != report.name);
        found.extend(placement::discover(&vendors, &bench.hardware));
    }
    let inventory = Inventory::join(found.iter().map(|(name, found)| (name.as_str(), found)));
    let devices = inventory.devices();
    if devices.is_empty() {
        let why = "it has no devices to reset; use --simulate with a node that has some".into();
        report.check("plan answers", Verdict::NotTried { why });
        return Ok(());
    }

    let is_card = |it: &&Device| it.parent.as_ref().is_none_or(|id| inventory.get(id).is_none());
    let (mut failure, mut refusal) = (None, None);
    for device in devices.iter().filter(is_card) {
        let others = Vec::from_iter(devices.iter().filter(|it| it.id != device.id).cloned());
        let Err(error) = resetter.plan(device, &others) else { continue };
        if let Fault::Reported(why) = &error.fault {
            // That is how a plugin protects a card, such as one that a desktop uses.
            let why = format!("it refuses to reset {}: {why}", device.label());
            refusal.get_or_insert(Verdict::NotTried { why });
        } else {
            let help = "answer `none` for a device that it cannot reset, and name companions only \
                        among `others`";
            let asked = format!("for {}", device.label());
            failure.get_or_insert_with(|| Verdict::of_call(&asked, &error, help));
        }
    }
    report.check("plan answers", failure.or(refusal).unwrap_or(Verdict::Passed));
    let why = "this check resets no device; try it in a scenario, or in a simulated daemon".into();
    report.check("reset", Verdict::NotTried { why });
    Ok(())
}

pub fn test_clean_up(plugin: &Plugin, report: &mut Report) {
    let devices = &report.found.devices;
    let verdict = if !plugin.exports(Interface::Discovery) {
        let problem = "it exports lease-clean-up, but finds no devices of its own".into();
        Verdict::unless(&[problem], "export discovery too")
    } else if devices.is_empty() {
        Verdict::NotTried { why: "it found no devices".into() }
    } else if devices.iter().any(|device| device.steps.clean_up) {
        Verdict::Passed
    } else {
        let why = "its findings do not name the step clean-up, so it is never called".into();
        Verdict::NotTried { why }
    };
    report.check("lease-clean-up is asked for", verdict);
}
