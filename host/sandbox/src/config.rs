//! The operator's configuration of one plugin.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, de};

use crate::text::{is_variable_name, sanitised};
use crate::{Limits, LoadError, Manifest};

/// The operator's `[plugins.NAME]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct PluginConfig {
    /// Entries like `nvml`, `nodes:/dev/acme*`, or `nodes` for all that the manifest lists.
    pub grant: Vec<String>,
    pub limits: Limits,
    /// If there are any, the only digests that may run under this name.
    #[serde(deserialize_with = "digests")]
    pub sha256: Vec<String>,
    /// Whether a file may take the place of the bundled plugin of this name.
    pub replace_bundled: bool,
    /// Whether the plugin is kept from looking for devices, so that they are not managed.
    pub skip_discovery: bool,
    /// The plugin reads these itself.
    pub settings: toml::Table,
    /// Each key is the file name of an executable.
    pub programs: BTreeMap<String, ProgramConfig>,
}

/// One digest, or a list of them.
fn digests<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let listed = match toml::Value::deserialize(from)? {
        toml::Value::Array(listed) => listed,
        single => vec![single],
    };
    let digest = |value: toml::Value| match value.as_str() {
        Some(hex) if hex.len() == 64 && hex.bytes().all(|b| b.is_ascii_hexdigit()) => {
            Ok(hex.into())
        }
        _ => Err(de::Error::custom(format!("{value} is not 64 hex digits, as sha256sum prints"))),
    };
    listed.into_iter().map(digest).collect()
}

/// The operator's `[plugins.NAME.programs.EXECUTABLE]` table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProgramConfig {
    /// Where the program is on this machine, in place of the manifest's path.
    pub path: Option<PathBuf>,
    /// Its whole environment, apart from `PATH` and `LC_ALL`.
    pub environment: BTreeMap<String, String>,
    /// The folder for each `{file:NAME}` in its patterns.
    pub folders: BTreeMap<String, PathBuf>,
}

/// Rejects a misspelt name, which would otherwise be ignored.
pub(crate) fn check_programs(
    manifest: &Manifest,
    programs: &BTreeMap<String, ProgramConfig>,
) -> Result<(), LoadError> {
    for (executable, config) in programs {
        let patterns =
            || manifest.capabilities.run.values().filter(|p| p.executable() == executable);
        let is_used = |name: &String| patterns().any(|p| p.folders().any(|folder| folder == name));
        let mut paths = config.path.iter().chain(config.folders.values());
        let problem = if patterns().next().is_none() {
            "the manifest names no program with this file name".into()
        } else if let Some(path) = paths.find(|path| !path.is_absolute()) {
            format!("{path:?} must be an absolute path")
        } else if let Some(name) = config.folders.keys().find(|name| !is_used(name)) {
            format!("the manifest takes no file from a folder named {name:?}")
        } else if let Some(name) = config.environment.keys().find(|name| !is_variable_name(name)) {
            format!("{name:?} is not the name of a variable")
        } else {
            continue;
        };
        return Err(LoadError::ProgramConfig { key: program_key(manifest, executable), problem });
    }
    Ok(())
}

/// The name of a program's table in the configuration.
pub(crate) fn program_key(manifest: &Manifest, executable: &str) -> String {
    let quote = if executable.contains('.') { "\"" } else { "" };
    format!("plugins.{}.programs.{quote}{}{quote}", manifest.name, sanitised(executable))
}
