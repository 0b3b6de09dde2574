//! Checks a plugin's claims on device nodes.
//!
//! A claimed node is denied to the whole machine and handed to containers, so a plugin gets only
//! those that its grant names or that sysfs ties to the accelerator it reports.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use hostler_core::{DeviceNumber, PciAddress};

use crate::grant::{Grant, is_accelerator};
use crate::hardware::escapes;
use crate::text::{is_plain_path, sanitised};
use crate::wit::types;
use crate::{Hardware, Violation};

/// The attribute that lists the nodes of a device that no job may open.
const DENIED: &str = "denied-nodes";

/// Where a node is on this machine, or why it cannot be used.
type Found = Result<(PathBuf, Option<DeviceNumber>), String>;

pub(super) struct Nodes<'a> {
    grant: &'a Grant,
    hardware: &'a Hardware,
    /// A node is looked at once, so the number that is used is the one that was checked.
    found: HashMap<String, Found>,
}

impl<'a> Nodes<'a> {
    pub fn new(grant: &'a Grant, hardware: &'a Hardware) -> Self {
        Self { grant, hardware, found: HashMap::new() }
    }

    /// Refuses a claim by the device at `pci` that is outside the grant.
    pub fn admit(&mut self, claim: &str, pci: Option<&str>) -> Result<(), Violation> {
        if !is_plain_path(claim) || !claim.starts_with("/dev/") {
            return Err(Violation::NodePath(sanitised(claim)));
        }
        if self.grant.names_node(claim) {
            return Ok(());
        }
        let refuse = |why: &str| Err(Violation::Node { path: claim.into(), why: why.into() });
        let pci = pci.filter(|pci| PciAddress::is_canonical(pci));
        let simulated = self.hardware.stand_in.is_some();
        let recorded = self.hardware.recorded_nodes.as_ref();
        let entries = if recorded.is_some_and(|nodes| !nodes.contains_key(claim)) {
            // The recording lacks this node, so it gets no stand-in either.
            return Ok(());
        } else if let Some(number) = self.hardware.recorded_number(claim) {
            let by_number = format!("/sys/dev/char/{number}");
            [vec![by_number], self.entries_named_like(claim, pci)].concat()
        } else if simulated {
            self.entries_named_like(claim, pci)
        } else {
            match self.resolve(claim) {
                Ok((_, number)) => number.iter().map(|n| format!("/sys/dev/char/{n}")).collect(),
                // Nothing is denied or handed out for a node that is not there.
                Err(_) if self.is_missing(claim) => return Ok(()),
                Err(why) => return refuse(&why),
            }
        };
        let Some(pci) = pci else { return refuse("its device has no PCI address") };
        if !entries.iter().any(|entry| self.hardware.owner(entry).as_deref() == Some(pci)) {
            return refuse(&format!("sysfs does not tie it to {pci}"));
        }
        let class = self.hardware.locate(&format!("/sys/bus/pci/devices/{pci}/class"));
        match class.and_then(|file| file.read()) {
            Ok(class) if is_accelerator(&String::from_utf8_lossy(&class)) => Ok(()),
            // A tree that was written by hand may lack the file.
            Err(_) if simulated => Ok(()),
            _ => refuse(&format!("the PCI class of {pci} is not an accelerator's or a NIC's")),
        }
    }

    /// Finds an admitted node, or in a simulation makes it.
    pub fn resolve(&mut self, claim: &str) -> Found {
        let hardware = self.hardware;
        let find = || match &hardware.stand_in {
            Some(make) => make(Path::new(claim)).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => "it does not exist".into(),
                _ => format!("cannot simulate it: {error}"),
            }),
            None => stat(hardware, claim).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => "it does not exist".into(),
                _ if escapes(&error) => "it leads out of /dev".into(),
                _ => error.to_string(),
            }),
        };
        self.found.entry(claim.to_owned()).or_insert_with(find).clone()
    }

    fn is_missing(&self, claim: &str) -> bool {
        self.hardware.locate(claim).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    /// A simulated node has no number yet, so its entry in sysfs is looked up by name.
    fn entries_named_like(&self, claim: &str, pci: Option<&str>) -> Vec<String> {
        // The kernel writes a slash in an entry's name as `!`. A class may also put folders in front
        // of the name, as `accel` does.
        let path = claim.strip_prefix("/dev/").unwrap_or(claim);
        let tails = path.match_indices('/').map(|(at, _)| &path[at + 1..]);
        let names = Vec::from_iter([path].into_iter().chain(tails).map(|it| it.replace('/', "!")));
        let own = pci.map(|pci| format!("/sys/bus/pci/devices/{pci}"));
        let mut entries = Vec::new();
        for folder in own.into_iter().chain(["/sys/class".to_owned()]) {
            let classes = self.hardware.locate(&folder).and_then(|place| place.list());
            let classes = classes.unwrap_or_default().into_iter().filter(|class| class != "block");
            for class in classes {
                entries.extend(names.iter().map(|name| format!("{folder}/{class}/{name}")));
            }
        }
        entries.retain(|entry| self.hardware.locate(&format!("{entry}/dev")).is_ok());
        entries
    }
}

/// The paths in a device's `denied-nodes`. Each is a claim, like those of its own nodes.
pub(super) fn denied_by(device: &types::Device) -> impl Iterator<Item = &str> {
    let list = device.attributes.iter().find_map(|attribute| match &attribute.value {
        types::Value::Text(list) if attribute.name == DENIED => Some(list),
        _ => None,
    });
    list.into_iter().flat_map(|list| list.split_terminator(','))
}

fn stat(hardware: &Hardware, claim: &str) -> io::Result<(PathBuf, Option<DeviceNumber>)> {
    let place = hardware.locate(claim)?;
    let number = place.number(claim)?;
    Ok((hardware.root.join(place.path.trim_start_matches('/')), Some(number)))
}
