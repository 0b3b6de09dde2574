//! The writes and ioctls that a manifest may name.

use std::fmt;

use hostler_core::{Event, PciAddress};
use hostler_linux::control::{MAX_ARGUMENT, encoded_size};
use serde::{Deserialize, Serialize};

use crate::text::{is_plain_name, is_plain_path};

/// The first three reach the device's registers or firmware, and so all memory by DMA. The others
/// hand the device to another driver, or have udev run rules.
const FORBIDDEN: [&str; 6] = ["config", "rom", "vpd", "driver_override", "new_device", "uevent"];
/// The types of the ioctls for terminals and file systems, which act on more than a driver.
const FOREIGN_TYPES: [u8; 3] = [b'T', b'f', 0x94];
/// `FIFREEZE` and `FITHAW`. Drivers use the rest of their type.
const FOREIGN_COMMANDS: [[u8; 2]; 2] = [[b'X', 119], [b'X', 120]];

/// Receives an event for each write and ioctl, on the thread of the step.
pub type ActionLog = dyn Fn(Event) + Send + Sync;

/// A sysfs attribute that a plugin writes to, like `{pci}/reset`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub enum Writable {
    /// A path in the folder of the device's PCI function.
    Pci(String),
    /// A path in the folder of the device's first exclusive node.
    Node(String),
    /// `reset` of a function in the device's IOMMU group, whose address the plugin passes.
    GroupReset,
    /// This and the next two serve many devices, so the host chooses the value.
    Unbind,
    Probe,
    Rescan,
}

/// Whether a grant can cover this path in a device's folder.
pub(crate) fn is_grantable(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default();
    // A folder with such a name is another device's.
    let is_own = !path.split('/').any(PciAddress::is_canonical);
    is_own && !FORBIDDEN.contains(&name) && !name.starts_with("resource")
}

impl TryFrom<String> for Writable {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_path = |path: &str| {
            let (folders, name) = path.rsplit_once('/').unwrap_or(("", path));
            let is_plain = is_plain_name(path) && !path.contains(['{', '}']);
            is_plain && folders.matches('*').count() <= 1 && !name.contains('*')
        };
        match text.split_once('/') {
            Some(("{group}", "reset")) => Ok(Self::GroupReset),
            Some(("{driver}", "unbind")) => Ok(Self::Unbind),
            Some(("{bus}", "drivers_probe")) => Ok(Self::Probe),
            Some(("{bus}", "rescan")) => Ok(Self::Rescan),
            Some(("{pci}" | "{node}", path)) if !is_grantable(path) => {
                Err(format!("no plugin may write to {text:?}, which reaches beyond the device"))
            }
            Some(("{pci}", path)) if is_path(path) => Ok(Self::Pci(path.into())),
            Some(("{node}", path)) if is_path(path) => Ok(Self::Node(path.into())),
            _ => Err(format!(
                "{text:?} in capabilities.write must be {{pci}}/PATH or {{node}}/PATH with at most \
                 one * in a folder's name, {{group}}/reset, {{driver}}/unbind, {{bus}}/drivers_probe \
                 or {{bus}}/rescan"
            )),
        }
    }
}

impl From<Writable> for String {
    fn from(writable: Writable) -> Self {
        writable.to_string()
    }
}

impl fmt::Display for Writable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pci(path) => write!(f, "{{pci}}/{path}"),
            Self::Node(path) => write!(f, "{{node}}/{path}"),
            Self::GroupReset => f.write_str("{group}/reset"),
            Self::Unbind => f.write_str("{driver}/unbind"),
            Self::Probe => f.write_str("{bus}/drivers_probe"),
            Self::Rescan => f.write_str("{bus}/rescan"),
        }
    }
}

/// An ioctl that a plugin makes.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Ioctl {
    /// Selects one of the device's exclusive nodes. One `*` stands for any part of a name.
    pub node: String,
    pub number: u32,
    /// The size of its argument in bytes. Many drivers take a structure under a number that encodes
    /// no size.
    pub size: usize,
}

