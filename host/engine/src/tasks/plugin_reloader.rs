//! Keeps the running plugins in step with the folder and the configuration.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_core::{Event, EventDetails};
use hostler_sandbox::BUNDLED;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinSet;

use super::health;
use crate::Engine;
use crate::plugins::{
    Entry, InlinePlugins, Origin, PluginHistory, PluginValidator, Stamps, Validation,
    ValidationContext, folder, write_fallback,
};
use crate::polling::sleep_to_tick;
use crate::runtime::{Pending, off_thread};
use crate::settings::PluginRules;
use crate::stamp::Stamp;

/// A change counts once two scans have seen it, so that a half-copied file is rarely loaded.
const SCAN_INTERVAL: Duration = Duration::from_millis(300);
const MAX_RETRY: Duration = Duration::from_secs(60);
/// The delay after a transient failure. It doubles up to `MAX_RETRY`.
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// A validation may run a compiler that needs gigabytes, or a slow plugin.
const MAX_CONCURRENT: usize = 4;

type Listing = Result<BTreeMap<OsString, Option<Stamp>>, String>;

#[derive(Default)]
struct Progress {
    /// The file's stamp when it was last seen to change.
    stamp: Option<Stamp>,
    /// When the next validation is due.
    due: Option<Instant>,
    busy: bool,
    /// The last retry delay, while transient failures continue.
    backoff: Option<Duration>,
    /// Keeps requests for unknown devices waiting until a plugin that was there at start has run.
    awaited: Option<Pending>,
}

struct PluginReloader {
    engine: Arc<Engine>,
    validator: Arc<PluginValidator>,
    history: PluginHistory,
    rules: Arc<PluginRules>,
    /// The configuration's stamp when it was last read.
    config_stamp: Option<Stamp>,
    progress: BTreeMap<Origin, Progress>,
    validations: JoinSet<(Origin, Stamps, Validation)>,
    permits: Arc<Semaphore>,
}

/// Runs the reloader, and signals `bundled` once the bundled plugins are loaded.
pub async fn run(
    engine: Arc<Engine>,
    validator: PluginValidator,
    history: PluginHistory,
    bundled: oneshot::Sender<()>,
) {
    let mut reloads = engine.config_stamp.subscribe();
    let mut reloader = PluginReloader {
        rules: Arc::new(engine.settings().plugin_rules()),
        config_stamp: engine.config_stamp(),
        history,
        validator: Arc::new(validator),
        progress: BTreeMap::new(),
        validations: JoinSet::new(),
        permits: Arc::new(Semaphore::new(MAX_CONCURRENT)),
        engine,
    };
    let mut last = reloader.list_folder();
    (0..BUNDLED.len()).for_each(|at| reloader.observe(Origin::Bundled(at), None));
    reloader.follow_folder(&last, &last);
    if let Ok(files) = &last {
        reloader.validator.retain_fallbacks(|file| files.contains_key(file));
    }
    for progress in reloader.progress.values_mut() {
        progress.awaited = Some(Pending::new(&reloader.engine.undiscovered));
    }

    let mut bundled = Some(bundled);
    let mut next_scan = pin!(sleep_to_tick(SCAN_INTERVAL));
    reloader.validate_due();
    loop {
        tokio::select! {
            Some(Ok((origin, stamps, result))) = reloader.validations.join_next() => {
                reloader.apply(origin, stamps, result).await;
            }
            Ok(()) = reloads.changed() => reloader.follow_config(),
            () = &mut next_scan => {
                next_scan.set(sleep_to_tick(SCAN_INTERVAL));
                let listing = reloader.list_folder();
                reloader.follow_folder(&last, &listing);
                last = listing;
            }
        }
        reloader.validate_due();
        if reloader.has_bundled() {
            bundled.take().map(|bundled| bundled.send(()));
        }
    }
}

impl PluginReloader {
    fn list_folder(&self) -> Listing {
        folder::list(&self.validator.folder).map_err(|error| error.to_string())
    }

