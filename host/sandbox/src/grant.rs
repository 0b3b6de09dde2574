//! What a plugin may touch. Every rule here is an allow-list.

use crate::text::{is_below, is_plain_name, is_plain_path};
use crate::{Capabilities, Ioctl, LoadError, Manifest, Pattern, Writable};

/// What any plugin that looks at hardware may read.
const READABLE: [&str; 6] =
    ["/sys/class", "/sys/bus", "/sys/devices", "/sys/module", "/proc/devices", "/proc/driver"];

/// The beginnings of the PCI classes whose nodes any plugin may claim: network, display,
/// co-processor, InfiniBand, accelerator and unassigned. Disks, USB and bridges are not among them.
const ACCELERATOR_CLASSES: [&str; 6] = ["0x02", "0x03", "0x0b40", "0x0c06", "0x12", "0xff"];

/// The default grant, and what the manifest asked for beyond it and was given.
#[derive(Debug)]
pub(crate) struct Grant(Capabilities);

impl Capabilities {
    /// The requests that `granted` does not cover. An entry is one request, or a bare key for all of
    /// that kind. A program may also be granted by its name in the manifest, or by its path.
    pub fn ungranted(&self, granted: &[String]) -> Vec<String> {
        let covered = |request: &String| {
            granted.iter().any(|entry| entry == request || entry == key_of(request))
        };
        let is_named = |name: &str| granted.iter().any(|e| e.strip_prefix("run:") == Some(name));
        let mut unnamed = self.clone();
        unnamed.run.retain(|name, pattern| !is_named(name) && !is_named(pattern.path()));
        let mut missing = unnamed.requests();
        missing.retain(|request| !covered(request));
        missing
    }
}

impl Grant {
    pub fn bundled(manifest: &Manifest) -> Self {
        Self(manifest.capabilities.clone())
    }

    pub fn from_operator(manifest: &Manifest, granted: &[String]) -> Result<Self, LoadError> {
        let missing = manifest.capabilities.ungranted(granted);
        if missing.is_empty() {
            return Ok(Self(manifest.capabilities.clone()));
        }
        // Operators paste this list, and a bare `run` would let a later version run any program.
        let mut grant = [granted, &missing].concat();
        grant.dedup();
        Err(LoadError::NotGranted { name: manifest.name.clone(), missing, grant })
    }

    /// Rejects a misspelt entry, which would otherwise be ignored.
    pub fn check_entries(manifest: &Manifest, granted: &[String]) -> Result<(), LoadError> {
        let keys = manifest.capabilities.lists().map(|(key, _)| key);
        let is_key = |key: &str| ["run", "write", "ioctl"].contains(&key) || keys.contains(&key);
        let is_known =
            |entry: &str| ["nvml", "mig", "judge"].contains(&entry) || is_key(key_of(entry));
        match granted.iter().find(|entry| !is_known(entry)) {
            Some(entry) => {
                Err(LoadError::UnknownGrant { name: manifest.name.clone(), entry: entry.clone() })
            }
            None => Ok(()),
        }
    }

    pub fn nvml(&self) -> bool {
        self.0.nvml
    }

    pub fn mig(&self) -> bool {
        self.0.mig
    }

    pub fn runs(&self, name: &str) -> Option<&Pattern> {
        self.0.run.get(name)
    }

    pub fn writes(&self, name: &str) -> Option<&Writable> {
        self.0.write.get(name)
    }

    pub fn ioctl(&self, name: &str) -> Option<&Ioctl> {
        self.0.ioctl.get(name)
    }

    pub fn reads(&self, path: &str) -> bool {
        let name = path.rsplit('/').next().unwrap_or_default();
        // Reading these reaches the device itself, and can hang it.
        let touches_device = is_below(path, "/sys")
            && (matches!(name, "config" | "rom" | "vpd") || name.starts_with("resource"));
        let mut folders = READABLE.into_iter().chain(self.0.read.iter().map(String::as_str));
        // Each read of `hot_add` in there makes a block device.
        let has_side_effect = is_below(path, "/sys/class/zram-control");
        let is_named = self.0.read.iter().any(|entry| matches(entry, path));
        !touches_device
            && !has_side_effect
            && (is_named || folders.any(|folder| is_below(path, folder)))
    }

    /// Whether a path may be read even if only root could. An entry covers the very path that was
    /// `asked` for, or all that is `found` below it: links below a folder lead all over sysfs.
    pub fn reads_as_root(&self, asked: &str, found: &str) -> bool {
        self.0.read.iter().any(|entry| matches(entry, asked) || is_below(found, entry))
            || self.searches(found).is_some()
            || self.names_node(asked)
    }

    /// The texts that a file may be searched for, if it is a device's vital product data. The rest
    /// of that data stays hidden, since it holds serial numbers.
    pub fn searches(&self, path: &str) -> Option<&[String]> {
        let folder = path.strip_suffix("/vpd")?;
        let is_granted = !self.0.vpd.is_empty() && is_below(folder, "/sys") && self.reads(folder);
        is_granted.then_some(&self.0.vpd)
    }

    /// Whether a node may be claimed although sysfs does not tie it to the device.
    pub fn names_node(&self, path: &str) -> bool {
        self.0.nodes.iter().any(|pattern| matches(pattern, path))
    }

    /// Whether a variable may be set to more than a plain value, whatever its name.
    pub fn names_variable(&self, name: &str) -> bool {
        self.0.variables.iter().any(|pattern| matches(pattern, name))
    }

    /// The granted file or folder that a path is, or is in.
    pub fn mount_of(&self, path: &str) -> Option<&str> {
        let mut granted = self.0.mounts.iter().map(String::as_str);
        granted.find(|folder| is_plain_path(path) && is_below(path, folder))
    }

    pub fn names_driver_file(&self, name: &str) -> bool {
        is_plain_name(name) && self.0.driver_files.iter().any(|pattern| matches(pattern, name))
    }
}

fn key_of(entry: &str) -> &str {
    entry.split_once(':').map_or(entry, |(key, _)| key)
}

/// `class` is as sysfs writes it: `0x030200`.
pub(crate) fn is_accelerator(class: &str) -> bool {
    ACCELERATOR_CLASSES.iter().any(|start| class.starts_with(start))
}

/// Whether any plugin may set a variable of this name to a plain value.
pub(crate) fn selects_devices(name: &str) -> bool {
    name.contains("_VISIBLE_")
}

pub(crate) fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, end)) = pattern.split_once('*') else { return pattern == text };
    let middle = text.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    middle.is_some_and(|middle| !middle.contains('/'))
}
