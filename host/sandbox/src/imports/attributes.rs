//! Finds the sysfs file that a write is for, and keeps the write within the device's own folder.

use std::io::ErrorKind;
use std::path::Path;

use hostler_core::{Device, DeviceNode, PciAddress, Scope};
use rustix::io::Errno;

use crate::Hardware;
use crate::actions::{Writable, is_grantable};
use crate::grant::{is_accelerator, matches};
use crate::hardware::escapes;
use crate::wit::control::Error;

const MAX_VALUE: usize = 256;
const FUNCTIONS: &str = "/sys/bus/pci/devices";

/// The file's path without links, and what to write to it.
pub(super) fn find(
    hardware: &Hardware,
    device: &Device,
    writable: &Writable,
    value: &str,
) -> Result<(String, String), Error> {
    let sysfs = Sysfs(hardware);
    if value.len() > MAX_VALUE || !value.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return denied(&format!("a value is at most {MAX_VALUE} printable ASCII characters"));
    }
    let address = device.pci.as_deref().filter(|pci| PciAddress::is_canonical(pci));
    let (path, value) = match (writable, address) {
        (Writable::Node(path), _) => (sysfs.within(&sysfs.node_folder(device)?, path)?, value),
        (Writable::GroupReset, _) => (sysfs.within(&sysfs.member(device, value)?, "reset")?, "1"),
        (_, None) => return Err(Error::NotFound),
        (Writable::Pci(path), Some(pci)) => (sysfs.within(&sysfs.function(pci)?, path)?, value),
        _ if !value.is_empty() => return denied("the host chooses this value, so pass none"),
        (Writable::Unbind, Some(pci)) => {
            (sysfs.follow(&format!("{}/driver/unbind", sysfs.function(pci)?))?, pci)
        }
        (Writable::Probe, Some(pci)) => {
            sysfs.function(pci)?;
            (sysfs.follow("/sys/bus/pci/drivers_probe")?, pci)
        }
        // The function may be gone, so its class is unknown. A scan only adds what is not listed.
        (Writable::Rescan, Some(pci)) => {
            let bus = pci.rsplit_once(':').map_or(pci, |(bus, _)| bus);
            (sysfs.follow(&format!("/sys/class/pci_bus/{bus}/rescan"))?, "1")
        }
    };
    Ok((path, value.into()))
}

/// A driver may have given the node's number to another card since the device was discovered.
pub(super) fn require_own_node(
    hardware: &Hardware,
    device: &Device,
    node: &DeviceNode,
) -> Result<(), Error> {
    // A stand-in's number means nothing to sysfs.
    let number = node.number.filter(|_| hardware.stand_in.is_none());
    let owner = number.and_then(|number| hardware.owner(&format!("/sys/dev/char/{number}")));
    let (Some(owner), Some(pci)) = (owner, &device.pci) else { return Ok(()) };
    // A card may be managed through another of its functions, but a virtual one is another device.
    let is_physical = |pci: &str| hardware.locate(&format!("{FUNCTIONS}/{pci}/physfn")).is_err();
    let is_same_slot = owner.split('.').next() == pci.split('.').next();
    if owner == *pci || is_same_slot && is_physical(&owner) && is_physical(pci) {
        return Ok(());
    }
    let why = format!("{} now belongs to {owner}, and not to {pci}", node.claim.display());
    Err(Error::Failed((Errno::NODEV.raw_os_error(), why)))
}

fn denied<T>(why: &str) -> Result<T, Error> {
    Err(Error::Denied(why.into()))
}

struct Sysfs<'a>(&'a Hardware);

