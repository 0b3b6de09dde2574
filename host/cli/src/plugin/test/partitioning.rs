//! Checks a plugin's `partitioning` interface. It makes no step, so it is safe on real hardware.

use std::collections::BTreeSet;

use hostler_core::partitions::Card;
use hostler_core::{Device, DeviceId};
use hostler_daemon::Workbench;
use hostler_sandbox::Plugin;

use super::report::{Report, Verdict};

pub fn test(plugin: &Plugin, bench: &Workbench, report: &mut Report) {
    let Some(mut partitioner) = plugin.partitioner(bench.hardware.clone()) else { return };
    let devices = report.found.devices.clone();
    let (mut failure, mut problems, mut described) = (None, Vec::new(), 0);
    for card in cards(&devices) {
        match partitioner.describe(&card) {
            Ok(Some(description)) => {
                described += 1;
                problems.extend(disagreement(&card, &description, &devices));
            }
            Ok(None) => {}
            Err(error) => {
                let help = "answer `none` for a card that cannot be split; wit/partitioning.wit \
                            has the rule for each field";
                let asked = format!("for {}", card.label());
                failure.get_or_insert_with(|| Verdict::of_call(&asked, &error, help));
            }
        }
    }
    if failure.is_none() && described == 0 {
        let why = "it found no card that can be split; use --simulate with a node that has one";
        return report.check("describe answers", Verdict::NotTried { why: why.into() });
    }
    report.check("describe answers", failure.unwrap_or(Verdict::Passed));
    let help = "give each part the ids that `discover` lists with the card as their parent";
    report.check("parts match the devices", Verdict::unless(&problems, help));
    let why = "this check changes no card; try `hostler partition` on a simulated daemon".into();
    report.check("create and remove", Verdict::NotTried { why });
}

/// Each card once. One that is listed only through its parts looks like the first of them.
fn cards(devices: &[Device]) -> Vec<Device> {
    let mut cards = Vec::from_iter(devices.iter().filter(|it| it.parent.is_none()).cloned());
    for part in devices {
        if let Some(id) = part.parent.clone().filter(|id| cards.iter().all(|it| it.id != *id)) {
            cards.push(Device { id, parent: None, nodes: Vec::new(), ..part.clone() });
        }
    }
    cards
}

fn disagreement(card: &Device, description: &Card, devices: &[Device]) -> Option<String> {
    let listed = devices.iter().filter(|it| it.parent.as_ref() == Some(&card.id));
    let listed: BTreeSet<&DeviceId> = listed.map(|it| &it.id).collect();
    let described = BTreeSet::from_iter(description.parts.iter().flat_map(|part| &part.devices));
    let id = listed.symmetric_difference(&described).next()?;
    let only = if listed.contains(id) { "discover" } else { "describe" };
    Some(format!("for {}: only `{only}` has {id}", card.label()))
}
