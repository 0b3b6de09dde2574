//! Decides what runs for a plugin file: the file itself if it is allowed and works, or else the
//! last version that did.
//!
//! Everything here may take seconds, and runs off the daemon's own thread.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hostler_core::Inventory;
use hostler_sandbox::{
    BUNDLED, Hardware, Interface, LoadError, Manifest, Plugin, Sandbox, Source, is_reserved,
};

use super::registry::Origin;
use super::{folder, trial};
use crate::files::draft_for;
use crate::settings::PluginRules;

pub struct PluginValidator {
    pub sandbox: Sandbox,
    pub hardware: Hardware,
    pub folder: PathBuf,
    /// Holds a copy of each running file, so that a bad upgrade does no harm even after a restart.
    pub fallbacks: PathBuf,
}

#[derive(Default)]
pub struct Validation {
    /// The plugin that is to run.
    pub plugin: Option<Plugin>,
    /// Why the current file does not run.
    pub refusal: Option<String>,
    pub claimed_name: Option<String>,
    /// The bytes of an accepted file, which become its fallback copy.
    pub accepted: Option<Vec<u8>>,
    /// The file was refused because it failed its trial, which it may pass later.
    pub failed_trial: bool,
    /// The old version is to run while the file is tried.
    pub provisional: bool,
    /// The machine and not the file caused the refusal, so validation is retried soon.
    pub transient: bool,
}

/// The daemon's state at the moment when a file is validated.
pub struct ValidationContext {
    pub inventory: Arc<Inventory>,
    /// The names that other files run under, each with its file.
    pub names_in_use: BTreeMap<String, String>,
    /// The plugins that have found devices, which may be missing just now.
    pub with_devices: BTreeSet<String>,
}

/// Why a file does not load.
pub(super) struct Rejection {
    pub reason: String,
    pub transient: bool,
}

impl From<LoadError> for Rejection {
    fn from(error: LoadError) -> Self {
        Self { reason: error.to_string(), transient: error.is_transient() }
    }
}

impl From<String> for Rejection {
    fn from(reason: String) -> Self {
        Self { reason, transient: false }
    }
}

impl Validation {
    fn refuse(self, Rejection { reason, transient }: Rejection, fallback: Option<Plugin>) -> Self {
        Self { plugin: fallback, refusal: Some(reason), transient, ..self }
    }
}

impl PluginValidator {
    pub fn validate(
        &self,
        origin: &Origin,
        running: Option<&Plugin>,
        rules: &PluginRules,
        context: &ValidationContext,
    ) -> Validation {
        match origin {
            Origin::File(file) => self.validate_file(file, running, rules, context),
            Origin::Bundled(at) => match self.load_bundled(BUNDLED[*at].1, running, rules) {
                Ok(plugin) => Validation { plugin: Some(plugin), ..Default::default() },
                Err(rejection) => {
                    let fallback = if rejection.transient { running.cloned() } else { None };
                    Validation::default().refuse(rejection, fallback)
                }
            },
        }
    }

    fn validate_file(
        &self,
        file: &OsStr,
        running: Option<&Plugin>,
        rules: &PluginRules,
        context: &ValidationContext,
    ) -> Validation {
        let mut result = Validation::default();
        let candidate = folder::read(&self.folder, file).and_then(|source| {
            let name = result.claimed_name.insert(source.manifest().name.clone());
            if let Some(other) = context.names_in_use.get(name) {
                return Err(format!("{other} already runs as {name}").into());
            }
            let bytes = source.bytes().to_vec();
            Ok((self.load_if_allowed(source, running, rules)?, bytes))
        });
        // The running version must still be allowed, so losing its grant, pin or key stops it.
        let allowed = running.filter(|plugin| {
            plugin.is_granted_by(&rules.of(&plugin.manifest().name))
                && rules.trusted_keys.still_accept(&plugin.manifest().name, plugin.signers())
                && require_allowed(plugin.manifest(), plugin.digest(), rules).is_ok()
        });
        let candidate_digest = candidate.as_ref().ok().map(|(new, _)| new.digest());
        let fallback = Source::read(&self.fallbacks.join(file)).map_err(Rejection::from);
        let was_accepted = candidate_digest.is_some_and(|digest| {
            fallback.as_ref().is_ok_and(|fallback| fallback.digest() == digest)
                || running.is_some_and(|running| running.digest() == digest)
        });
        let mut old = None;
        if !was_accepted {
            old = match fallback.and_then(|source| self.load_if_allowed(source, running, rules)) {
                Ok(plugin) => Some(plugin),
                // Without the old version to compare with, the new one would get no trial.
                Err(error) if error.transient => return result.refuse(error, allowed.cloned()),
                Err(_) => allowed.cloned(),
            };
        }

        let (new, bytes) = match candidate {
            Ok(candidate) => candidate,
            Err(rejection) => return result.refuse(rejection, old),
        };
        if old.is_some() && running.is_none() {
            return Validation { plugin: old, provisional: true, ..result };
        }
        let mut replaced = old.clone();
        let bundled = BUNDLED.iter().find(|(name, _)| *name == new.manifest().name);
        if old.is_none()
            && !was_accepted
            && is_reserved(&new.manifest().name)
            && let Some((_, bytes)) = bundled
        {
            match self.load_bundled(bytes, None, rules) {
                Err(rejection) if rejection.transient => return result.refuse(rejection, None),
                loaded => replaced = loaded.ok(),
            }
        }
        let outcome = match &replaced {
            // A failure counts even if the old version fails too, or the fallback would be lost.
            Some(replaced) => trial::full(&new, replaced, &self.hardware, context),
            // Nothing is replaced, so the trial only shows the operator early what would fail.
            None => trial::quick(&new, &context.inventory).or(Ok(())),
        };
        match outcome {
            Ok(()) => {
                old.iter().for_each(|old| warn_of_gains(old, &new));
                Validation { plugin: Some(new), accepted: Some(bytes), ..result }
            }
            Err(reason) => Validation { failed_trial: true, ..result.refuse(reason.into(), old) },
        }
    }

