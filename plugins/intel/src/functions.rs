//! The PCI functions that an Intel GPU driver has taken.

use hostler_sdk::pci::Function;
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Result, files};

use crate::products;

/// The file that `xe` adds while the card's firmware must be flashed. Only root can read it.
const SURVIVABILITY: &str = "survivability_mode";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    I915,
    Xe,
}

impl Driver {
    pub const ALL: [Self; 2] = [Self::I915, Self::Xe];

    pub fn name(self) -> &'static str {
        match self {
            Self::I915 => "i915",
            Self::Xe => "xe",
        }
    }
}

pub struct Gpu {
    pub function: Function,
    pub driver: Driver,
}

/// The GPUs in the order of their addresses, and a note for each card that has no driver.
pub fn find() -> Result<(Vec<Gpu>, Vec<String>)> {
    let (mut gpus, mut notes) = (Vec::new(), Vec::new());
    for function in files::list("/sys/bus/pci/devices")?.into_iter().map(Function::at) {
        if function.driver().is_some() {
            gpus.extend(Gpu::at(function));
        } else if is_card(&function) && function.physical().is_none() {
            notes.push(format!("the Intel card at {} has no driver", function.address));
        }
    }
    Ok((gpus, notes))
}

fn is_card(function: &Function) -> bool {
    function.class().is_some_and(|class| class >> 8 == 0x03)
        && function.vendor() == Some(0x8086)
        && function.device_id().is_some_and(products::is_discrete)
}

impl Gpu {
    /// `None` unless one of the two drivers has the function.
    pub fn at(function: Function) -> Option<Self> {
        let name = function.driver()?;
        let driver = Driver::ALL.into_iter().find(|driver| driver.name() == name)?;
        Some(Self { function, driver })
    }

    pub fn product(&self) -> Option<u16> {
        self.function.device_id().or_else(|| {
            let uevent = self.function.entry().fields("uevent", '=');
            u16::from_str_radix(uevent.text("PCI_ID")?.split_once(':')?.1, 16).ok()
        })
    }

    /// A GPU that shows no sign of being a card is taken for an integrated one, so that no job
    /// lands on a desktop's GPU by mistake.
    pub fn is_integrated(&self) -> bool {
        // The drivers make these only for a card, and never for its virtual functions.
        let physical = self.function.physical().unwrap_or_else(|| self.function.clone());
        let has_files_of_a_card = ["hwmon", SURVIVABILITY].iter().any(|file| physical.has(file));
        !self.product().is_some_and(products::is_discrete) && !has_files_of_a_card
    }

    /// Its `cardN`, which it lacks while the driver starts, and after a failed boot of its firmware.
    pub fn card(&self) -> Option<Entry> {
        numbered(&self.function.entry(), "drm", "card").into_iter().next()
    }

    pub fn needs_firmware(&self) -> bool {
        self.function.has(SURVIVABILITY)
    }

    pub fn virtual_functions(&self) -> u32 {
        self.function.entry().parse("sriov_numvfs").unwrap_or(0)
    }

    /// The folders of its GTs, which are the groups of engines that sleep and are reset together.
    pub fn gts(&self) -> Vec<Entry> {
        match self.driver {
            Driver::I915 => self.card().map_or(Vec::new(), |card| numbered(&card, "gt", "gt")),
            Driver::Xe => {
                let tiles = numbered(&self.function.entry(), "", "tile");
                tiles.iter().flat_map(|tile| numbered(tile, "", "gt")).collect()
            }
        }
    }

    pub fn tiles(&self) -> usize {
        let count = match self.driver {
            Driver::Xe => numbered(&self.function.entry(), "", "tile").len(),
            // The second GT of an integrated GPU is its media unit.
            Driver::I915 if self.is_integrated() => 1,
            Driver::I915 => self.gts().len(),
        };
        count.max(1)
    }
}

/// The entries named `prefix` and a number, in a folder of `parent` or in `parent` itself.
pub fn numbered(parent: &Entry, folder: &str, prefix: &str) -> Vec<Entry> {
    let found = files::numbered(parent.file(folder).trim_end_matches('/'), prefix);
    found.unwrap_or_default().into_iter().map(|(_, path)| Entry::at(path)).collect()
}
