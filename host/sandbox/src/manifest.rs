//! What a plugin says about itself. It writes this itself, so a manifest is only a request.

use std::collections::BTreeMap;
use std::ops::Range;

use hostler_core::{excerpt, is_option_name};
use serde::{Deserialize, Serialize};

use crate::LoadError;
use crate::actions::{Ioctl, Writable};
use crate::pattern::Pattern;
use crate::text::{is_below, is_name, is_plain_name, is_plain_path, is_variable_name, sanitised};

const MAX_BYTES: usize = 16 << 10;
const MAX_REQUESTS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub name: String,
    pub version: String,
    #[serde(default)]
    pub description: String,
    /// If there are any, it is not run unless one of these paths exists, or it is configured.
    /// One `*` in a path's last name stands for any part of that name.
    #[serde(default)]
    pub hardware: Vec<String>,
    /// The options of a request that it reads. Without this key it may read any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub options: Option<Vec<String>>,
    #[serde(default)]
    pub capabilities: Capabilities,
}

/// What a plugin asks for beyond the default grant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Capabilities {
    pub nvml: bool,
    /// To split NVIDIA GPUs, and join them again.
    pub mig: bool,
    /// To be asked about the health of other plugins' devices.
    pub judge: bool,
    /// Files and folders under `/sys` and `/proc`, even if only root can read them.
    pub read: Vec<String>,
    /// Device nodes. One `*` stands for any part of a name.
    pub nodes: Vec<String>,
    /// Variables for jobs. One `*` stands for any part of a name.
    pub variables: Vec<String>,
    /// Files and folders for jobs in containers.
    pub mounts: Vec<String>,
    /// Libraries, programs and firmware for jobs in containers. One `*` stands for any part of a name.
    pub driver_files: Vec<String>,
    /// To be handed the kernel's log lines that contain one of these texts, whatever they name.
    pub kernel_log: Vec<String>,
    /// To learn which of these texts a PCI function's vital product data contains.
    pub vpd: Vec<String>,
    /// Vendor programs, by the name that the plugin runs each by.
    pub run: BTreeMap<String, Pattern>,
    /// Sysfs attributes of a step's devices, by the name that the plugin writes to each by.
    pub write: BTreeMap<String, Writable>,
    /// Ioctls on the nodes of a step's devices, by the name that the plugin makes each by.
    pub ioctl: BTreeMap<String, Ioctl>,
}

impl Manifest {
    pub(crate) fn parse(section: &[u8]) -> Result<Self, LoadError> {
        if section.len() > MAX_BYTES {
            return Err(LoadError::Manifest(format!("it is over {} KiB", MAX_BYTES >> 10)));
        }
        if crate::too_deep_at(&String::from_utf8_lossy(section)).is_some() {
            return Err(LoadError::Manifest("it is nested too deeply".into()));
        }
        let manifest: Self = toml::from_slice(section).map_err(|error| {
            let place = error.span().and_then(|span| place_of(section, span)).unwrap_or_default();
            LoadError::Manifest(sanitised(error.message()) + &place)
        })?;
        manifest.check().map_err(|problem| LoadError::Manifest(sanitised(&problem)))?;
        Ok(manifest)
    }

    fn check(&self) -> Result<(), String> {
        let Self { name, version, description, hardware, options, capabilities } = self;
        if !is_name(name) {
            return Err(format!("name {name:?} must be 1 to 64 small letters, digits, - and _"));
        }
        let in_version = |b: u8| b.is_ascii_alphanumeric() || b".-+".contains(&b);
        if !(1..=64).contains(&version.len()) || !version.bytes().all(in_version) {
            return Err(format!("version {version:?} must be like 1.2.0"));
        }
        if sanitised(description) != *description {
            return Err("description must be one short line".into());
        }
        let known = |path: &str| {
            is_plain_path(path) && ["/sys", "/proc", "/dev"].iter().any(|tree| is_below(path, tree))
        };
        if let Some(path) = hardware.iter().find(|it| !known(it) && pci_vendor(it).is_none()) {
            return Err(format!(
                "{path:?} in hardware must be a path under /sys, /proc or /dev, or like pci:1da3"
            ));
        }
        if let Some(option) = options.iter().flatten().find(|name| !is_option_name(name)) {
            return Err(format!("{option:?} in options must be 1 to 64 letters, digits, - and _"));
        }
        capabilities.check()
    }
}