    fn load_bundled(
        &self,
        bytes: &'static [u8],
        running: Option<&Plugin>,
        rules: &PluginRules,
    ) -> Result<Plugin, Rejection> {
        self.load(Source::bundled(bytes)?, running, rules)
    }

    fn load_if_allowed(
        &self,
        source: Source,
        running: Option<&Plugin>,
        rules: &PluginRules,
    ) -> Result<Plugin, Rejection> {
        let source = source.verified(&rules.trusted_keys).map_err(|error| error.to_string())?;
        require_allowed(source.manifest(), source.digest(), rules)?;
        self.load(source, running, rules)
    }

    /// Reuses the running plugin if it is unchanged, so that it keeps its instances and its status.
    fn load(
        &self,
        source: Source,
        running: Option<&Plugin>,
        rules: &PluginRules,
    ) -> Result<Plugin, Rejection> {
        let config = rules.of(&source.manifest().name);
        match running {
            Some(plugin)
                if plugin.digest() == source.digest()
                    && plugin.signers() == source.signers()
                    && *plugin.config() == config =>
            {
                Ok(plugin.clone())
            }
            _ => Ok(self.sandbox.load(source, &config)?),
        }
    }

    /// Removes the fallback copies that are no longer wanted.
    pub fn retain_fallbacks(&self, is_wanted: impl Fn(&OsStr) -> bool) {
        for entry in std::fs::read_dir(&self.fallbacks).into_iter().flatten().flatten() {
            let name = entry.file_name();
            // A draft has another extension, and must stay because a thread may be writing it.
            let stale =
                Path::new(&name).extension().is_some_and(|e| e == "wasm") && !is_wanted(&name);
            if stale && let Err(error) = std::fs::remove_file(entry.path()) {
                tracing::warn!("cannot remove {}: {error}", entry.path().display());
            }
        }
    }
}

/// Logs what a new version gets although the grant does not spell it out.
fn warn_of_gains(old: &Plugin, new: &Plugin) {
    let Manifest { name, version, capabilities, .. } = new.manifest();
    let (had, mut gains) = (old.manifest().capabilities.requests(), capabilities.requests());
    gains.retain(|request| !had.contains(request) && !new.config().grant.contains(request));
    if !gains.is_empty() {
        let gains = hostler_core::and_list(gains);
        tracing::warn!(plugin = name, "under a broad grant, version {version} gains {gains}");
    }
    for interface in Interface::ALL.into_iter().filter(|it| new.exports(*it) && !old.exports(*it)) {
        tracing::info!(plugin = name, "version {version} adds the interface {interface}");
    }
}

pub fn write_fallback(folder: &Path, file: &OsStr, bytes: &[u8]) -> std::io::Result<()> {
    let copy = folder.join(file);
    std::fs::create_dir_all(folder)?;
    let Some(draft) = draft_for(&copy, bytes, 0o600)? else { return Ok(()) };
    // The sync comes before the rename, or a power cut could leave neither copy.
    draft.as_file().sync_all()?;
    Ok(draft.persist(copy).map(drop)?)
}

/// Checks the rules that apply only to files in the plugin folder.
fn require_allowed(manifest: &Manifest, digest: &str, rules: &PluginRules) -> Result<(), String> {
    let name = &manifest.name;
    let config = rules.of(name);
    let help =
        |line: &str| format!("\n  help: add to hostler.toml:\n    [plugins.{name}]\n    {line}");
    let pinned = config.sha256.iter().any(|pin| pin.eq_ignore_ascii_case(digest));
    if !pinned && (rules.only_pinned || !config.sha256.is_empty()) {
        let pins = [&config.sha256[..], &[digest.to_owned()]].concat();
        return Err(format!("its digest is not pinned{}", help(&format!("sha256 = {pins:?}"))));
    }
    if !config.replace_bundled && is_reserved(name) {
        let help = help("replace-bundled = true");
        return Err(format!("it has the name of a bundled plugin{help}"));
    }
    Ok(())
}
