//! The configuration files, and the flags that override them.
//! `docs/reference/configuration.md` has the keys.

mod active;
mod drafts;
pub(crate) mod drop_ins;
mod files;
mod keys;
mod merge;
mod outline;
mod restart;
mod review;
mod source;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

pub(crate) use active::ActiveConfig;
pub use drafts::Drafts;
pub use files::{ConfigFiles, Place};
use hostler_api::paths::DefaultPaths;
use hostler_engine::settings::*;
use hostler_engine::stamp::Stamp;
use hostler_engine::{Error, InvalidSetting};
use hostler_sandbox::PluginConfig;
use hostler_sandbox::signing::TrustedKeys;
pub use review::{Review, review};
use serde::Deserialize;
pub(crate) use source::Source;

use crate::notify;

/// The daemon's flags.
#[derive(Debug, Default)]
pub struct Options {
    pub config: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub plugin_dir: Option<PathBuf>,
    pub socket: Option<PathBuf>,
    pub listen: Option<SocketAddr>,
    pub simulate: Option<OsString>,
    /// Whether the programs of a simulated folder may run.
    pub run_programs: bool,
    /// The daemon serves only the self-test, so it starts even without isolation.
    pub self_test: bool,
}

impl Options {
    pub(crate) fn simulated_node(&self) -> Result<Option<hostler_sim::Node>, Error> {
        let mut node = self.simulate.as_deref().map(hostler_sim::Node::parse).transpose()?;
        if self.run_programs {
            node.iter_mut().for_each(hostler_sim::Node::allow_programs);
        }
        Ok(node)
    }

    /// Whether a flag overrides this key of the file.
    pub(crate) fn overrides(&self, key: &str) -> bool {
        match key {
            "state-dir" => self.state_dir.is_some(),
            "plugin-dir" => self.plugin_dir.is_some(),
            "socket" => self.socket.is_some(),
            "listen" => self.listen.is_some(),
            _ => false,
        }
    }
}

/// A running daemon follows every key that `restart` does not list.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    state_dir: Option<PathBuf>,
    cache_dir: Option<PathBuf>,
    plugin_dir: Option<PathBuf>,
    socket: Option<PathBuf>,
    pub listen: Option<SocketAddr>,
    pub listen_names: Vec<String>,
    pub listen_details: bool,
    pub only_pinned_plugins: bool,
    pub trusted_keys: TrustedKeys,
    pub admin_group: Option<String>,
    pub discovery: Discovery,
    pub devices: Devices,
    pub health: Health,
    pub driver: Driver,
    pub nvml: Nvml,
    pub scheduling: Scheduling,
    queues: BTreeMap<String, QueueConfig>,
    pub preemption: Preemption,
    pub booking: Booking,
    pub sharing: Sharing,
    pub partitioning: Partitioning,
    pub labels: LabelTable,
    pub device_labels: BTreeMap<String, LabelTable>,
    pub bandwidth: Bandwidth,
    pub leases: Leases,
    pub history: History,
    pub idle: Idle,
    pub isolation: Isolation,
    pub fence: FenceConfig,
    pub kubernetes: Option<hostler_kubernetes::Config>,
    pub yarn: Option<hostler_yarn::Config>,
    pub slurm: Option<hostler_slurm::Config>,
    pub containers: Option<hostler_containers::Config>,
    pub plugins: BTreeMap<String, PluginConfig>,
    pub notify: notify::Targets,
}

/// Returns the paths that a daemon with these flags would use.
pub fn paths(options: &Options) -> Result<Paths, Error> {
    Config::load(options).map(|loaded| loaded.paths)
}

fn defaults() -> DefaultPaths {
    if rustix::process::geteuid().is_root() { DefaultPaths::system() } else { DefaultPaths::user() }
}

fn default_file(defaults: &DefaultPaths) -> PathBuf {
    defaults.config.join(drop_ins::MAIN_FILE)
}

/// A configuration as it was found at start.
pub struct Loaded {
    pub config: Config,
    pub paths: Paths,
    pub files: ConfigFiles,
    /// The files' stamp from before they were read.
    pub stamp: Option<Stamp>,
}

impl Config {
    pub fn load(options: &Options) -> Result<Loaded, Error> {
        let mut defaults = defaults();
        if options.simulate.is_some() {
            defaults.state.as_mut_os_string().push("-simulated");
        }
        let default_path = default_file(&defaults);
        let main = options.config.as_ref().unwrap_or(&default_path);
        let stamp = drop_ins::stamp(main);
        let files = ConfigFiles::read(Source::read_if_present(main)?)?;
        // A missing file that a flag names is a typo, unless drop-ins stand in for `hostler.toml`.
        let is_optional = main.ends_with(drop_ins::MAIN_FILE) && !files.drop_ins.is_empty();
        if options.config.is_some() && !is_optional {
            main.metadata().map_err(Error::file("read", main))?;
        }
        let config = files.parse()?;
        let choose = |flag: &Option<PathBuf>, key: &Option<PathBuf>, default: PathBuf| {
            let path = flag.clone().or(key.clone()).unwrap_or(default);
            std::path::absolute(&path).map_err(Error::file("use", &path))
        };
        let state = choose(&options.state_dir, &config.state_dir, defaults.state)?;
        let default_plugins = defaults.config.join("plugins");
        let paths = Paths {
            config: choose(&options.config, &None, default_path)?,

            cache: choose(&None, &config.cache_dir, state.join("cache"))?,
            plugins: choose(&options.plugin_dir, &config.plugin_dir, default_plugins)?,
            socket: choose(&options.socket, &config.socket, defaults.socket)?,
            state,
        };
        Ok(Loaded { config, paths, files, stamp })
    }

