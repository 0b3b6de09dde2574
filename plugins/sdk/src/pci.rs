//! What sysfs says about a PCI device.

use crate::{Attribute, Device, files, sysfs};

const DEVICES: &str = "/sys/bus/pci/devices";

/// A PCI function. What sysfs does not know about it is `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Function {
    /// As sysfs writes it: `0000:3b:00.0`.
    pub address: String,
}

/// Every function of one vendor, in the order of their addresses.
pub fn of_vendor(vendor: u16) -> Result<Vec<Function>, files::Error> {
    let all = files::list(DEVICES)?.into_iter().map(Function::at);
    Ok(all.filter(|function| function.vendor() == Some(vendor)).collect())
}

impl Function {
    pub fn at(address: impl Into<String>) -> Self {
        Self { address: address.into() }
    }

    /// The last function in a path under `/sys/devices`. Those before it are bridges.
    pub fn nearest(path: &str) -> Option<Self> {
        path.rsplit('/').find(|name| is_address(name)).map(Self::at)
    }

    /// The path of one of its files.
    pub fn file(&self, name: &str) -> String {
        format!("{DEVICES}/{}/{name}", self.address)
    }

    /// Its folder, for reading the files that its driver adds.
    pub fn entry(&self) -> sysfs::Entry {
        sysfs::Entry::at(format!("{DEVICES}/{}", self.address))
    }

    pub fn vendor(&self) -> Option<u16> {
        files::hex(&self.file("vendor")).ok()?.try_into().ok()
    }

    /// The vendor's number for the product.
    pub fn device_id(&self) -> Option<u16> {
        files::hex(&self.file("device")).ok()?.try_into().ok()
    }

    /// The name of the driver that is bound to it.
    pub fn driver(&self) -> Option<String> {
        self.entry().bound_driver()
    }

    /// Whether it has this file, folder or link. The file is not read.
    pub fn has(&self, file: &str) -> bool {
        files::resolve(&self.file(file)).is_ok()
    }

    /// The physical function, if this is a virtual one.
    pub fn physical(&self) -> Option<Self> {
        Self::nearest(&files::resolve(&self.file("physfn")).ok()?)
    }

    /// The link leads to `/sys/kernel/iommu_groups`, so the manifest must list that under `read`.
    pub fn iommu_group(&self) -> Option<u32> {
        files::resolve(&self.file("iommu_group")).ok()?.rsplit('/').next()?.parse().ok()
    }

    /// The bridge that it hangs from, unless that is the host bridge.
    pub fn upstream(&self) -> Option<Self> {
        Self::nearest(self.path()?.rsplit_once('/')?.0)
    }

    /// Its entries in one sysfs class, like `card0` and `renderD128` in `drm`.
    pub fn entries(&self, class: &str) -> Vec<sysfs::Entry> {
        sysfs::Entry::all_in(&self.file(class)).unwrap_or_default()
    }

    /// The paths of its character devices, of every class. See [`sysfs::Entry::nodes_below`].
    pub fn nodes(&self) -> Vec<String> {
        self.entry().nodes_below()
    }

    /// Whether the kernel's console draws on it. The console goes on drawing on a card that has
    /// failed, and a driver that waits for the card to take that can never be unbound.
    pub fn shows_the_console(&self) -> bool {
        let is_drawing = |console: &sysfs::Entry| {
            console.text("name").is_some_and(|name| name.contains("frame buffer"))
                && console.text("bind").as_deref() == Some("1")
        };
        // The console takes the first frame buffer, and moves to that of the firmware's card.
        let is_primary = self.entry().text("boot_vga").as_deref() == Some("1");
        self.entries("graphics").iter().any(|buffer| is_primary || buffer.name() == "fb0")
            && sysfs::class("vtconsole").unwrap_or_default().iter().any(is_drawing)
    }

    /// Class and subclass, like `0x0302`.
    pub fn class(&self) -> Option<u16> {
        (files::hex(&self.file("class")).ok()? >> 8).try_into().ok()
    }

    pub fn numa_node(&self) -> Option<u32> {
        // The kernel writes -1 for unknown, which is no `u32`.
        files::parse(&self.file("numa_node")).ok()
    }

    /// The CPUs near it, like `0-7,16-23`.
    pub fn cpus(&self) -> Option<String> {
        // The host would withhold a device for a garbled attribute.
        let listed = |byte: u8| byte.is_ascii_digit() || b",-".contains(&byte);
        let sound = |cpus: &String| (1..=1024).contains(&cpus.len()) && cpus.bytes().all(listed);
        files::text(&self.file("local_cpulist")).ok().filter(sound)
    }

    /// Its place under `/sys/devices`, from the host bridge down.
    pub fn path(&self) -> Option<String> {
        let path = files::resolve(&format!("{DEVICES}/{}", self.address)).ok()?;
        // On ARM and under Hyper-V the host bridge hangs below other buses.
        let bridge = path.match_indices("/pci").map(|(at, _)| at + 1).find(|&at| {
            let name = path[at..].split('/').next();
            name.is_some_and(|name| name.contains(':'))
        })?;
        Some(path[bridge..].into())
    }

    /// Fills in where a device is: its address, its NUMA node, `cpus` and `pci-path`.
    pub fn locate(&self, device: &mut Device) {
        device.pci = Some(self.address.clone());
        device.numa_node = self.numa_node();
        device.attributes.extend(self.cpus().map(|cpus| Attribute::new("cpus", cpus)));
        device.attributes.extend(self.path().map(|path| Attribute::new("pci-path", path)));
    }
}

/// A domain may have more than four digits.
fn is_address(name: &str) -> bool {
    let [domain @ .., b':', b1, b0, b':', s1, s0, b'.', b'0'..=b'7'] = name.as_bytes() else {
        return false;
    };
    domain.len() >= 4 && domain.iter().chain([b1, b0, s1, s0]).all(u8::is_ascii_hexdigit)
}
