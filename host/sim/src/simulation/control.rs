//! What the simulated kernel does when a plugin acts on a device.

use std::fs;

use hostler_linux::control::{Action, Failure};
use rustix::io::Errno;

use super::Simulation;
use crate::Error;

impl Simulation {
    /// Carries out an action on the device at `pci`. No driver is simulated behind a node, so an
    /// ioctl succeeds and leaves its argument as it is.
    pub fn act(&self, pci: Option<&str>, action: &Action) -> Result<Vec<u8>, Failure> {
        let (path, value) = match action {
            Action::Ioctl { argument, .. } => return Ok(argument.clone()),
            Action::Write { path, value } => (path.as_str(), value.as_str()),
        };
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        let is_of_bus =
            ["/sys/bus/pci", "/sys/class/pci_bus"].iter().any(|it| path.starts_with(it))
                || folder.contains("/pci_bus/");
        let function = pci.filter(|pci| folder.rsplit('/').next() == Some(pci));
        let done = match (name, function, pci) {
            ("reset", Some(_), _) if value != "1" => return Err(refused(Errno::INVAL)),
            ("reset", Some(pci), _) if self.is_lost(pci) => return Err(refused(Errno::NOTTY)),
            ("reset", Some(pci), _) => self.reset(pci).and_then(|()| self.write(path, value)),
            ("current_compute_partition", Some(pci), _) if self.is_instinct => {
                return self.set_compute_partition(pci, value).map(|()| Vec::new());
            }
            ("remove", Some(pci), _) => self.remove(pci),
            ("rescan", _, Some(pci)) if is_of_bus => self.rescan(pci),
            // The simulated drivers keep their devices.
            ("unbind" | "drivers_probe", ..) if is_of_bus => Ok(()),
            _ => self.write(path, value),
        };
        done.map(|()| Vec::new()).map_err(|error| Failure::Other(error.to_string()))
    }

    /// Ends the faults that a reset ends in a real device.
    pub(super) fn reset(&self, pci: &str) -> Result<(), Error> {
        let mut injected = self.injected();
        if let Some(faults) = injected.nvml.get_mut(pci) {
            faults.retain(|fault| fault.outlasts_reset());
        }
        injected.drop_instances(pci);
        self.save(&injected)
    }

    pub(super) fn is_lost(&self, pci: &str) -> bool {
        let injected = self.injected();
        injected.unplugged.contains(pci)
            || injected.nvml.get(pci).is_some_and(|all| all.contains(&super::NvmlFault::Lost))
    }

    fn remove(&self, pci: &str) -> Result<(), Error> {
        self.plug(pci, false)
    }

    /// A device that has fallen off the bus is not found again.
    fn rescan(&self, pci: &str) -> Result<(), Error> {
        let removed = self.root().join("sys/bus/pci/unplugged").join(pci);
        if self.is_lost(pci) || fs::symlink_metadata(removed).is_err() {
            return Ok(());
        }
        self.plug(pci, true)
    }
}

pub(super) fn refused(errno: Errno) -> Failure {
    Failure::Refused(errno.raw_os_error())
}
