//! The kernel's `dmem` controller, which limits a cgroup's use of each *region* of device memory.

use std::path::Path;

use hostler_core::PciAddress;

use crate::cgroup::Cgroup;
use crate::cgroup::controllers::DMEM;
use crate::error::Result;
use crate::{Isolator, MemoryLimits};

/// A region's name, like `drm/0000:03:00.0/vram0`.
#[derive(Debug, PartialEq)]
pub struct Region(String);

impl Isolator {
    /// The regions that a driver has registered for the device at this address.
    pub fn memory_regions(&self, pci: &str) -> Vec<Region> {
        let Ok(hierarchy) = &self.hierarchy else { return Vec::new() };
        let capacity = std::fs::read_to_string(hierarchy.mount.join("dmem.capacity"));
        regions_at(&capacity.unwrap_or_default(), pci)
    }
}

fn regions_at(capacity: &str, pci: &str) -> Vec<Region> {
    let Some(address) = PciAddress::parse(pci) else { return Vec::new() };
    let names = capacity.lines().filter_map(|line| line.split(' ').next());
    let is_its = |name: &&str| name.split('/').any(|part| PciAddress::parse(part) == Some(address));
    names.filter(is_its).map(|name| Region(name.into())).collect()
}

impl Region {
    /// `None` for `max`.
    fn value_in(&self, table: &str) -> Option<u64> {
        let mut rows = table.lines().filter_map(|line| line.split_once(' '));
        rows.find(|(name, _)| *name == self.0)?.1.parse().ok()
    }
}

fn with_cgroup<T>(
    path: &Path,
    act: impl FnOnce(&Cgroup) -> Result<T>,
) -> std::result::Result<T, String> {
    let cgroup = Cgroup::open(path).map_err(|error| error.to_string())?;
    act(&cgroup.ok_or("the job's cgroup is gone")?).map_err(|error| error.to_string())
}

impl MemoryLimits for Region {
    fn controller(&self) -> &'static str {
        DMEM
    }

    fn get(&self, cgroup: &Path) -> std::result::Result<Option<u64>, String> {
        with_cgroup(cgroup, |it| it.read("dmem.max")).map(|table| self.value_in(&table))
    }

    fn set(&self, cgroup: &Path, bytes: Option<u64>) -> std::result::Result<(), String> {
        let value = bytes.map_or("max".into(), |bytes| bytes.to_string());
        with_cgroup(cgroup, |it| it.write("dmem.max", &format!("{} {value}", self.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regions_are_found_by_address_however_it_is_spelt() {
        let capacity = "drm/0000:03:00.0/vram0 8514437120\ndrm/0000:03:00.0/vram1 8514437120\n\
                        vendor/00000000:3B:00.0/vidmem 1024\nsystem 4096\n";
        assert_eq!(regions_at(capacity, "0000:03:00.0").len(), 2);
        let other = Region("vendor/00000000:3B:00.0/vidmem".into());
        assert_eq!(regions_at(capacity, "0000:3b:00.0"), [other]);
        assert_eq!(regions_at(capacity, "0000:03:00.1"), []);
    }

    #[test]
    fn limit_is_read_from_its_own_row_and_written_alone() {
        let folder = tempfile::tempdir().unwrap();
        let (cgroup, file) = (folder.path(), folder.path().join("dmem.max"));
        let region = Region("drm/0000:03:00.0/vram".into());
        assert_eq!(region.get(cgroup), Ok(None));
        assert!(region.set(cgroup, Some(1)).unwrap_err().contains("dmem.max"));

        std::fs::write(&file, "drm/0000:03:00.0/vram0 7\ndrm/0000:03:00.0/vram max\n").unwrap();
        assert_eq!(region.get(cgroup), Ok(None));
        for (bytes, written) in [(Some(4096), "4096"), (None, "max")] {
            std::fs::write(&file, "").unwrap();
            region.set(cgroup, bytes).unwrap();
            assert_eq!(std::fs::read_to_string(&file).unwrap(), format!("{} {written}", region.0));
            assert_eq!(region.get(cgroup), Ok(bytes));
        }
    }
}
