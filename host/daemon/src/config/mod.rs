//! The configuration file, and the flags that override it. `docs/configuration.md` has the keys.

mod scheduling;
mod tables;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hostler_api::paths::Defaults;
use hostler_linux::Fence;
use hostler_sandbox::PluginConfig;
use serde::Deserialize;

use crate::Error;
use crate::plugins::folder::Stamp;
use crate::premises::require_protected_file;
pub(crate) use scheduling::*;
pub(crate) use tables::*;

const MAX_FILE_SIZE: u64 = 1 << 20;

/// The daemon's flags.
#[derive(Debug, Default)]
pub struct Options {
    pub config: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub plugin_dir: Option<PathBuf>,
    pub socket: Option<PathBuf>,
    pub listen: Option<SocketAddr>,
    pub simulate: Option<OsString>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Config {
    state_dir: Option<PathBuf>,
    cache_dir: Option<PathBuf>,
    plugin_dir: Option<PathBuf>,
    socket: Option<PathBuf>,
    listen: Option<SocketAddr>,
    pub only_pinned_plugins: bool,
    pub admin_group: Option<String>,
    pub discovery: Discovery,
    pub devices: Devices,
    pub health: Health,
    pub nvml: Nvml,
    pub scheduling: Scheduling,
    pub leases: Leases,
    pub isolation: Isolation,
    pub fence: FenceConfig,
    pub plugins: BTreeMap<String, PluginConfig>,
}

/// The part of the configuration that a running daemon follows.
#[derive(Debug, PartialEq)]
pub(crate) struct PluginRules {
    pub only_pinned: bool,
    tables: BTreeMap<String, PluginConfig>,
}

impl PluginRules {
    pub fn of(&self, plugin: &str) -> PluginConfig {
        self.tables.get(plugin).cloned().unwrap_or_default()
    }
}

/// Where things are, once flags, file and defaults have had their say.
#[derive(Debug)]
pub struct Places {
    /// It need not exist.
    pub config: PathBuf,
    /// From before it was read.
    pub(crate) config_stamp: Option<Stamp>,
    pub listen: Option<SocketAddr>,
    pub state: PathBuf,
    pub cache: PathBuf,
    pub plugins: PathBuf,
    pub socket: PathBuf,
}

/// Where a daemon with these flags would keep things.
pub fn places(options: &Options) -> Result<Places, Error> {
    Config::load(options).map(|(_, places)| places)
}

/// The text of a configuration that the daemon would take. Empty if there is no such file.
pub fn checked_config(path: &Path) -> Result<String, Error> {
    let text = if path.exists() { text_of(path)? } else { String::new() };
    Config::parse(&text, path).map(|_| text)
}

fn text_of(path: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path).map_err(Error::file("read", path))?;
    file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes).map_err(Error::file("read", path))?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        let problem = "a configuration may have at most 1 MiB".into();
        return Err(Error::Config { path: path.into(), problem });
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

impl Config {
    pub fn load(options: &Options) -> Result<(Self, Places), Error> {
        let root = rustix::process::geteuid().is_root();
        let mut defaults = if root { Defaults::system() } else { Defaults::user() };
        if options.simulate.is_some() {
            defaults.state.as_mut_os_string().push("-simulated");
        }
        let usual = defaults.config.join("hostler.toml");
        let config_stamp = Stamp::of(options.config.as_ref().unwrap_or(&usual));
        let config = match &options.config {
            Some(path) => Self::read(path)?,
            None => Self::reread(&usual)?,
        };
        let choose = |flag: &Option<PathBuf>, key: &Option<PathBuf>, default: PathBuf| {
            let path = flag.clone().or(key.clone()).unwrap_or(default);
            std::path::absolute(&path).map_err(Error::file("use", &path))
        };
        let state = choose(&options.state_dir, &config.state_dir, defaults.state)?;
        let places = Places {
            config: choose(&options.config, &None, usual)?,
            config_stamp,
            listen: options.listen.or(config.listen),
            cache: choose(&None, &config.cache_dir, state.join("cache"))?,
            plugins: choose(
                &options.plugin_dir,
                &config.plugin_dir,
                defaults.config.join("plugins"),
            )?,
            socket: choose(&options.socket, &config.socket, defaults.socket)?,
            state,
        };
        Ok((config, places))
    }

    /// The file as it is now, for a running daemon. One that has gone lifts no pin.
    pub fn follow(path: &Path) -> Result<Self, Error> {
        require_protected_file(path).and_then(|_| Self::read(path))
    }

    /// No file is the same as an empty one.
    fn reread(path: &Path) -> Result<Self, Error> {
        if path.exists() { Self::read(path) } else { Ok(Self::default()) }
    }

    pub fn plugin_rules(&self) -> PluginRules {
        PluginRules { only_pinned: self.only_pinned_plugins, tables: self.plugins.clone() }
    }

    /// Whether it differs in more than a running daemon can follow.
    pub fn needs_restart(self, running: &Self) -> bool {
        let (plugins, only_pinned_plugins) = (running.plugins.clone(), running.only_pinned_plugins);
        Self { plugins, only_pinned_plugins, ..self } != *running
    }

    fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(&text_of(path)?, path)
    }

    fn parse(text: &str, path: &Path) -> Result<Self, Error> {
        let invalid = |problem: String| Error::Config { path: path.into(), problem };
        let mut config: Self =
            toml::from_str(text).map_err(|e| invalid(e.to_string().trim_end().into()))?;
        config.check().map_err(invalid)?;
        let path = std::path::absolute(path).map_err(Error::file("use", path))?;
        config.anchor(path.parent().unwrap_or(&path));
        Ok(config)
    }

    fn check(&self) -> Result<(), String> {
        if let Some(name) = self.fence.cgroups.iter().find(|name| !Fence::is_valid_name(name)) {
            return Err(format!(
                "fence.cgroups: {name:?} is not a cgroup below the root, like \"user.slice\""
            ));
        }
        if self.fence.mode != FenceMode::Off && self.fence.cgroups.is_empty() {
            return Err("fence.cgroups is empty, so the fence would stop nobody".into());
        }
        let day = Duration::from_secs(24 * 60 * 60);
        let least = Duration::from_millis(100);
        let durations = [
            ("discovery.interval", self.discovery.interval, least),
            ("health.interval", self.health.interval, Duration::from_millis(10)),
            ("leases.enter-within", self.leases.enter_within, least),
            ("leases.kill-after", self.leases.kill_after, Duration::ZERO),
        ];
        match durations.into_iter().find(|(_, value, least)| !(*least..=day).contains(value)) {
            Some((key, _, least)) => Err(format!("{key} must be between {least:?} and 1 day")),
            None => Ok(()),
        }
    }

    /// A relative path means the same wherever the daemon is started from.
    fn anchor(&mut self, folder: &Path) {
        // A library's bare name is for the loader to look up.
        let library = self.nvml.library.as_mut().filter(|path| path.components().count() > 1);
        let places =
            [&mut self.state_dir, &mut self.cache_dir, &mut self.plugin_dir, &mut self.socket];
        for path in places.into_iter().flatten().chain(library).chain([&mut self.discovery.root]) {
            *path = folder.join(&path);
        }
    }
}