    /// Schedules the validation of a plugin's file if the file is new or has changed.
    fn observe(&mut self, origin: Origin, stamp: Option<Stamp>) {
        if self.progress.get(&origin).is_none_or(|progress| progress.stamp != stamp) {
            self.engine.registry().entries.entry(origin.clone()).or_default();
            let progress = self.progress.entry(origin).or_default();
            (progress.stamp, progress.due) = (stamp, Some(Instant::now()));
        }
    }

    fn follow_folder(&mut self, before: &Listing, now: &Listing) {
        let error = now.as_ref().err().map(|why| format!("plugins stay as they are: {why}"));
        self.set_folder_error(error);
        let (Ok(before), Ok(now)) = (before, now) else { return };
        for (file, &stamp) in now.iter().filter(|(file, stamp)| before.get(*file) == Some(stamp)) {
            self.observe(Origin::File(file.clone()), stamp);
        }
        let present = |file: &OsString| before.contains_key(file) || now.contains_key(file);
        let is_gone = |origin: &Origin, progress: &mut Progress| {
            matches!(origin, Origin::File(file) if !present(file)) && !progress.busy
        };
        let gone: Vec<Origin> =
            self.progress.extract_if(.., is_gone).map(|(origin, _)| origin).collect();
        if !gone.is_empty() {
            self.validator.retain_fallbacks(|file| present(&file.to_owned()));
        }
        for origin in gone {
            let entry = self.engine.registry().entries.remove(&origin);
            let running = entry.and_then(|entry| entry.running);
            let name = running.as_ref().map(|plugin| plugin.manifest().name.as_str());
            let event = Event::new(origin.to_string(), EventDetails::PluginRemoved).by(name);
            self.history.record(&mut self.engine.state().journal, event);
            self.activate();
            if running.is_some() {
                // Another file may have been refused for having its name.
                self.revalidate_all();
            }
        }
    }

    fn follow_config(&mut self) {
        self.rules = Arc::new(self.engine.settings().plugin_rules());
        self.config_stamp = self.engine.config_stamp();
        self.revalidate_all();
    }

    fn set_folder_error(&self, error: Option<String>) {
        let mut registry = self.engine.registry();
        if registry.folder_error != error {
            error.iter().for_each(|error| tracing::warn!("{error}"));
            registry.folder_error = error;
        }
    }

    fn revalidate_all(&mut self) {
        self.progress.values_mut().for_each(|progress| progress.due = Some(Instant::now()));
    }

    fn validate_due(&mut self) {
        let now = Instant::now();
        for (origin, progress) in &mut self.progress {
            if progress.busy || progress.due.take_if(|due| *due <= now).is_none() {
                continue;
            }
            progress.busy = true;
            let running =
                self.engine.registry().entries.get(origin).and_then(|entry| entry.running.clone());
            let (engine, validator, rules) =
                (self.engine.clone(), self.validator.clone(), self.rules.clone());
            let (origin, permits) = (origin.clone(), self.permits.clone());
            let stamps = [progress.stamp, self.config_stamp];
            self.validations.spawn(async move {
                let _permit = permits.acquire().await;
                let names_in_use = engine.registry().names_in_use(&origin);
                let inventory = engine.state().ledger().inventory().clone();
                let with_devices = engine.state().devices.discovered.plugins_with_devices();
                let context = ValidationContext { inventory, names_in_use, with_devices };
                off_thread(move || {
                    let result = validator.validate(&origin, running.as_ref(), &rules, &context);
                    (origin, stamps, result)
                })
                .await
            });
        }
    }

