//! Decides what runs for one file: the file, if it is allowed and works, or else the last that did.
//!
//! Everything here may take seconds, and runs off the daemon's own thread.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hostler_core::Inventory;
use hostler_sandbox::{BUNDLED, Hardware, Plugin, Sandbox, Source};

use super::roster::Origin;
use super::{folder, trial};
use crate::config::PluginRules;
use crate::premises::draft_for;

pub struct Vetting {
    pub sandbox: Sandbox,
    pub hardware: Hardware,
    pub folder: PathBuf,
    /// Holds a copy of each file as it runs, so that a bad upgrade is survived by a restart too.
    pub kept: PathBuf,
}

#[derive(Default)]
pub struct Verdict {
    /// What is to run.
    pub plugin: Option<Plugin>,
    /// Why that is not the file as it is now.
    pub refusal: Option<String>,
    pub claimed_name: Option<String>,
    /// The file's bytes, to be kept once it runs.
    pub accepted: Option<Vec<u8>>,
    /// The refusal came from a trial, which may go better another time.
    pub tried: bool,
    /// The old version is to run while the file is tried.
    pub provisional: bool,
}

impl Vetting {
    /// `taken` has the names that other files run under, each with its file.
    pub fn judge(
        &self,
        origin: &Origin,
        running: Option<&Plugin>,
        rules: &PluginRules,
        inventory: &Arc<Inventory>,
        taken: &BTreeMap<String, String>,
    ) -> Verdict {
        let file = match origin {
            Origin::File(file) => file,
            Origin::Bundled(at) => {
                let source = Source::bundled(BUNDLED[*at].1).map_err(|error| error.to_string());
                let loaded = source.and_then(|source| self.load(source, running, rules));
                return Verdict {
                    refusal: loaded.clone().err(),
                    plugin: loaded.ok(),
                    ..Default::default()
                };
            }
        };
        let mut verdict = Verdict::default();
        let offered = folder::read(&self.folder.join(file)).and_then(|source| {
            verdict.claimed_name = Some(source.manifest().name.clone());
            if let Some((name, rival)) = taken.get_key_value(&source.manifest().name) {
                return Err(format!("{rival} already runs as {name}"));
            }
            let bytes = source.bytes().to_vec();
            Ok((self.admit(source, running, rules)?, bytes))
        });
        let is_offered =
            |old: &Source| offered.as_ref().is_ok_and(|(new, _)| new.digest() == old.digest());
        let kept = Source::read(&self.kept.join(file)).ok();
        // The old one must still be allowed: a grant or a pin that is taken away stops it.
        let old = kept
            .filter(|old| !is_offered(old))
            .and_then(|old| self.admit(old, running, rules).ok());

        let (new, bytes) = match offered {
            Ok(offered) => offered,
            Err(why) => return Verdict { plugin: old, refusal: Some(why), ..verdict },
        };
        let Some(old) = old else {
            // There is nothing to lose. This only shows the operator early what would fail.
            drop(trial::prompt(&new, inventory));
            return Verdict { plugin: Some(new), accepted: Some(bytes), ..verdict };
        };
        if running.is_none() {
            return Verdict { plugin: Some(old), provisional: true, ..verdict };
        }
        // Even if the old one fails too just now: the copy to fall back on would be lost.
        match trial::thorough(&new, &self.hardware, inventory) {
            Ok(()) => Verdict { plugin: Some(new), accepted: Some(bytes), ..verdict },
            Err(why) => Verdict { plugin: Some(old), refusal: Some(why), tried: true, ..verdict },
        }
    }

    /// Applies the rules that are for dropped-in plugins alone.
    fn admit(
        &self,
        source: Source,
        running: Option<&Plugin>,
        rules: &PluginRules,
    ) -> Result<Plugin, String> {
        let (name, digest) = (&source.manifest().name, source.digest());
        let config = rules.of(name);
        let help = |line: &str| {
            format!("\n  help: add to hostler.toml:\n    [plugins.{name}]\n    {line}")
        };
        let pinned = config.sha256.iter().any(|pin| pin.eq_ignore_ascii_case(digest));
        if !pinned && (rules.only_pinned || !config.sha256.is_empty()) {
            let pins = [&config.sha256[..], &[digest.to_owned()]].concat();
            return Err(format!("its digest is not pinned{}", help(&format!("sha256 = {pins:?}"))));
        }
        if !config.replace_bundled && BUNDLED.iter().any(|(bundled, _)| bundled == name) {
            return Err(format!(
                "it has the name of a bundled plugin{}",
                help("replace-bundled = true")
            ));
        }
        self.load(source, running, rules)
    }

    /// What already runs is left as it is, with its instances and its record.
    fn load(
        &self,
        source: Source,
        running: Option<&Plugin>,
        rules: &PluginRules,
    ) -> Result<Plugin, String> {
        let config = rules.of(&source.manifest().name);
        match running
            .filter(|plugin| plugin.digest() == source.digest() && *plugin.config() == config)
        {
            Some(plugin) => Ok(plugin.clone()),
            None => self.sandbox.load(source, &config).map_err(|error| error.to_string()),
        }
    }

    pub fn keep(&self, file: &OsStr, bytes: &[u8]) -> std::io::Result<()> {
        let copy = self.kept.join(file);
        std::fs::create_dir_all(&self.kept)?;
        let Some(draft) = draft_for(&copy, bytes, 0o600)? else { return Ok(()) };
        // First, or a power cut could leave neither copy.
        draft.as_file().sync_all()?;
        Ok(draft.persist(copy).map(drop)?)
    }

    /// Removes the copies of files that are not these.
    pub fn keep_only(&self, is_wanted: impl Fn(&OsStr) -> bool) {
        for entry in std::fs::read_dir(&self.kept).into_iter().flatten().flatten() {
            let name = entry.file_name();
            // A draft has no such ending, and another thread may be writing it.
            let stale =
                Path::new(&name).extension().is_some_and(|e| e == "wasm") && !is_wanted(&name);
            if stale && let Err(error) = std::fs::remove_file(entry.path()) {
                tracing::warn!("cannot remove {}: {error}", entry.path().display());
            }
        }
    }
}
