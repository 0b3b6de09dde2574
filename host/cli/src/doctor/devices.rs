//! Checks the devices, and reports the versions of their drivers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use hostler_api::{Device, Health, Status};
use hostler_core::{Scope, Value, and_list};

use super::Findings;
use super::Level::{Error, Note, Warning};
use crate::describe;
use crate::output::some_of;

const NAMES_SHOWN: usize = 8;

pub fn check(findings: &mut Findings, status: &Status) {
    versions(findings, status);
    let devices = Vec::from_iter(status.leaf_devices());
    if devices.is_empty() {
        let remedy =
            "load the vendor's driver, or install its plugin; the notes below may say more";
        return findings.add(Error, "devices", "this node has no devices", remedy);
    }
    // The node is unfit for jobs only if no device other than a NIC is left in service.
    let only_nics = devices.iter().all(|device| device.class == "nic");
    let is_usable =
        devices.iter().any(|it| it.withheld.is_none() && (only_nics || it.class != "nic"));
    for class in BTreeSet::from_iter(devices.iter().map(|device| &device.class)) {
        let all = Vec::from_iter(devices.iter().filter(|device| device.class == *class));
        let in_service = all.iter().filter(|device| device.withheld.is_none()).count();
        let text = format!("{in_service} of {} {class} are in service", all.len());
        let remedy =
            "see the reasons in `hostler status`; if all have the same fault, check the driver";
        match in_service {
            0 => findings.add(if is_usable { Warning } else { Error }, "devices", text, remedy),
            _ => findings.ok("devices", text),
        }
    }
    advice(findings, status);
    root_only(findings, &devices);
    for device in devices {
        let Some(remedy) = device.advice() else { continue };
        let is_healthy = device.health == Health::Healthy;
        let level = if is_healthy && device.drain.is_some() { Note } else { Warning };
        // In the words of the daemon's own note, which keeps that from being shown a second time.
        let text = match is_healthy && device.drain.is_none() && device.reset.is_none() {
            true => format!("{} is {}", device.label, hostler_core::occupied_by(&device.occupants)),
            false => describe::device(device),
        };
        findings.add(level, "devices", text, remedy);
    }
}

/// Reports each `advice.NAME` attribute once, for all the devices that have it.
fn advice(findings: &mut Findings, status: &Status) {
    let mut advised: BTreeMap<(&str, &str), Vec<String>> = BTreeMap::new();
    for device in &status.devices {
        for (name, value) in &device.attributes {
            if let (true, Value::Text(text)) = (name.starts_with("advice."), value)
                && let Some(advice) = text.split_once("; ")
            {
                advised.entry(advice).or_default().push(device.label.clone());
            }
        }
    }
    for ((problem, remedy), labels) in advised {
        let devices = some_of(labels, NAMES_SHOWN);
        findings.add(Note, "devices", format!("{devices}: {problem}"), remedy);
    }
}

/// A lease lifts no file permission, and some drivers make their nodes with the mode 0600.
fn root_only(findings: &mut Findings, devices: &[&Device]) {
    let is_private = |it: Metadata| it.uid() == 0 && it.mode() & 0o066 == 0;
    let is_closed = |device: &&&Device| {
        let own = Vec::from_iter(device.nodes.iter().filter(|node| node.scope == Scope::Exclusive));
        !own.is_empty() && own.iter().all(|node| node.path.metadata().is_ok_and(is_private))
    };
    let labels = Vec::from_iter(devices.iter().filter(is_closed).map(|it| it.label.clone()));
    if !labels.is_empty() {
        let text =
            format!("only root may open the device nodes of {}", some_of(labels, NAMES_SHOWN));
        let remedy = "to let other users' jobs open them, set their group and mode in a udev rule";
        findings.add(Note, "devices", text, remedy);
    }
}

fn versions(findings: &mut Findings, status: &Status) {
    let mut versions: BTreeMap<(&str, &str), BTreeSet<&str>> = BTreeMap::new();
    for device in &status.devices {
        for (name, value) in &device.attributes {
            if let (Some(what), Value::Text(version)) = (name.strip_suffix("-version"), value) {
                versions.entry((&device.plugin, what)).or_default().insert(version);
            }
        }
    }
    for ((plugin, what), versions) in versions {
        findings.ok("versions", format!("{plugin} {what} {}", and_list(versions)));
    }
    for (library, version) in &status.libraries {
        findings.ok("versions", format!("library {library} {version}"));
    }
}