    async fn apply(&mut self, origin: Origin, stamps: Stamps, mut result: Validation) {
        let name = result.plugin.as_ref().map(|plugin| plugin.manifest().name.clone());
        if let (Origin::File(file), Some(name)) = (&origin, &name) {
            // Two files with the same plugin name may have been validated concurrently.
            let other = self.engine.registry().names_in_use(&origin).remove(name);
            if let Some(other) = other {
                let refusal = Some(format!("{other} already runs as {name}"));
                let claimed_name = result.claimed_name;
                result = Validation { refusal, claimed_name, ..Default::default() };
            } else if let Some(bytes) = result.accepted.take() {
                let (folder, file) = (self.validator.fallbacks.clone(), file.clone());
                if let Err(error) = off_thread(move || write_fallback(&folder, &file, &bytes)).await
                {
                    tracing::warn!(plugin = name, "cannot keep a copy to fall back on: {error}");
                    result.transient = true;
                }
            }
        }
        let Validation { plugin, refusal, claimed_name, provisional, .. } = result;
        let held =
            self.engine.registry().entries.get_mut(&origin).and_then(|entry| entry.copy.take());
        let copy = match &origin {
            Origin::File(file) => File::open(self.validator.fallbacks.join(file)).ok().or(held),
            Origin::Bundled(_) => None,
        };
        let entry = Entry {
            copy,
            running: plugin.clone(),
            refusal: refusal.clone(),
            claimed_name,
            stamps: (!provisional).then_some(stamps),
        };
        let previous =
            self.engine.registry().entries.insert(origin.clone(), entry).unwrap_or_default();
        let loaded = plugin.as_ref().map(|plugin| EventDetails::PluginLoaded {
            name: plugin.manifest().name.clone(),
            version: plugin.manifest().version.clone(),
            digest: plugin.digest().into(),
        });
        let first_line = refusal.map(|why| why.lines().next().unwrap_or_default().to_owned());
        let details = first_line.map(|reason| EventDetails::PluginRefused { reason }).or(loaded);
        if let Some(details) = details
            && !provisional
        {
            let event = Event::new(origin.to_string(), details).by(name.as_deref());
            self.history.record(&mut self.engine.state().journal, event);
        }
        if previous.running != plugin || previous.stamps.is_none() {
            self.activate();
        }
        if let Some(progress) = self.progress.get_mut(&origin) {
            (progress.busy, progress.awaited) = (false, None);
            let longer = progress.backoff.map_or(FIRST_RETRY, |backoff| MAX_RETRY.min(2 * backoff));
            progress.backoff = result.transient.then_some(longer);
            progress.due = progress
                .due
                .or(provisional.then(Instant::now))
                .or(progress.backoff.map(|backoff| Instant::now() + backoff))
                .or(result.failed_trial.then(|| Instant::now() + MAX_RETRY));
        }
    }

    fn has_bundled(&self) -> bool {
        let registry = self.engine.registry();
        let entry = |at| registry.entries.get(&Origin::Bundled(at));
        (0..BUNDLED.len()).all(|at| entry(at).is_some_and(|entry| entry.stamps.is_some()))
    }

    /// Whether a file that was there at the start has yet to show which name and devices it takes.
    fn awaits_files(&self) -> bool {
        let registry = self.engine.registry();
        let is_unknown = |entry: &Entry| entry.stamps.is_none() && entry.running.is_none();
        self.progress.iter().any(|(origin, progress)| {
            progress.awaited.is_some() && registry.entries.get(origin).is_some_and(is_unknown)
        })
    }

    /// Hands the running plugins to discovery, the health checks and the node's state.
    fn activate(&mut self) {
        // A restored waiter must not be served before its policy is loaded.
        if !self.has_bundled() {
            return;
        }
        let files = self.engine.registry().files();
        // A folder that cannot be listed says nothing of which files have gone.
        let is_unlisted = files.is_empty() && self.engine.registry().folder_error.is_some();
        let order = if is_unlisted {
            files
        } else {
            self.history.by_arrival(&self.engine.state().journal, files)
        };
        let mut running = self.engine.registry().running(&order);
        if self.awaits_files() {
            running.retain(|plugin| !plugin.gives_way());
        }
        let starting = self.progress.values().any(|progress| progress.awaited.is_some());
        let pending = starting.then_some(&self.engine.undiscovered);
        self.engine.discovery().follow(&running, pending);
        health::follow(&self.engine, &running);
        self.engine.state().set_plugins(InlinePlugins::new(&running));
    }
}
