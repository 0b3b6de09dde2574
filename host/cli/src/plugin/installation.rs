//! The plugin folder, the configuration and the daemon that `install`, `rollback` and `remove` act on.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::bail;
use clap::Args;
use hostler_api::{Client, Plugin, PluginState, Status};
use hostler_daemon::Options;
use hostler_sandbox::Source;

use super::configuration::Configuration;
use super::permit::Permit;
use crate::connection::Socket;
use crate::output::note;

/// This is longer than a plugin may take to be compiled and validated.
const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Args)]
pub struct Paths {
    /// The configuration file that holds the grants [default: the daemon's]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The plugin folder [default: the daemon's]
    #[arg(long, value_name = "DIR")]
    plugin_dir: Option<PathBuf>,
}

impl Paths {
    /// Whether the flags locate both the configuration and the folder. The configuration may name
    /// the folder.
    fn names_both(&self) -> anyhow::Result<bool> {
        let Some(config) = &self.config else { return Ok(false) };
        Ok(self.plugin_dir.is_some() || Configuration::read(config)?.rules.plugin_dir.is_some())
    }
}

/// Whether no daemon runs, as opposed to one that does not answer.
fn is_absent(error: &hostler_api::Error) -> bool {
    matches!(error, hostler_api::Error::Unreachable { cause, .. }
        if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused))
}

pub fn bundled(name: &str) -> Option<Source> {
    Source::bundled(hostler_sandbox::bundled(name)?).ok()
}

pub struct Installation {
    pub folder: PathBuf,
    pub config: Configuration,
    /// The daemon that uses this folder and configuration, if one is running.
    daemon: Option<Client>,
    /// The plugins that this daemon has loaded.
    loaded: Vec<Plugin>,
}

impl Installation {
    /// If the user has named a socket, the default paths are never assumed.
    pub async fn find(flags: &Paths, socket: &Socket) -> anyhow::Result<Self> {
        let mut client = socket.client();
        let agrees = |flag: &Option<PathBuf>, path: &Path| {
            flag.iter().all(|flag| std::path::absolute(flag).is_ok_and(|flag| flag == path))
        };
        let matches = |it: &Status| {
            agrees(&flags.config, &it.config) && agrees(&flags.plugin_dir, &it.plugin_dir)
        };
        let (config, folder, daemon) = match client.status().await {
            Ok(status) if matches(&status) => (status.config, status.plugin_dir, Some(client)),
            answer => {
                let may_use_defaults =
                    socket.named().is_none() && answer.as_ref().err().is_none_or(is_absent);
                if !may_use_defaults && !flags.names_both()? {
                    let why = match answer {
                        Ok(_) => "the daemon uses another configuration or plugin folder".into(),
                        Err(error) => error.to_string(),
                    };
                    let help = "to work without the daemon, give both --config and --plugin-dir";
                    bail!("nothing was changed: {why}\n  help: {help}");
                }
                let (config, plugin_dir) = (flags.config.clone(), flags.plugin_dir.clone());
                let paths =
                    hostler_daemon::paths(&Options { config, plugin_dir, ..Default::default() })?;
                (paths.config, paths.plugins, None)
            }
        };
        let config = Configuration::read(&config)?;
        let mut installation = Self { folder, config, daemon, loaded: Vec::new() };
        installation.ask_again().await?;
        Ok(installation)
    }

    /// Updates what is known of the daemon's plugins.
    pub async fn ask_again(&mut self) -> anyhow::Result<()> {
        if let Some(daemon) = &mut self.daemon {
            self.loaded = daemon.plugins().await?;
        }
        Ok(())
    }

    /// The files in the folder that hold the plugin of this name, the one that runs first.
    pub fn files_of(&self, name: &str) -> anyhow::Result<Vec<PathBuf>> {
        let files = hostler_engine::plugins::folder::list(&self.folder)?.into_keys();
        // A damaged file has no name, but its last good version may be running.
        let runs_it = |file: &Path| self.listed(name).is_some_and(|plugin| plugin.is_file(file));
        let holds_it = |file: &PathBuf| match Source::read(file) {
            _ if runs_it(file) => true,
            Ok(source) => source.manifest().name == name,
            Err(_) => file.file_stem().is_some_and(|stem| stem == name),
        };
        let mut files = Vec::from_iter(files.map(|file| self.folder.join(file)).filter(holds_it));
        files.sort_by_key(|file| !runs_it(file));
        Ok(files)
    }

    /// The file that a version goes to. It is the old version's, so that the daemon can fall back.
    pub fn target(&self, name: &str) -> anyhow::Result<PathBuf> {
        if let Some(old) = self.files_of(name)?.into_iter().next() {
            return Ok(old);
        }
        let target = self.folder.join(format!("{name}.wasm"));
        if target.exists() {
            bail!("{} holds another plugin; rename or remove that first", target.display());
        }
        Ok(target)
    }

    fn listed(&self, name: &str) -> Option<&Plugin> {
        self.loaded.iter().find(|plugin| plugin.name == name && plugin.digest.is_some())
    }

    /// The version that the daemon runs, which is not its file's if the file was refused.
    pub fn running(&self, name: &str) -> Option<Source> {
        let plugin = self.listed(name)?;
        let Some(file) = &plugin.file else { return bundled(name) };
        let copies = [file].into_iter().chain(&plugin.kept_copy);
        let mut sources = copies.filter_map(|file| Source::read(Path::new(file)).ok());
        sources.find(|source| plugin.digest.as_deref() == Some(source.digest()))
    }

    /// The version in the file, or the bundled plugin if there is no file.
    pub fn placed(&self, name: &str, file: &Path) -> Option<Source> {
        if file.symlink_metadata().is_err() {
            return bundled(name);
        }
        Source::read(file).ok().filter(|source| source.manifest().name == name)
    }

    pub fn is_refused(&self, file: &Path) -> bool {
        self.loaded.iter().any(|it| it.is_file(file) && it.state == PluginState::Refused)
    }

    /// Waits until the daemon has acted on a file and on the configuration. Returns `None` if no
    /// daemon runs.
    pub async fn until_judged(&mut self, file: &Path) -> anyhow::Result<Option<Plugin>> {
        self.until(|all| all.into_iter().find(|it| it.is_file(file) && !it.pending)).await
    }

    /// Takes away what is no longer needed, and waits until the daemon has followed.
    pub async fn narrow(
        &mut self,
        name: &str,
        to: impl Fn(&Permit) -> Permit,
    ) -> anyhow::Result<()> {
        self.config.reload()?;
        let wanted = to(&self.config.permit(name));
        self.config.save(name, &wanted)?.into_iter().for_each(note);
        let is_settled = |plugin: &Plugin| plugin.name != name || !plugin.pending;
        self.until(|all| all.iter().all(is_settled).then_some(())).await.map(drop)
    }

    /// Polls the daemon's plugins until `settled` returns a value. Returns `None` if no daemon
    /// runs.
    pub async fn until<T>(
        &mut self,
        mut settled: impl FnMut(Vec<Plugin>) -> Option<T>,
    ) -> anyhow::Result<Option<T>> {
        let (Some(daemon), started) = (&mut self.daemon, Instant::now()) else { return Ok(None) };
        while started.elapsed() < TIMEOUT {
            if let Some(outcome) = settled(daemon.plugins().await?) {
                return Ok(Some(outcome));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        bail!("the daemon has not applied the change; `hostler status` may say why")
    }
}
