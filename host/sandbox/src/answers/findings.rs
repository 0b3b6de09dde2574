//! Checks the answer to `discover`.
//!
//! An offence against the grant or a count fails all of it. Anything else costs one device or link.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use hostler_core::{DeviceNode, Findings, Link, Scope};

use super::device::{Descriptions, is_word};
use super::nodes::Nodes;
use super::{at_most, shown};
use crate::grant::Grant;
use crate::wit::{discovery, types};
use crate::{Hardware, Offence};

const MAX_DEVICES: usize = 1024;
const MAX_LINKS: usize = 65_536;
const MAX_NODES: usize = 32;
const MAX_NOTES: usize = 32;

pub(crate) struct Checked {
    pub findings: Findings,
    /// What the plugin called each node.
    pub claims: HashMap<PathBuf, String>,
    /// The first thing that the plugin got wrong.
    pub flaw: Option<String>,
}

pub(crate) fn findings(
    answer: discovery::Findings,
    plugin: &str,
    grant: &Grant,
    hardware: &Hardware,
) -> Result<Checked, Offence> {
    let discovery::Findings { topology: types::Topology { devices, links }, steps, notes } = answer;
    at_most(MAX_DEVICES, "devices", devices.len())?;
    at_most(MAX_LINKS, "links", links.len())?;

    // Every claim is judged before a stand-in is made for any.
    let mut nodes = Nodes::new(grant, hardware);
    for device in &devices {
        at_most(MAX_NODES, "nodes for one device", device.nodes.len())?;
        for node in &device.nodes {
            nodes.admit(&node.path, device.pci.as_deref())?;
        }
    }

    let mut checked = Checked { findings: Findings::default(), claims: HashMap::new(), flaw: None };
    let mut descriptions = Descriptions::new(plugin);
    let mut dropped = BTreeSet::new();
    for mut raw in devices {
        let claimed = std::mem::take(&mut raw.nodes);
        let (mut device, flaw) = descriptions.check(raw);
        checked.flaw = checked.flaw.or(flaw.map(|flaw| format!("{}: {flaw}", device.label())));
        for types::DeviceNode { path: claim, scope } in claimed {
            let scope = match scope {
                types::Scope::Exclusive => Scope::Exclusive,
                types::Scope::Shared => Scope::Shared,
                types::Scope::Control => Scope::Control,
            };
            match nodes.realise(&claim) {
                Ok((path, number)) => {
                    checked.claims.insert(path.clone(), claim);
                    device.nodes.push(DeviceNode { path, scope, number });
                }
                Err(why) if scope == Scope::Control => {
                    dropped.insert(format!("the control node {claim} is left out: {why}"));
                }
                Err(why) => {
                    device.withheld.get_or_insert(format!("its node {claim} is unusable: {why}"));
                }
            }
        }
        // A job must not start on a device that was never prepared or cleaned.
        if steps != discovery::Steps::empty() {
            let reason = "it needs steps around each lease, which this daemon does not run";
            device.withheld.get_or_insert_with(|| reason.into());
        }
        checked.findings.devices.push(device);
    }

    let count = checked.findings.devices.len();
    for types::Link { a, b, kind, count: bonded, bandwidth } in links {
        let (a, b) = (a as usize, b as usize);
        if a != b && a.max(b) < count && bonded > 0 && is_word(&kind) {
            checked.findings.links.push(Link { a, b, kind, count: bonded, bandwidth });
        } else {
            let flaw = || format!("its link \"{}\" from {a} to {b} is invalid", shown(&kind));
            checked.flaw.get_or_insert_with(flaw);
        }
    }

    let own = notes.iter().take(MAX_NOTES).map(|note| shown(note));
    checked.findings.notes = own.chain(dropped.into_iter().take(MAX_NOTES)).collect();
    Ok(checked)
}
