//! Keeps one front end's specs on the disk in step with the node.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hostler_api::Problem;
use hostler_core::LeaseId;
use hostler_engine::runtime::{lock, off_thread};
use hostler_engine::{Engine, Error};
use serde_json::Value;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::drafts::Draft;
use crate::edits::Search;
use crate::folder::Folder;
use crate::spec;

/// How often the files that the specs name are checked. Packages replace them without notice.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
/// Most jobs start no container, so a file system that hangs must not hold them up for long.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// The fact that lists each front end's folders, which a later configuration need not name.
const FOLDERS: &str = "spec-folders";

/// Says which specs a front end wants.
pub trait SpecSource: Send + Sync + 'static {
    /// The front end's part of its files' names.
    const NAME: &'static str;
    /// The configuration table that has its `spec-dir`.
    const TABLE: &'static str = Self::NAME;
    /// The permissions of its files.
    const MODE: u32;

    /// Where its specs go, or `None` if it writes none.
    fn folder(&self) -> Option<PathBuf>;

    /// The writer calls this again whenever the inventory or the configuration changes.
    fn device_specs(&self) -> impl Future<Output = Vec<Draft>> + Send;

    /// Brings the specs that each stand for one lease up to date. True if any has come or gone.
    fn follow_leases(&self, _specs: &mut BTreeMap<LeaseId, Draft>) -> bool {
        false
    }

    /// The hooks that all of its specs have, and what is wrong with its hooks. It may block.
    fn check_hooks(&self) -> (Vec<Value>, Option<Problem>);
}

pub struct SpecWriter<S> {
    pub source: S,
    engine: Arc<Engine>,
    specs: Arc<tokio::sync::Mutex<Specs>>,
    problems: Mutex<BTreeSet<Problem>>,
}

/// The task that locks this brings the disk up to date.
struct Specs {
    /// Tells whether the drafts are out of date.
    inventory: watch::Receiver<()>,
    devices: Vec<Draft>,
    leases: BTreeMap<LeaseId, Draft>,
    folders: Vec<Folder>,
    /// The folders that the store lists.
    recorded: Vec<PathBuf>,
}

impl<S: SpecSource> SpecWriter<S> {
    pub fn new(engine: &Arc<Engine>, source: S) -> Result<Arc<Self>, Error> {
        let all: Vec<(String, PathBuf)> = engine.state().journal.fact(FOLDERS)?;
        let recorded = Vec::from_iter(all.into_iter().filter(|it| it.0 == S::NAME).map(|it| it.1));
        let folder = |path: &PathBuf| {
            Folder::new(S::NAME, S::TABLE, path.clone(), engine.simulation.is_some())
        };
        let mut inventory = engine.state().wakers.inventory_changes();
        inventory.mark_changed();
        let folders = recorded.iter().map(folder).collect();
        let specs =
            Specs { inventory, devices: Vec::new(), leases: BTreeMap::new(), folders, recorded };
        let (engine, specs) = (engine.clone(), Arc::new(specs.into()));
        Ok(Arc::new(Self { source, engine, specs, problems: Mutex::default() }))
    }

    pub fn problems(&self) -> BTreeSet<Problem> {
        lock(&self.problems).clone()
    }

    /// Returns once the specs on disk cover the inventory as it is now, or could not be written. It
    /// touches no file if they already do.
    pub async fn settle(self: &Arc<Self>) {
        drop(timeout(WRITE_TIMEOUT, self.update(false)).await);
    }

    /// Like [`settle`](Self::settle), but it also looks at every file that the specs name.
    pub async fn recheck(self: &Arc<Self>) {
        drop(timeout(WRITE_TIMEOUT, self.update(true)).await);
    }

    /// Settles, and says whether a runtime can now find a lease's spec.
    pub async fn has_written(self: &Arc<Self>, id: LeaseId) -> bool {
        let specs = timeout(WRITE_TIMEOUT, self.update(false)).await;
        specs.is_ok_and(|specs| specs.leases.get(&id).is_some_and(|draft| draft.on_disk))
    }

    pub async fn run(self: Arc<Self>) {
        let mut inventory = self.engine.state().wakers.inventory_changes();
        let (mut events, mut ticks) =
            (self.engine.state().journal.changes(), interval(RECHECK_INTERVAL));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut recheck = false;
        loop {
            let in_use = self.update(recheck).await.is_in_use();
            recheck = tokio::select! {
                _ = inventory.changed() => false,
                _ = events.changed(), if in_use => false,
                _ = ticks.tick(), if in_use => true,
            };
        }
    }