impl Ioctl {
    pub(crate) fn check(&self) -> Result<(), String> {
        let Self { node, number, size } = self;
        let ([.., kind, command], encoded) = (number.to_be_bytes(), encoded_size(*number));
        let problem = if !is_plain_path(node)
            || !node.starts_with("/dev/")
            || node.matches('*').count() > 1
        {
            format!("must name a node under /dev with at most one *, not {node:?}")
        } else if FOREIGN_TYPES.contains(&kind) || FOREIGN_COMMANDS.contains(&[kind, command]) {
            "is for terminals or file systems, so no plugin may make it".into()
        } else if encoded != 0 && *size != encoded {
            format!("has size = {size}, but its number encodes {encoded} bytes")
        } else if *size > MAX_ARGUMENT {
            format!("may have an argument of at most {MAX_ARGUMENT} bytes")
        } else {
            return Ok(());
        };
        Err(format!("{number:#x} in capabilities.ioctl {problem}"))
    }
}

/// This is what the operator approves, so it has the size unless the number holds that.
impl fmt::Display for Ioctl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, number, size } = self;
        if *size == encoded_size(*number) {
            write!(f, "{number:#x} on {node}")
        } else {
            write!(f, "{number:#x} with {size} bytes on {node}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attribute_is_shown_as_the_manifest_spells_it() {
        for text in [
            "{pci}/reset",
            "{pci}/hwmon/hwmon*/power1_cap",
            "{node}/wipe",
            "{group}/reset",
            "{driver}/unbind",
            "{bus}/drivers_probe",
            "{bus}/rescan",
        ] {
            assert_eq!(Writable::try_from(text.to_owned()).unwrap().to_string(), text);
        }
    }

    #[test]
    fn attribute_that_could_reach_beyond_the_device_is_refused() {
        for text in [
            "reset",
            "/sys/power/state",
            "{pci}/",
            "{pci}/../reset",
            "{pci}//reset",
            "{pci}/conf*",
            "{pci}/*/*/reset",
            "{pci}/config",
            "{pci}/resource0",
            "{pci}/driver_override",
            "{pci}/0000:02:00.0/reset",
            "{node}/uevent",
            "{group}/remove",
            "{driver}/new_id",
            "{bus}/drivers_autoprobe",
        ] {
            assert!(Writable::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    #[test]
    fn size_that_the_number_does_not_encode_is_part_of_what_is_granted() {
        let ioctl = |size| Ioctl { node: "/dev/acme*".into(), number: 0x6102, size };
        assert_eq!(ioctl(16).check(), Ok(()));
        assert_eq!(ioctl(16).to_string(), "0x6102 with 16 bytes on /dev/acme*");
        assert_eq!(ioctl(0).to_string(), "0x6102 on /dev/acme*");
    }

    #[test]
    fn ioctl_must_be_a_drivers_and_have_the_size_of_its_number() {
        let check = |node: &str, number, size| Ioctl { node: node.into(), number, size }.check();
        assert_eq!(check("/dev/acme*", 0xc004_6101, 4), Ok(()));
        assert_eq!(check("/dev/acme*", 0x6102, 0), Ok(()));
        for (node, number, size, problem) in [
            ("/dev/acme*", 0xc004_6101, 8, "its number encodes 4 bytes"),
            ("/dev/acme*", 0x6102, 4097, "at most 4096 bytes"),
            ("/dev/acme*", 0xd001_6101, 4097, "at most 4096 bytes"),
            ("/dev/acme*", 0x5412, 0, "for terminals or file systems"),
            ("/dev/acme*", 0xc004_5877, 4, "for terminals or file systems"),
            ("/dev/../etc/passwd", 0x6102, 0, "a node under /dev"),
        ] {
            let refusal = check(node, number, size).unwrap_err();
            assert!(refusal.contains(problem), "{refusal}");
        }
    }
}
