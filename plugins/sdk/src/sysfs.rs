//! The devices that a driver lists under `/sys/class`.

use std::str::FromStr;

use crate::{Device, DeviceNode, Fields, Scope, files, pci};

/// One device of a class, like `/sys/class/accel/accel0`.
///
/// A file that is missing, empty or garbled reads as `None`, so that it costs one fact and not the
/// whole discovery. To learn why, give [`Entry::file`] to [`files`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    pub path: String,
}

/// Every entry of a class, by name. A class whose driver is not loaded has none.
pub fn class(class: &str) -> Result<Vec<Entry>, files::Error> {
    Entry::all_in(&format!("/sys/class/{class}"))
}

/// The entries that are named `prefix` and a number, in the order of those numbers. So
/// `numbered("drm", "card")` has `card2` before `card10`, and no `card0-DP-1`.
pub fn numbered(class: &str, prefix: &str) -> Result<Vec<(u32, Entry)>, files::Error> {
    let paths = files::numbered(&format!("/sys/class/{class}"), prefix)?;
    Ok(paths.into_iter().map(|(number, path)| (number, Entry { path })).collect())
}

/// A [device](Entry::device) for each [numbered] entry. `describe` adds what only the vendor knows.
pub fn devices(
    class: &str,
    prefix: &str,
    resource: &str,
    kind: &str,
    mut describe: impl FnMut(&mut Device, &Entry),
) -> crate::Result<Vec<Device>> {
    let device = |(index, entry): (u32, Entry)| {
        let mut device = entry.device(index, resource, kind);
        describe(&mut device, &entry);
        device
    };
    Ok(numbered(class, prefix)?.into_iter().map(device).collect())
}

impl Entry {
    pub fn at(path: impl Into<String>) -> Self {
        Self { path: path.into() }
    }

    pub(crate) fn all_in(folder: &str) -> Result<Vec<Self>, files::Error> {
        Ok(files::list(folder)?.iter().map(|name| Self::at(format!("{folder}/{name}"))).collect())
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// The number at the end of its name.
    pub(crate) fn number(&self) -> Option<u32> {
        self.name().rsplit(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }

    /// The path of one of its files, which may be in a folder: `ports/1/state`.
    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    pub fn text(&self, file: &str) -> Option<String> {
        files::text(&self.file(file)).ok().filter(|text| !text.is_empty())
    }

    /// A name or a version: one short line of ASCII, which is safe as a model or an attribute.
    pub fn line(&self, file: &str) -> Option<String> {
        let plain = |byte: u8| byte.is_ascii_graphic() || byte == b' ';
        self.text(file).filter(|text| text.len() <= 64 && text.bytes().all(plain))
    }

    pub fn parse<T: FromStr>(&self, file: &str) -> Option<T> {
        self.text(file)?.parse().ok()
    }

    pub fn hex(&self, file: &str) -> Option<u64> {
        files::hex(&self.file(file)).ok()
    }

    /// Empty if the file cannot be read. See [`Fields::new`] for `separator`.
    pub fn fields(&self, file: &str, separator: char) -> Fields {
        files::fields(&self.file(file), separator).unwrap_or_default()
    }

    /// The nearest PCI function above it, or above its `device` link.
    pub fn function(&self) -> Option<pci::Function> {
        [self.path.clone(), self.file("device")]
            .iter()
            .find_map(|path| pci::Function::nearest(&files::resolve(path).ok()?))
    }

    /// The name of the driver that is bound to its `device`, on any bus.
    pub fn driver(&self) -> Option<String> {
        Self::at(self.file("device")).bound_driver()
    }

    pub(crate) fn bound_driver(&self) -> Option<String> {
        // A capture often lacks the folder that the link leads to.
        let linked =
            || files::resolve(&self.file("driver")).ok()?.rsplit('/').next().map(Into::into);
        self.fields("uevent", '=').text("DRIVER").map(String::from).or_else(linked)
    }

    /// The path of its character device, as the kernel names it, if it has one.
    pub fn node(&self) -> Option<String> {
        match self.fields("uevent", '=').text("DEVNAME") {
            Some(name) => Some(format!("/dev/{name}")),
            // The kernel writes a slash in a node's name as `!`.
            None => self.text("dev").map(|_| format!("/dev/{}", self.name().replace('!', "/"))),
        }
    }

    /// The character devices that drivers have made for the hardware in this folder, like a GPU's
    /// `/dev/dri/card0`, `/dev/dri/renderD128` and `/dev/fb0`. A node that a plugin does not claim
    /// is open to every job.
    ///
    /// Clocks are left out: they give no use of the hardware, and time services keep them open.
    pub fn nodes_below(&self) -> Vec<String> {
        let classes = files::list("/sys/class").unwrap_or_default();
        // The kernel keeps a device's entries in folders that are named after their classes.
        let folders = files::list(&self.path).unwrap_or_default().into_iter().filter(|name| {
            classes.contains(name) && !["block", "iommu", "pps", "ptp"].contains(&name.as_str())
        });
        let entries = folders.flat_map(|name| Self::all_in(&self.file(&name)).unwrap_or_default());
        let mut nodes = Vec::from_iter(entries.filter_map(|entry| entry.node()));
        // DRM's `controlD64` is a link to `card0`.
        nodes.sort();
        nodes.dedup();
        nodes
    }

    /// Whether a monitor is connected to the GPU whose hardware is in this folder.
    pub fn drives_display(&self) -> bool {
        // A virtual machine's outputs and the firmware's framebuffer are always connected.
        let is_socket = |name: &str| {
            name.starts_with("card")
                && !["-Virtual-", "-Writeback-", "-Unknown-"].iter().any(|it| name.contains(it))
        };
        let cards = files::numbered(&self.file("drm"), "card").unwrap_or_default();
        let mut outputs = cards.iter().flat_map(|(_, card)| Self::all_in(card).unwrap_or_default());
        outputs.any(|it| is_socket(it.name()) && it.text("status").as_deref() == Some("connected"))
    }

    /// A device that owns this entry's node and sits at its PCI function.
    ///
    /// Its id is like `acme.com-card-0000:3b:00.0`. Replace that with a serial number if there is
    /// one, and if one function has several entries. Without a function it has the entry's name.
    pub fn device(&self, index: u32, resource: &str, class: &str) -> Device {
        let function = self.function();
        let place = function.as_ref().map_or(self.name(), |function| &function.address);
        let id = format!("{resource}-{place}").replace(['/', '!'], "-");
        let mut device = Device::new(id, index, resource, class);
        device.nodes.extend(self.node().map(|path| DeviceNode::new(path, Scope::Exclusive)));
        if let Some(function) = function {
            function.locate(&mut device);
        }
        device
    }
}
