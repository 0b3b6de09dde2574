//! The tables about the node's devices, leases and isolation.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use hostler_core::{FenceMode, ResetRules};
use hostler_linux::Feature;
use serde::{Deserialize, Deserializer, Serialize, de};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Discovery {
    pub root: PathBuf,
    #[serde(with = "hostler_core::duration")]
    pub interval: Duration,
}

impl Default for Discovery {
    fn default() -> Self {
        Self { root: "/".into(), interval: Duration::from_secs(30) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Devices {
    #[serde(deserialize_with = "some_names")]
    pub allow: Option<Vec<String>>,
    #[serde(deserialize_with = "names")]
    pub exclude: Vec<String>,
}

pub fn names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    words(from, "device's id, index or PCI address")
}

pub fn users<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    words(from, "user's name or uid")
}

/// Reads a list of strings, in which a number needs no quotes.
fn words<'de, D: Deserializer<'de>>(from: D, kind: &str) -> Result<Vec<String>, D::Error> {
    let word = |value: toml::Value| match value {
        toml::Value::String(word) => Ok(word),
        toml::Value::Integer(number) => Ok(number.to_string()),
        other => Err(de::Error::custom(format!("{other} is no {kind}"))),
    };
    Vec::<toml::Value>::deserialize(from)?.into_iter().map(word).collect()
}

pub fn some_names<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
    #[derive(Deserialize)]
    struct Names(#[serde(deserialize_with = "names")] Vec<String>);
    Ok(Option::<Names>::deserialize(from)?.map(|names| names.0))
}

pub(super) fn some_users<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<Vec<String>>, D::Error> {
    #[derive(Deserialize)]
    struct Users(#[serde(deserialize_with = "users")] Vec<String>);
    Ok(Option::<Users>::deserialize(from)?.map(|users| users.0))
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Health {
    #[serde(with = "hostler_core::duration")]
    pub interval: Duration,
    pub clean_checks: NonZeroU32,
    pub evict: bool,
    pub auto_reset: bool,
    #[serde(with = "hostler_core::duration")]
    pub reset_backoff: Duration,
    pub reset_limit: NonZeroU32,
}

impl Health {
    pub fn reset_rules(&self) -> ResetRules {
        ResetRules {
            settle: self.interval,
            backoff: self.reset_backoff,
            limit: self.reset_limit.get(),
        }
    }
}

impl Default for Health {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(5),
            clean_checks: NonZeroU32::MIN.saturating_add(2),
            evict: false,
            auto_reset: false,
            reset_backoff: Duration::from_secs(60),
            reset_limit: NonZeroU32::MIN.saturating_add(2),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Nvml {
    pub library: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Leases {
    #[serde(with = "hostler_core::duration")]
    pub enter_within: Duration,
    #[serde(with = "hostler_core::duration")]
    pub kill_after: Duration,
    pub per_user: usize,
}

impl Default for Leases {
    fn default() -> Self {
        Self {
            enter_within: Duration::from_secs(60),
            kill_after: Duration::from_secs(5),
            per_user: 1000,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Isolation {
    pub mode: IsolationMode,
    pub disable: Vec<Feature>,
    pub system_services: Vec<String>,
}

impl Default for Isolation {
    fn default() -> Self {
        let services = hostler_linux::nvml::DRIVER_SERVICES.iter().map(|&name| name.into());
        Self { mode: IsolationMode::Auto, disable: Vec::new(), system_services: services.collect() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum IsolationMode {
    Auto,
    CgroupV2,
    CgroupV1,
    Advisory,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct FenceConfig {
    /// The default is `leased`, where the machine supports it.
    pub mode: Option<FenceMode>,
    pub cgroups: Vec<String>,
    #[serde(deserialize_with = "users")]
    pub exempt_users: Vec<String>,
}

impl Default for FenceConfig {
    fn default() -> Self {
        Self { mode: None, cgroups: vec!["user.slice".into()], exempt_users: Vec::new() }
    }
}

impl FenceConfig {
    /// Whether the operator has asked for a fence, so that going without one is an error.
    pub fn is_required(&self) -> bool {
        self.mode.is_some_and(|mode| mode != FenceMode::Off)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct History {
    #[serde(with = "hostler_core::duration")]
    pub keep: Duration,
}

impl Default for History {
    fn default() -> Self {
        Self { keep: Duration::from_secs(400 * 24 * 60 * 60) }
    }
}
