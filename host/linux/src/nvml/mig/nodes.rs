//! Makes the nodes in `/dev/nvidia-caps` that MIG instances need, and knows them in advance.
//!
//! The kernel does not make them. NVIDIA's programs do, when they first need one, and a job is
//! given its nodes before any such program runs.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use hostler_core::DeviceNumber;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::nvml::Snapshot;

/// `machine` holds `proc` and `dev`. Discovery withholds an instance whose node is still missing.
pub fn make_missing(machine: &Path, snapshot: &Snapshot) {
    for gpu in &snapshot.gpus {
        for instance in &gpu.instances {
            let outer = format!("gpu{}/mig/gi{}", gpu.minor, instance.gpu_instance);
            for capability in [format!("{outer}/ci{}", instance.compute_instance), outer] {
                match make(machine, &capability) {
                    Err(error) if error.kind() != ErrorKind::NotFound => {
                        eprintln!("cannot make the device node for {capability}: {error}");
                    }
                    _ => {}
                }
            }
        }
    }
}

/// The nodes of every instance that the card at this PCI address could ever have. There are none if
/// it is not the driver's card, or if the driver has no MIG.
pub fn possible_nodes(machine: &Path, pci: &str) -> io::Result<BTreeSet<DeviceNumber>> {
    let read = |file: &str| match fs::read_to_string(machine.join("proc/driver").join(file)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        text => text,
    };
    let facts = read(&format!("nvidia/gpus/{pci}/information"))?;
    let Some(card) = facts.lines().find_map(|line| line.strip_prefix("Device Minor:")) else {
        return Ok(BTreeSet::new());
    };
    // A line is like `gpu0/gi1/ci0/access 13`.
    let (table, prefix) = (read("nvidia-caps/mig-minors")?, format!("gpu{}/", card.trim()));
    let own = table.lines().filter(|line| line.starts_with(&prefix));
    let minors = Vec::from_iter(own.filter_map(|line| line.rsplit(' ').next()?.parse().ok()));
    if minors.is_empty() {
        return Ok(BTreeSet::new());
    }
    let major = major(machine)?;
    Ok(minors.into_iter().map(|minor| DeviceNumber { major, minor }).collect())
}

fn make(machine: &Path, capability: &str) -> io::Result<()> {
    let file = format!("proc/driver/nvidia/capabilities/{capability}/access");
    let facts = fs::read_to_string(machine.join(&file))?;
    let number = |name: &str| {
        let value = facts.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        let value = value.and_then(|value| value.trim().parse::<u32>().ok());
        value.ok_or_else(|| io::Error::other(format!("/{file} has no {name}")))
    };
    let (minor, folder) = (number("DeviceFileMinor")?, machine.join("dev/nvidia-caps"));
    let path = folder.join(format!("nvidia-cap{minor}"));
    // An operator who manages the nodes tells NVIDIA's programs so in this way.
    if number("DeviceFileModify")? == 0 || path.symlink_metadata().is_ok() {
        return Ok(());
    }
    let (mode, major) = (number("DeviceFileMode")? & 0o666, major(machine)?);
    // Modes are set afterwards, so that the umask does not matter.
    match fs::create_dir(&folder) {
        Ok(()) => fs::set_permissions(&folder, Permissions::from_mode(0o755))?,
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
    }
    let number = makedev(major, minor);
    mknodat(CWD, &path, FileType::CharacterDevice, Mode::from_raw_mode(mode), number)?;
    fs::set_permissions(&path, Permissions::from_mode(mode))
}

fn major(machine: &Path) -> io::Result<u32> {
    let drivers = fs::read_to_string(machine.join("proc/devices"))?;
    let major = drivers.lines().find_map(|it| it.strip_suffix(" nvidia-caps")?.trim().parse().ok());
    major.ok_or_else(|| io::Error::other("/proc/devices does not list nvidia-caps"))
}
