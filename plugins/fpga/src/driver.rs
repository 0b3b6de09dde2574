//! What the board packages' kernel drivers show in sysfs. Unlike `aocl`, they show busy boards too.

use hostler_sdk::{Result, files, pci, sysfs};

/// A driver has a class and a PCI driver of the same name.
#[derive(Clone, PartialEq, Eq)]
pub struct Driver {
    /// In the order in which it took them.
    pub boards: Vec<sysfs::Entry>,
    /// In the order of their addresses, in which the kernel offers them to it.
    pub functions: Vec<pci::Function>,
}

pub fn all() -> Result<Vec<Driver>> {
    let classes = files::list("/sys/class")?;
    let driver = |name: &String| {
        let mut boards = sysfs::class(name)?;
        boards.retain(|board| board.name().starts_with("acl"));
        boards.sort_by_key(|board| (board.name().len(), board.path.clone()));
        let bound = files::list(&format!("/sys/bus/pci/drivers/{name}")).unwrap_or_default();
        let functions = bound.iter().filter_map(|name| pci::Function::nearest(name)).collect();
        Ok(Driver { boards, functions })
    };
    classes.iter().filter(|name| name.starts_with("aclpci")).map(driver).collect()
}

impl Driver {
    pub fn has(&self, name: &str) -> bool {
        self.boards.iter().any(|board| board.name() == name)
    }
}