    /// Writes what has changed. With `recheck`, it also retries failures and checks every file.
    async fn update(self: &Arc<Self>, recheck: bool) -> OwnedMutexGuard<Specs> {
        let mut specs = self.specs.clone().lock_owned().await;
        let outdated = specs.inventory.has_changed().unwrap_or(true);
        let failing = specs.devices.iter().chain(specs.leases.values()).any(Draft::has_failures);
        if outdated || (recheck && failing) {
            let inventory = self.engine.state().wakers.inventory_changes();
            specs.devices = self.source.device_specs().await;
            specs.leases.clear();
            specs.inventory = inventory;
        }
        let leases_changed = self.source.follow_leases(&mut specs.leases);
        let wanted = self.source.folder();
        if let Some(path) = wanted.clone()
            && specs.folders.iter().all(|it| it.path != path)
        {
            specs.folders.push(Folder::new(
                S::NAME,
                S::TABLE,
                path,
                self.engine.simulation.is_some(),
            ));
        }
        if !specs.is_in_use() {
            lock(&self.problems).clear();
        }
        if !specs.is_in_use() || !(outdated || recheck || leases_changed) {
            return specs;
        }
        self.record_folders(&mut specs);
        let writer = self.clone();
        off_thread(move || {
            writer.write(&mut specs, wanted, outdated || recheck);
            writer.record_folders(&mut specs);
            specs
        })
        .await
    }

    fn record_folders(&self, specs: &mut Specs) {
        let paths = Vec::from_iter(specs.folders.iter().map(|folder| folder.path.clone()));
        if paths == specs.recorded {
            return;
        }
        let state = self.engine.state();
        let Ok(mut all) = state.journal.fact::<Vec<(String, PathBuf)>>(FOLDERS) else { return };
        all.retain(|(front_end, _)| front_end != S::NAME);
        all.extend(paths.iter().map(|path| (S::NAME.into(), path.clone())));
        if state.journal.set_fact(FOLDERS, &all) {
            specs.recorded = paths;
        }
    }

    /// Writes `all` drafts or only new ones, and removes this front end's other specs. It blocks.
    fn write(&self, specs: &mut Specs, wanted: Option<PathBuf>, all: bool) {
        let (hooks, hook_problem) = self.source.check_hooks();
        let mut problems = BTreeSet::from_iter(hook_problem);
        let is_wanted = |folder: &Folder| Some(&folder.path) == wanted.as_ref();
        // Old folders are emptied first, because the new folder may be an old one by another name.
        specs.folders.retain_mut(|folder| {
            is_wanted(folder) || folder.remove_all().map_err(|it| problems.insert(it)).is_err()
        });

        let mut search = Search::new(&self.engine);
        let mut folder = specs.folders.iter_mut().find(|it| is_wanted(it));
        let mut drafts = Vec::from_iter(specs.devices.iter_mut().chain(specs.leases.values_mut()));
        for draft in drafts.iter_mut().filter(|draft| all || draft.problems.is_none()) {
            let (text, mut own) = spec::render(draft, &mut search, &hooks);
            draft.on_disk = folder.as_mut().zip(text).is_some_and(|(folder, text)| {
                folder.put(&draft.file, &text, S::MODE).map_err(|it| own.push(it)).is_ok()
            });
            draft.problems = Some(own);
        }
        problems.extend(drafts.iter().flat_map(|draft| draft.problems.iter().flatten().cloned()));
        // Until every plugin has answered after a start, a spec without a draft may still be right.
        if let Some(folder) = folder
            && !self.engine.is_discovering()
        {
            let kept = drafts.iter().filter(|it| it.on_disk).map(|draft| draft.file.as_str());
            problems.extend(folder.keep_only(&kept.collect()).err());
        }
        let before = std::mem::replace(&mut *lock(&self.problems), problems.clone());
        problems.difference(&before).for_each(|problem| tracing::warn!("{problem}"));
    }
}

impl Specs {
    fn is_in_use(&self) -> bool {
        !self.folders.is_empty() || !self.devices.is_empty()
    }
}