    /// Returns the engine's settings, including what it needs from the front ends' tables.
    pub fn settings(&self) -> Settings {
        let Self { kubernetes, yarn, slurm, containers, .. } = self;
        let pool = |manager, selection| Pool { manager, selection };
        let pools = vec![
            pool(hostler_kubernetes::MANAGER, kubernetes.as_ref().map(|it| it.selection())),
            pool(hostler_yarn::MANAGER, yarn.as_ref().map(|it| it.selection())),
            pool(hostler_slurm::MANAGER, slurm.as_ref().map(|it| it.selection())),
        ];
        let names = (kubernetes.iter().flat_map(|it| it.device_names()))
            .chain(yarn.iter().flat_map(|it| it.selection().names(hostler_yarn::MANAGER.name)))
            .chain(slurm.iter().flat_map(|it| it.device_names()))
            .chain(containers.iter().flat_map(|it| it.selection().names(hostler_containers::NAME)));
        let config = self.clone();
        Settings {
            pools,
            front_end_names: names.collect(),
            has_pods: kubernetes.is_some(),
            only_pinned_plugins: config.only_pinned_plugins,
            trusted_keys: config.trusted_keys,
            admin_group: config.admin_group,
            discovery: config.discovery,
            devices: config.devices,
            health: config.health,
            driver: config.driver,
            nvml: config.nvml,
            scheduling: config.scheduling,
            preemption: config.preemption,
            booking: config.booking,
            queues: config.queues,
            sharing: config.sharing,
            partitioning: config.partitioning,
            labels: config.labels,
            device_labels: config.device_labels,
            bandwidth: config.bandwidth,
            leases: config.leases,
            history: config.history,
            idle: config.idle,
            isolation: config.isolation,
            fence: config.fence,
            plugins: config.plugins,
        }
    }

    /// Runs the checks that do not depend on this machine.
    fn check(&self) -> Result<(), InvalidSetting> {
        self.kubernetes.iter().try_for_each(|it| it.check())?;
        self.yarn.iter().try_for_each(|it| it.check())?;
        self.slurm.iter().try_for_each(|it| it.check())?;
        self.settings().check()?;
        notify::check(&self.notify)?;
        self.check_listen_names()
    }

    /// Checks that this machine knows the users and groups. It may block.
    pub fn check_accounts(&self) -> Result<(), InvalidSetting> {
        self.settings().check_accounts()?;
        self.yarn.iter().try_for_each(|it| it.check_accounts())
    }

    fn check_listen_names(&self) -> Result<(), InvalidSetting> {
        let Some(name) = self.listen_names.iter().find(|name| name.contains([':', '/'])) else {
            return Ok(());
        };
        let problem = format!("{name:?} is more than a name; leave out the scheme and port");
        Err(InvalidSetting::at(&["listen-names"], problem).item(name))
    }

    /// Makes paths absolute, so that the working directory does not matter. `resolve` gets each
    /// path with its key.
    fn resolve_paths(
        &mut self,
        resolve: impl Fn(&[&str], &Path) -> PathBuf,
    ) -> Result<(), InvalidSetting> {
        // A library's bare name is for the loader to look up.
        let library = self.nvml.library.as_mut().filter(|path| path.components().count() > 1);
        let mut paths = vec![
            ("state-dir", self.state_dir.as_mut()),
            ("cache-dir", self.cache_dir.as_mut()),
            ("plugin-dir", self.plugin_dir.as_mut()),
            ("socket", self.socket.as_mut()),
            ("nvml.library", library),
            ("discovery.root", Some(&mut self.discovery.root)),
            ("driver.root", self.driver.root.as_mut()),
            ("driver.seen-at", self.driver.seen_at.as_mut()),
            ("containers.spec-dir", self.containers.as_mut().map(|it| &mut it.spec_dir)),
            ("yarn.spec-dir", self.yarn.as_mut().map(|it| &mut it.spec_dir)),
        ];
        if let Some(kubernetes) = &mut self.kubernetes {
            let hostler_kubernetes::Config {
                kubeconfig, kubelet_dir, spec_dir, labels_file, ..
            } = kubernetes;
            paths.push(("kubernetes.kubeconfig", kubeconfig.as_mut()));
            paths.push(("kubernetes.kubelet-dir", Some(kubelet_dir)));
            paths.push(("kubernetes.spec-dir", Some(spec_dir)));
            paths.push(("kubernetes.labels-file", Some(labels_file)));
        }
        if let Some(hostler_slurm::Config { conf_dir, bin_dir, .. }) = &mut self.slurm {
            paths.extend([("slurm.conf-dir", Some(conf_dir)), ("slurm.bin-dir", Some(bin_dir))]);
        }
        let paths = paths.into_iter().map(|(key, path)| (Vec::from_iter(key.split('.')), path));
        let of_targets = self.notify.iter_mut().flat_map(|(name, target)| {
            [("program", target.program.as_mut()), ("url-file", target.url_file.as_mut())]
                .map(|(key, path)| (vec!["notify", name, key], path))
        });
        for (key, path) in paths.chain(of_targets).filter_map(|(key, path)| Some((key, path?))) {
            let problem = match path.as_os_str().as_encoded_bytes() {
                [] => "it is empty",
                [b'~', ..] => "only a shell knows ~; write the whole path",
                _ => {
                    *path = resolve(&key, path);
                    continue;
                }
            };
            return Err(InvalidSetting::at(&key, problem));
        }
        Ok(())
    }
}
