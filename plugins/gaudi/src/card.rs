//! Where the driver keeps a card's files, and what its `status` means.

use hostler_sdk::sysfs::{self, Entry};
use hostler_sdk::{Device, Result, files, pci};

use crate::VENDOR;

/// How a generation of the driver names its cards.
pub struct Layout {
    pub class: &'static str,
    prefix: &'static str,
    node_folder: &'static str,
}

const ACCEL: Layout = Layout { class: "accel", prefix: "accel", node_folder: "/dev/accel" };
/// From before the driver joined the `accel` class.
const OWN_CLASS: Layout = Layout { class: "habanalabs", prefix: "hl", node_folder: "/dev" };

impl Layout {
    pub fn of(device: &Device) -> &'static Self {
        let is_old = device.nodes.first().is_some_and(|node| node.path.starts_with("/dev/hl"));
        if is_old { &OWN_CLASS } else { &ACCEL }
    }

    /// Like `accel3`.
    pub fn name(&self, index: u32) -> String {
        format!("{}{index}", self.prefix)
    }
}

pub struct Card {
    pub index: u32,
    pub entry: Entry,
    /// The folder with `status`. In the `accel` class it is the entry's `device`, which Linux's
    /// driver links to the PCI function, and which can be a plain folder with Intel's own builds.
    pub files: Entry,
    layout: &'static Layout,
}

#[derive(PartialEq)]
pub enum Status {
    Operational,
    /// The routine reset of its engines, each time that a process closes it.
    Releasing,
    Resetting,
    Starting,
    /// A job hung, and the driver is set not to reset the card.
    NeedsReset,
    /// A reset failed, or the card never started.
    Disabled,
    Other(String),
}

impl Card {
    pub fn all() -> Result<Vec<Self>> {
        let mut cards = Vec::new();
        for layout in [&ACCEL, &OWN_CLASS] {
            let entries = sysfs::numbered(layout.class, layout.prefix)?.into_iter();
            cards.extend(entries.map(|(index, entry)| Self::new(index, entry, layout)));
        }
        // Other vendors' cards share the class.
        cards.retain(|card| match card.function().and_then(|function| function.vendor()) {
            Some(vendor) => vendor == VENDOR,
            None => card.files.text("hard_reset_cnt").is_some(),
        });
        Ok(cards)
    }

    /// `None` if the driver no longer lists it.
    pub fn of(device: &Device) -> Option<Self> {
        let layout = Layout::of(device);
        let entry = Entry::at(format!("/sys/class/{}/{}", layout.class, layout.name(device.index)));
        files::resolve(&entry.path).ok()?;
        let card = Self::new(device.index, entry, layout);
        // A driver that is loaded again may give the number to another card.
        card.function().is_none_or(|function| Some(function) == device.function()).then_some(card)
    }

    fn new(index: u32, entry: Entry, layout: &'static Layout) -> Self {
        let folder =
            if layout.class == ACCEL.class { entry.file("device") } else { entry.path.clone() };
        Self { index, entry, files: Entry::at(folder), layout }
    }

    pub fn function(&self) -> Option<pci::Function> {
        self.entry.function().or_else(|| pci::Function::nearest(&self.files.line("pci_addr")?))
    }

    /// The node for computing, and the one for monitors.
    pub fn nodes(&self) -> [String; 2] {
        let Layout { prefix, node_folder, .. } = self.layout;
        ["", "_controlD"].map(|kind| format!("{node_folder}/{prefix}{kind}{}", self.index))
    }

    /// The name, in the manifest, of the write to its `hard_reset`.
    pub fn reset_action(&self) -> &'static str {
        if self.files == self.entry {
            "reset-in-entry"
        } else if self.function().is_some_and(|function| function.has("hard_reset")) {
            "reset"
        } else {
            "reset-below-entry"
        }
    }

    pub fn status(&self) -> Result<Status> {
        let path = self.files.file("status");
        let text = files::text(&path)?.to_ascii_lowercase();
        Ok(match text.as_str() {
            "operational" => Status::Operational,
            "in reset after device release" => Status::Releasing,
            "in reset" => Status::Resetting,
            "in device creation" => Status::Starting,
            "needs reset" => Status::NeedsReset,
            "disabled" | "malfunction" => Status::Disabled,
            _ => match self.files.line("status") {
                Some(other) => Status::Other(other),
                None => return Err(format!("{path} holds no status")),
            },
        })
    }

    /// How many hard resets have ended, whether or not they worked.
    pub fn hard_resets(&self) -> Option<u64> {
        self.files.parse("hard_reset_cnt")
    }

    /// Only a failed reset, which is counted, disables a card that once worked.
    pub fn never_started(&self) -> bool {
        self.status() == Ok(Status::Disabled) && self.hard_resets() == Some(0)
    }
}
