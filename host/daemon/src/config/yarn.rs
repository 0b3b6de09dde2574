//! The table `[yarn]`.

use std::collections::BTreeMap;
use std::time::Duration;

use hostler_core::Device;
use serde::Deserialize;

use super::Mistake;
use super::checks::within;
use super::tables::{names, some_names, users};

/// YARN's own types, each with the class that it stands for.
const BUILT_IN: [(&str, &str); 2] = [("yarn.io/gpu", "gpu"), (Yarn::FPGA, "fpga")];

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Yarn {
    #[serde(deserialize_with = "some_names")]
    pub devices: Option<Vec<String>>,
    #[serde(deserialize_with = "names")]
    pub exclude: Vec<String>,
    #[serde(deserialize_with = "users")]
    pub users: Vec<String>,
    pub types: BTreeMap<String, String>,
    #[serde(with = "hostler_core::duration")]
    pub wait: Duration,
}

impl Default for Yarn {
    fn default() -> Self {
        let (devices, exclude, users, types) = Default::default();
        Self { devices, exclude, users, types, wait: Duration::from_secs(120) }
    }
}

impl Yarn {
    pub const FPGA: &str = "yarn.io/fpga";

    pub(super) fn check(&self) -> Result<(), Mistake> {
        let (least, most) = (Duration::from_millis(100), Duration::from_secs(24 * 60 * 60));
        within(&["yarn", "wait"], self.wait, least, most)?;
        let devices = self.devices.iter().flatten().map(|name| ("devices", name));
        for (key, name) in devices.chain(self.exclude.iter().map(|name| ("exclude", name))) {
            if let Some(problem) = yarns_list(name).or_else(|| yarns_type(name)) {
                return Err(Mistake::at(&["yarn", key], problem).item(name));
            }
        }
        self.types.iter().try_for_each(|(kind, meaning)| {
            let empty = meaning.is_empty().then(|| "it must name a class or a resource".into());
            let problem = empty.or_else(|| yarns_type(meaning));
            problem.map_or(Ok(()), |it| Err(Mistake::at(&["yarn", "types", kind], it)))
        })
    }

    /// The class or resource that one of YARN's resource types stands for.
    pub fn meaning<'a>(&'a self, kind: &'a str) -> &'a str {
        let built_in = || BUILT_IN.iter().find(|(name, _)| *name == kind).map(|(_, class)| *class);
        self.types.get(kind).map(String::as_str).or_else(built_in).unwrap_or(kind)
    }

    /// The one type that a device counts for. Counted twice, it would be promised twice. A class
    /// goes first, since a request for that may get any of its devices.
    pub fn type_of<'a>(&self, device: &Device, types: &[&'a str]) -> Option<&'a str> {
        let meant = |key: &str| types.iter().copied().find(|kind| self.meaning(kind) == key);
        meant(&device.class).or_else(|| meant(&device.resource))
    }
}

/// What is wrong with a name that was copied from `allowed-gpu-devices`. It would match no device.
fn yarns_list(name: &str) -> Option<String> {
    if name == "auto" {
        return Some("for YARN's \"auto\", leave this key out".into());
    }
    let number = |text: &str| text.trim().parse::<u32>().ok();
    let index = |item: &str| match item.split_once(':') {
        Some((index, minor)) => number(minor).and(number(index)),
        None => number(item),
    };
    let indexes: Vec<u32> = name.split(',').map(index).collect::<Option<_>>()?;
    let problem = format!("{name:?} is YARN's spelling; list each GPU's index, as in {indexes:?}");
    name.contains([',', ':']).then_some(problem)
}

fn yarns_type(name: &str) -> Option<String> {
    let (_, class) = BUILT_IN.iter().find(|(kind, _)| *kind == name)?;
    Some(format!("{name:?} is YARN's name for the class {class:?}; write that"))
}
