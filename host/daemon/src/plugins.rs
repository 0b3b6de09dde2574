//! Loading plugins, and asking those that are called while a request waits.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hostler_api::PluginState;
use hostler_core::{Choice, Device, Held, Inventory, Offer, printable};
use hostler_sandbox::{BUNDLED, Environment, Plugin, Policy, Sandbox, Source};

use crate::config::Config;
use crate::{Error, premises};

struct Entry {
    name: String,
    /// `None` for a bundled plugin.
    file: Option<PathBuf>,
    plugin: Result<Plugin, String>,
}

/// Bundled ones first, then by file name.
pub struct Plugins(Vec<Entry>);

impl Plugins {
    /// A file that cannot be loaded is listed with its error, and harms nothing.
    pub fn load(sandbox: &Sandbox, folder: &Path, config: &Config) -> Result<Self, Error> {
        let mut plugins = Self(Vec::new());
        for (name, bytes) in BUNDLED {
            let source = Source::bundled(bytes).map_err(|error| error.to_string());
            plugins.add(sandbox, config, name, None, source);
        }
        for file in component_files(folder)? {
            let protected = premises::require_protected(&file).map_err(|error| error.to_string());
            let source =
                protected.and_then(|()| Source::read(&file).map_err(|error| error.to_string()));
            let stem =
                printable(&file.file_stem().unwrap_or_default().to_string_lossy()).into_owned();
            plugins.add(sandbox, config, &stem, Some(file), source);
        }
        for name in config.plugins.keys().filter(|name| plugins.0.iter().all(|e| e.name != **name))
        {
            tracing::warn!(
                "the configuration has [plugins.{}], but there is no such plugin",
                printable(name)
            );
        }
        Ok(plugins)
    }

    fn add(
        &mut self,
        sandbox: &Sandbox,
        config: &Config,
        presumed_name: &str,
        file: Option<PathBuf>,
        source: Result<Source, String>,
    ) {
        let name =
            source.as_ref().map_or(presumed_name, |source| &source.manifest().name).to_owned();
        let plugin = source.and_then(|source| {
            if self.loaded().any(|(other, _)| other == name) {
                return Err(format!("a plugin named {name} is already loaded"));
            }
            let settings = config.plugins.get(&name).cloned().unwrap_or_default();
            sandbox.load(source, &settings).map_err(|error| error.to_string())
        });
        match &plugin {
            Ok(plugin) => tracing::debug!(plugin = name, digest = plugin.digest(), "loaded"),
            Err(error) => tracing::error!(plugin = name, "refused: {error}"),
        }
        self.0.push(Entry { name, file, plugin });
    }

    pub fn loaded(&self) -> impl Iterator<Item = (&str, &Plugin)> {
        self.0.iter().filter_map(|entry| Some((entry.name.as_str(), entry.plugin.as_ref().ok()?)))
    }

    pub fn list(&self) -> Vec<hostler_api::Plugin> {
        let view = |entry: &Entry| {
            let (state, error) = match entry.plugin.as_ref().map(Plugin::standing) {
                Ok(standing) if standing.quarantined => (PluginState::Quarantined, standing.error),
                Ok(standing) => (PluginState::Active, standing.error),
                Err(error) => (PluginState::Refused, Some(error.clone())),
            };
            let plugin = entry.plugin.as_ref().ok();
            hostler_api::Plugin {
                name: entry.name.clone(),
                file: entry.file.as_ref().map(|file| file.display().to_string()),
                version: plugin.map(|plugin| plugin.manifest().version.clone()),
                digest: plugin.map(|plugin| plugin.digest().to_owned()),
                state,
                error,
            }
        };
        self.0.iter().map(view).collect()
    }

    /// `placement` names the policy. One that was refused costs its choices, not the daemon.
    pub fn advisers(&self, placement: &str) -> Result<Advisers, Error> {
        let policy =
            self.loaded().find(|(name, _)| *name == placement).and_then(|(_, p)| p.policy());
        let refused = self.0.iter().any(|entry| entry.name == placement && entry.plugin.is_err());
        if policy.is_none() && !refused {
            let policies = self.loaded().filter(|(_, plugin)| plugin.policy().is_some());
            return Err(Error::Unusable(format!(
                "scheduling.placement: there is no placement policy {placement:?}, only {}",
                hostler_core::and_list(policies.map(|(name, _)| name))
            )));
        }
        let vendors =
            self.loaded().filter_map(|(name, plugin)| Some((name.into(), plugin.environment()?)));
        Ok(Advisers { placement: placement.into(), policy, vendors: vendors.collect() })
    }
}

fn component_files(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = match std::fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(Error::file("list", folder))?,
    };
    premises::require_protected(folder)?;
    let mut files = Vec::new();
    for entry in entries {
        let name = entry.map_err(Error::file("list", folder))?.file_name();
        if name.as_encoded_bytes().ends_with(b".wasm") && !name.as_encoded_bytes().starts_with(b".")
        {
            files.push(folder.join(name));
        }
    }
    files.sort();
    Ok(files)
}

/// The plugin instances that have no I/O and a budget of milliseconds, so the books can call them.
pub struct Advisers {
    placement: String,
    policy: Option<Policy>,
    vendors: Vec<(String, Environment)>,
}

impl Advisers {
    /// A discovery plugin's place in the order of loading, if it is loaded.
    pub fn rank(&self, plugin: &str) -> Option<usize> {
        self.vendors.iter().position(|(name, _)| name == plugin)
    }

    pub fn warm(&mut self, inventory: &Arc<Inventory>) {
        if let Some(policy) = &mut self.policy {
            // A failure shows in the plugin's standing, and again at its first choice.
            let _ = policy.warm(inventory);
        }
    }

    pub fn choose(&mut self, inventory: &Arc<Inventory>, offer: &Offer) -> Choice {
        if offer.demands.is_empty() {
            return offer.first_fit("it asked for no device".into());
        }
        let trouble = match self.policy.as_mut().map(|policy| policy.place(inventory, offer)) {
            Some(Ok(choice)) => return choice,
            Some(Err(error)) => format!("failed: {error}"),
            None => "is not loaded".into(),
        };
        offer.first_fit(format!("the first free devices, as policy {} {trouble}", self.placement))
    }

    /// The vendors' variables for a job. Only a vendor whose devices it has can stop it.
    pub fn variables(
        &mut self,
        inventory: &Inventory,
        held: &[Held],
        isolated: bool,
    ) -> Result<BTreeMap<String, Option<String>>, String> {
        let locate =
            |held: &Held| inventory.position(&held.id).ok_or(format!("{} has gone", held.id));
        let positions: Vec<usize> = held.iter().map(locate).collect::<Result<_, _>>()?;
        let mut variables = BTreeMap::new();
        for (name, vendor) in &mut self.vendors {
            if !(0..inventory.devices().len()).any(|at| inventory.plugin(at) == name) {
                continue;
            }
            let own = positions.iter().filter(|&&at| inventory.plugin(at) == name);
            let devices: Vec<&Device> = own.map(|&at| &inventory.devices()[at]).collect();
            match vendor.variables(&devices, isolated) {
                // Vendors share names, and one with no device here must not undo one that has.
                Ok(clearing) if devices.is_empty() => {
                    for (name, value) in clearing {
                        variables.entry(name).or_insert(value);
                    }
                }
                Ok(selecting) => variables.extend(selecting),
                Err(_) if devices.is_empty() => {}
                Err(error) => return Err(format!("plugin {name} failed: {error}")),
            }
        }
        Ok(variables)
    }
}
