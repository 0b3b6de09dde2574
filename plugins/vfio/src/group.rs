//! An IOMMU group: the PCI functions that the hardware cannot keep apart, and that go to one job.

use std::collections::BTreeSet;

use hostler_sdk::pci::Function;
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Result, files};

use crate::settings::Settings;

/// These drivers do no DMA, so the kernel accepts them in a group that a user holds.
const HARMLESS_DRIVERS: [&str; 2] = ["pci-stub", "pcieport"];
const BRIDGE: u16 = 0x0604;
/// The host allows a step 32 actions, and the rest are needed to see that the group is unused.
const MOST_FUNCTIONS: usize = 24;

pub struct Group {
    pub number: u32,
    /// The functions that a job gets, by address. There is at least one.
    pub bound: Vec<Function>,
    others: Vec<Function>,
}

impl Group {
    /// The groups that have a function on a VFIO driver.
    pub fn all() -> Result<Vec<Self>> {
        let functions = files::list("/sys/bus/pci/devices")?.into_iter().map(Function::at);
        let numbers = functions.filter(is_bound).filter_map(|function| function.iommu_group());
        let groups = BTreeSet::from_iter(numbers).into_iter().map(Self::numbered);
        groups.filter_map(Result::transpose).collect()
    }

    /// `None` if no function of the group is on a VFIO driver.
    pub fn numbered(number: u32) -> Result<Option<Self>> {
        let members = files::list(&format!("/sys/kernel/iommu_groups/{number}/devices"))?;
        let (bound, others): (Vec<_>, _) =
            members.into_iter().map(Function::at).partition(is_bound);
        Ok(if bound.is_empty() { None } else { Some(Self { number, bound, others }) })
    }

    /// The function that the group is known by, such as a GPU and not its audio controller.
    pub fn main_function(&self) -> &Function {
        self.bound.iter().find(|function| is_accelerator(function)).unwrap_or(&self.bound[0])
    }

    pub fn addresses(&self) -> Vec<&str> {
        self.bound.iter().map(|function| function.address.as_str()).collect()
    }

    /// A kernel may be built without the group's node, or without those of the functions.
    pub fn nodes(&self) -> Vec<String> {
        let entries = self.bound.iter().flat_map(|function| function.entries("vfio-dev"));
        let own = [self.entry(""), self.entry("noiommu-")];
        own.into_iter().chain(entries).filter_map(|entry| entry.node()).collect()
    }

    fn entry(&self, prefix: &str) -> Entry {
        Entry::at(format!("/sys/class/vfio/{prefix}{}", self.number))
    }

    /// Why the group must not be leased.
    pub fn obstacle(&self, settings: &Settings) -> Option<String> {
        if self.entry("noiommu-").node().is_some() {
            let why = "it is in no-IOMMU mode, in which a job could read and write all of the \
                       machine's memory; turn the IOMMU on";
            return Some(why.into());
        }
        if let Some((address, driver)) = self.others.iter().find_map(foreign_driver) {
            return Some(format!(
                "its IOMMU group is not viable, because {driver} drives {address}; bind that \
                 function to vfio-pci too, or unbind it"
            ));
        }
        if self.nodes().is_empty() {
            return Some("its driver has made no device node for it".into());
        }
        self.reset_obstacle(settings)
    }

    /// Why the group cannot be reset as its settings require.
    pub fn reset_obstacle(&self, settings: &Settings) -> Option<String> {
        let has_virtual = |it: &&Function| it.entry().parse::<u32>("sriov_numvfs") > Some(0);
        if let Some(Function { address, .. }) = self.bound.iter().find(has_virtual) {
            return Some(format!(
                "{address} has virtual functions, which a reset would disturb; remove them first"
            ));
        }
        let keeps_data = |it: &&Function| !can_reset(it) && !settings.may_lack_reset(it);
        if let Some(Function { address, .. }) = self.bound.iter().find(keeps_data) {
            return Some(format!(
                "{address} has no reset method, so one job's data could reach the next; to accept \
                 that, name it in plugins.vfio.settings.without-reset"
            ));
        }
        let is_too_large = self.bound.len() > MOST_FUNCTIONS;
        is_too_large.then(|| format!("it has more than {MOST_FUNCTIONS} functions to reset"))
    }
}

/// The variant drivers have names like `mlx5_vfio_pci` and `xe-vfio-pci`.
fn is_bound(function: &Function) -> bool {
    function.driver().is_some_and(|driver| driver.contains("vfio"))
}

fn foreign_driver(function: &Function) -> Option<(&str, String)> {
    let driver = function.driver()?;
    let is_harmless = HARMLESS_DRIVERS.contains(&&*driver) || function.class() == Some(BRIDGE);
    if is_harmless { None } else { Some((&function.address, driver)) }
}

/// `reset` stays after an operator has emptied `reset_method`, which exists since Linux 5.15.
pub fn can_reset(function: &Function) -> bool {
    let methods = files::text(&function.file("reset_method"));
    function.has("reset") && !methods.is_ok_and(|methods| methods.is_empty())
}

/// Display controllers, co-processors, accelerators, and the unassigned class that TPUs have.
pub fn is_accelerator(function: &Function) -> bool {
    matches!(function.class(), Some(0x0300..=0x03ff | 0x0b40 | 0x1200..=0x12ff | 0xff00..))
}

/// The vendor's and the product's number, as `lspci -n` prints them: `10de:2330`.
pub fn product(function: &Function) -> Option<String> {
    Some(format!("{:04x}:{:04x}", function.vendor()?, function.device_id()?))
}

pub fn kind(function: &Function) -> &'static str {
    match function.class() {
        Some(0x0100..=0x01ff) => "Storage controller",
        Some(0x0200..=0x02ff) => "Network controller",
        Some(0x0300..=0x03ff) => "GPU",
        _ if is_accelerator(function) => "Accelerator",
        _ => "PCI device",
    }
}
