//! Text with one key and its value on each line.

use std::str::FromStr;

/// The lines of a file like `uevent`, or of a program's output. Other lines are passed over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fields(Vec<(String, String)>);

impl Fields {
    /// A line is split at its first `separator`, as in `PCI_SLOT_NAME=0000:3b:00.0` or `ue: 0`.
    /// With `' '` it is split at its last white space, because the kernel's counters have names
    /// like `Bad TLP`.
    pub fn new(text: &str, separator: char) -> Self {
        let fields = text.lines().map(str::trim_ascii).filter_map(|line| match separator {
            ' ' => line.rsplit_once([' ', '\t']),
            _ => line.split_once(separator),
        });
        Self(
            fields
                .map(|(key, value)| (key.trim_ascii().into(), value.trim_ascii().into()))
                .collect(),
        )
    }

    /// The first value of a key.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.iter().find(|(name, _)| *name == key).map(|(_, value)| value)
    }

    /// A garbled value counts as absent.
    pub fn parse<T: FromStr>(&self, key: &str) -> Option<T> {
        self.text(key)?.parse().ok()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}