impl Sysfs<'_> {
    fn follow(&self, path: &str) -> Result<String, Error> {
        self.0.locate(path).map(|place| place.path).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => Error::NotFound,
            _ if escapes(&error) => Error::Denied("a link leads out of sysfs".into()),
            _ => Error::Failed((error.raw_os_error().unwrap_or(0), error.to_string())),
        })
    }

    fn names_in(&self, folder: &str) -> Vec<String> {
        self.0.locate(folder).and_then(|place| place.list()).unwrap_or_default()
    }

    fn is_simulated(&self) -> bool {
        self.0.stand_in.is_some()
    }

    /// A plugin may report any address, and a USB device has that of its controller.
    fn function(&self, pci: &str) -> Result<String, Error> {
        let folder = self.follow(&format!("{FUNCTIONS}/{pci}"))?;
        match self.0.locate(&format!("{folder}/class")).and_then(|file| file.read()) {
            Ok(class) if is_accelerator(&String::from_utf8_lossy(&class)) => Ok(folder),
            // A tree that was written by hand may lack the file.
            Err(_) if self.is_simulated() => Ok(folder),
            _ => denied(&format!("the PCI class of {pci} is not an accelerator's or a NIC's")),
        }
    }

    /// The folder of a function that the device passes through with VFIO. The device's job controls
    /// such a function anyway, so its class does not matter.
    fn member(&self, device: &Device, pci: &str) -> Result<String, Error> {
        if !PciAddress::is_canonical(pci) {
            return denied("the value must be a function's address, like 0000:3b:00.1");
        }
        let folder = self.follow(&format!("{FUNCTIONS}/{pci}"))?;
        let group = self.follow(&format!("{folder}/iommu_group"))?;
        let names = self.names_in(&format!("{folder}/vfio-dev")).into_iter();
        let names = names.map(|name| format!("devices/{name}"));
        let mut names = names.chain(group.rsplit('/').next().map(String::from));
        let is_own = |name: String| {
            let path = Path::new("/dev/vfio").join(name);
            device.nodes.iter().any(|node| node.scope == Scope::Exclusive && node.claim == path)
        };
        if !names.any(is_own) {
            return denied(&format!("none of the device's nodes reaches {pci}"));
        }
        // A group also holds bridges, and functions that the machine's own drivers are using.
        let uevent = self.0.locate(&format!("{folder}/uevent")).and_then(|file| file.read());
        let is_vfio = |line: &str| line.starts_with("DRIVER=") && line.contains("vfio");
        if !String::from_utf8_lossy(&uevent.unwrap_or_default()).lines().any(is_vfio) {
            return denied(&format!("{pci} is not bound to a VFIO driver"));
        }
        Ok(folder)
    }

    fn node_folder(&self, device: &Device) -> Result<String, Error> {
        let node = device.nodes.iter().find(|node| node.scope == Scope::Exclusive);
        let node = node.ok_or(Error::NotFound)?;
        require_own_node(self.0, device, node)?;
        if !self.is_simulated() {
            return self.follow(&format!("/sys/dev/char/{}", node.number.ok_or(Error::NotFound)?));
        }
        // A stand-in's number means nothing to sysfs. The kernel writes a slash in a name as `!`.
        let path = node.claim.strip_prefix("/dev").unwrap_or(&node.claim).to_string_lossy();
        let names = [path.replace('/', "!"), path.rsplit('/').next().unwrap_or_default().into()];
        let classes = self.names_in("/sys/class");
        let entries = names.iter().flat_map(|name| classes.iter().map(move |class| (class, name)));
        let mut entries = entries.map(|(class, name)| format!("/sys/class/{class}/{name}"));
        entries.find_map(|entry| self.follow(&entry).ok()).ok_or(Error::NotFound)
    }

    /// The file that a pattern names in a folder. Every folder in sysfs has links to others.
    fn within(&self, folder: &str, pattern: &str) -> Result<String, Error> {
        let mut path = folder.to_owned();
        for part in pattern.split('/') {
            let mut names = vec![part.to_owned()];
            if part.contains('*') {
                names = self.names_in(&path);
                names.retain(|name| matches(part, name));
            }
            path = match &names[..] {
                [] => return Err(Error::NotFound),
                [name] => format!("{path}/{name}"),
                _ => return denied(&format!("{part} matches several of the device's folders")),
            };
            if self.follow(&path)? != path {
                return denied(&format!("{path} is a link, which leaves the device's folder"));
            }
        }
        if !is_grantable(&path[folder.len() + 1..]) {
            return denied(&format!("{path} is another device's"));
        }
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn group_reset_reaches_only_the_functions_that_the_device_passes_through() {
        let root = tempfile::tempdir().unwrap();
        for (pci, group, driver) in [
            ("0000:01:00.0", 7, "vfio-pci"),
            ("0000:01:00.1", 7, "nvme"),
            ("0000:02:00.0", 8, "vfio-pci"),
        ] {
            let function = root.path().join("sys/bus/pci/devices").join(pci);
            let group = format!("kernel/iommu_groups/{group}");
            std::fs::create_dir_all(root.path().join("sys").join(&group)).unwrap();
            std::fs::create_dir_all(function.join(format!("vfio-dev/vfio{}", &pci[6..7]))).unwrap();
            let link = function.join("iommu_group");
            std::os::unix::fs::symlink(format!("../../../../{group}"), link).unwrap();
            std::fs::write(function.join("uevent"), format!("DRIVER={driver}\n")).unwrap();
            std::fs::write(function.join("reset"), "").unwrap();
        }
        let no_nvml = || Err(hostler_linux::nvml::Unavailable::Absent(String::new()));
        let hardware = Hardware::new(root.path().into(), no_nvml);
        let reset = |node: &str, scope, pci: &str| {
            let mut device = Device::new("card".parse().unwrap(), 0, "a.org/card", "card");
            let (path, claim) = (node.into(), node.into());
            device.nodes.push(DeviceNode { path, claim, scope, number: None });
            match find(&hardware, &device, &Writable::GroupReset, pci) {
                Ok((path, value)) => format!("{value} > {path}"),
                Err(error) => format!("{error:?}"),
            }
        };
        for (node, scope, pci, outcome) in [
            ("/dev/vfio/7", Scope::Exclusive, "0000:01:00.0", "1 > /sys/bus/pci/devices/0000:01"),
            ("/dev/vfio/devices/vfio2", Scope::Exclusive, "0000:02:00.0", "0000:02:00.0/reset"),
            ("/dev/vfio/7", Scope::Exclusive, "0000:01:00.1", "not bound to a VFIO driver"),
            ("/dev/vfio/7", Scope::Exclusive, "0000:02:00.0", "none of the device's nodes"),
            ("/dev/vfio/7", Scope::Control, "0000:01:00.0", "none of the device's nodes"),
            ("/dev/vfio/7", Scope::Exclusive, "../0000:01:00.0", "must be a function's address"),
        ] {
            let found = reset(node, scope, pci);
            assert!(found.contains(outcome), "{node} {pci}: {found}");
        }
    }
}
