//! The table `[yarn]`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use hostler_core::Device;
use hostler_engine::InvalidSetting;
use hostler_engine::settings::{Selection, known_users, names, some_names, users, within};
use serde::Deserialize;

/// YARN's own types, each with the class that it stands for.
const BUILT_IN: [(&str, &str); 2] = [("yarn.io/gpu", "gpu"), (Config::FPGA, "fpga")];

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    #[serde(deserialize_with = "some_names")]
    pub devices: Option<Vec<String>>,
    #[serde(deserialize_with = "names")]
    pub exclude: Vec<String>,
    #[serde(deserialize_with = "users")]
    pub users: Vec<String>,
    pub types: BTreeMap<String, String>,
    #[serde(with = "hostler_core::duration")]
    pub wait: Duration,
    pub docker: bool,
    pub spec_dir: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: None,
            exclude: Vec::new(),
            users: Vec::new(),
            types: BTreeMap::new(),
            wait: Duration::from_secs(120),
            docker: false,
            spec_dir: "/var/run/cdi".into(),
        }
    }
}

impl Config {
    pub const FPGA: &str = "yarn.io/fpga";

    pub fn selection(&self) -> Selection {
        Selection { devices: self.devices.clone(), exclude: self.exclude.clone() }
    }

    /// It may block.
    pub fn check_accounts(&self) -> Result<(), InvalidSetting> {
        known_users(&["yarn", "users"], &self.users)
    }

    pub fn check(&self) -> Result<(), InvalidSetting> {
        let (least, most) = (Duration::from_millis(100), Duration::from_secs(24 * 60 * 60));
        within(&["yarn", "wait"], self.wait, least, most)?;
        let devices = self.devices.iter().flatten().map(|name| ("devices", name));
        for (key, name) in devices.chain(self.exclude.iter().map(|name| ("exclude", name))) {
            if let Some(problem) = yarn_list_problem(name).or_else(|| yarn_type_problem(name)) {
                return Err(InvalidSetting::at(&["yarn", key], problem).item(name));
            }
        }
        self.types.iter().try_for_each(|(kind, target)| {
            let empty = target.is_empty().then(|| "it must name a class or a resource".into());
            let problem = empty.or_else(|| yarn_type_problem(target));
            problem.map_or(Ok(()), |it| Err(InvalidSetting::at(&["yarn", "types", kind], it)))
        })
    }

    /// The class or resource that one of YARN's resource types stands for.
    pub fn target<'a>(&'a self, kind: &'a str) -> &'a str {
        let built_in = || BUILT_IN.iter().find(|(name, _)| *name == kind).map(|(_, class)| *class);
        self.types.get(kind).map(String::as_str).or_else(built_in).unwrap_or(kind)
    }

    /// The one type that a device counts for, so that it is not offered twice. A class takes
    /// precedence, since a request for it may get any of its devices.
    pub fn type_of<'a>(&self, device: &Device, types: &[&'a str]) -> Option<&'a str> {
        let meant = |key: &str| types.iter().copied().find(|kind| self.target(kind) == key);
        meant(&device.class).or_else(|| meant(&device.resource))
    }
}

/// What is wrong with a name that was copied from `allowed-gpu-devices`. It would match no device.
fn yarn_list_problem(name: &str) -> Option<String> {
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

fn yarn_type_problem(name: &str) -> Option<String> {
    let (_, class) = BUILT_IN.iter().find(|(kind, _)| *kind == name)?;
    Some(format!("{name:?} is YARN's name for the class {class:?}; write that"))
}