impl Capabilities {
    /// The capabilities that take a list, by their key.
    pub(crate) fn lists(&self) -> [(&'static str, &[String]); 7] {
        [
            ("read", &self.read),
            ("nodes", &self.nodes),
            ("variables", &self.variables),
            ("mounts", &self.mounts),
            ("driver-files", &self.driver_files),
            ("kernel-log", &self.kernel_log),
            ("vpd", &self.vpd),
        ]
    }

    /// Whether it asks for a line of the kernel's log that need not name any of its devices.
    pub fn asks_for_line(&self, line: &str) -> bool {
        self.kernel_log.iter().any(|text| line.contains(text))
    }

    /// Each request, spelt as an entry of the operator's `grant`.
    pub fn requests(&self) -> Vec<String> {
        let listed = self
            .lists()
            .into_iter()
            .flat_map(|(key, items)| items.iter().map(move |item| format!("{key}:{item}")));
        let commands = self.run.values().map(|pattern| format!("run:{pattern}"));
        let writes = self.write.values().map(|attribute| format!("write:{attribute}"));
        let ioctls = self.ioctl.values().map(|ioctl| format!("ioctl:{ioctl}"));
        let commands = commands.chain(writes).chain(ioctls);
        let flags = [("nvml", self.nvml), ("mig", self.mig), ("judge", self.judge)];
        let flags = flags.into_iter().filter(|(_, asked)| *asked);
        flags.map(|(key, _)| key.to_owned()).chain(listed).chain(commands).collect()
    }

    fn check(&self) -> Result<(), String> {
        if self.requests().len() > MAX_REQUESTS {
            return Err(format!("it asks for more than {MAX_REQUESTS} things"));
        }
        for (key, names) in [
            ("run", Vec::from_iter(self.run.keys().cloned())),
            ("write", Vec::from_iter(self.write.keys().cloned())),
            ("ioctl", Vec::from_iter(self.ioctl.keys().cloned())),
        ] {
            each(key, &names, "small letters, digits, - and _", is_name)?;
        }
        self.ioctl.values().try_for_each(Ioctl::check)?;
        let stars = |item: &str| item.matches('*').count();
        let path = |item: &str| is_plain_path(item) && stars(item) == 0;
        each("read", &self.read, "a path under /sys or /proc with at most one *", |item| {
            let is_known = is_below(item, "/sys") || is_below(item, "/proc");
            is_plain_path(item) && stars(item) <= 1 && is_known
        })?;
        each("nodes", &self.nodes, "a path under /dev with at most one *", |item| {
            is_plain_path(item) && item.starts_with("/dev/") && stars(item) <= 1
        })?;
        each("variables", &self.variables, "a name with at most one *, not HOSTLER_…", |item| {
            is_variable_name(&item.replacen('*', "X", 1)) && !item.starts_with("HOSTLER_")
        })?;
        each("driver-files", &self.driver_files, "a file's name with at most one *", |item| {
            is_plain_name(item) && stars(item) <= 1
        })?;
        for (key, texts) in [("kernel-log", &self.kernel_log), ("vpd", &self.vpd)] {
            each(key, texts, "4 to 128 printable ASCII characters", |item| {
                (4..=128).contains(&item.len()) && item.bytes().all(|b| matches!(b, b' '..=b'~'))
            })?;
        }
        each("mounts", &self.mounts, "an absolute path", path)
    }
}

/// The vendor's number in an entry of `hardware` like `pci:1da3`.
pub(crate) fn pci_vendor(entry: &str) -> Option<&str> {
    let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    entry.strip_prefix("pci:").filter(|number| number.len() == 4 && number.bytes().all(is_digit))
}

/// The line is quoted too, because a manifest within a source file does not start at its line 1.
fn place_of(section: &[u8], span: Range<usize>) -> Option<String> {
    // A key that is missing at the top has no line.
    if span.end == 0 || section.get(span.clone())?.contains(&b'\n') {
        return None;
    }
    let before = section[..span.start].iter().filter(|&&byte| byte == b'\n').count();
    let line = String::from_utf8_lossy(section.split(|&byte| byte == b'\n').nth(before)?);
    Some(format!(" (line {}: {})", before + 1, excerpt(line.trim(), 100)))
}

fn each(key: &str, items: &[String], rule: &str, ok: impl Fn(&str) -> bool) -> Result<(), String> {
    match items.iter().find(|item| !ok(item)) {
        Some(item) => Err(format!("{item:?} in capabilities.{key} must be {rule}")),
        None => Ok(()),
    }
}
