//! What a container needs for its devices: their nodes, the driver's files, and variables.
//!
//! The plugins say what they want under the engine's lock. The files are looked for afterwards. A
//! search is used again only if nothing that it read has changed, so that no answer names a file
//! that an upgrade has removed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hostler_api::Problem;
use hostler_core::{Device, DeviceId, DeviceNode, Inventory, LeaseId, Options, Scope, and_list};
use hostler_engine::plugins::{DriverFile, Mount};
use hostler_engine::runtime::{lock, start_off_thread};
use hostler_engine::settings::Driver;
use hostler_engine::{Engine, NodeState, plugin_variables};
use hostler_linux::{DriverRoot, FileKind};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerEdits {
    pub variables: BTreeMap<String, String>,
    /// Every node of the devices, once.
    pub nodes: Vec<Passed>,
    pub mounts: Vec<Passed>,
    /// What is needed and not there.
    pub missing: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Passed {
    /// The path as a container runtime on the host sees it.
    pub host: PathBuf,
    pub container: PathBuf,
    pub read_only: bool,
}

/// Fails if a device or its own node has gone, or its plugin does not answer.
pub async fn container_edits(
    engine: &Engine,
    devices: &[DeviceId],
    options: &Options,
) -> Result<ContainerEdits, String> {
    let needs = Needs::of(&mut engine.state(), devices, options)?;
    Finder::default().start(engine, needs).await
}

/// Keeps its last search, since nearly every container needs the same files of the driver.
#[derive(Default)]
pub struct Finder {
    last: Arc<Mutex<Option<Search>>>,
}

impl Finder {
    /// Begins to look on another thread at once, so that the caller can do other work meanwhile.
    pub fn start(
        &self,
        engine: &Engine,
        needs: Needs,
    ) -> impl Future<Output = Result<ContainerEdits, String>> + use<> {
        let (new, last) = (Search::new(engine), self.last.clone());
        start_off_thread(move || {
            // The lock is not held during the search, which a hung file system could stall.
            let kept = lock(&last).take();
            let mut search =
                kept.filter(|it| it.driver == new.driver && it.is_current()).unwrap_or(new);
            let edits = search.resolve(&needs);
            *lock(&last) = Some(search);
            edits
        })
    }
}

/// What the plugins ask for, before anything has been looked for.
#[derive(Default)]
pub struct Needs {
    pub variables: BTreeMap<String, String>,
    /// Keyed by the path in the container.
    pub nodes: BTreeMap<PathBuf, DeviceNode>,
    absent_nodes: BTreeSet<PathBuf>,
    mounts: Vec<Mount>,
    driver_files: Vec<DriverFile>,
}

impl Needs {
    /// Only these devices' own plugins are asked: a container inherits no variable to be cleared.
    pub fn of(
        state: &mut NodeState,
        devices: &[DeviceId],
        options: &Options,
    ) -> Result<Self, String> {
        let inventory = state.ledger().inventory().clone();
        let locate = |id| inventory.position(id).ok_or_else(|| format!("{id} has gone"));
        let positions: BTreeSet<usize> = devices.iter().map(locate).collect::<Result<_, _>>()?;
        let mut needs = Self::default();
        for device in positions.iter().map(|&at| &inventory.devices()[at]) {
            needs.nodes.extend(device.nodes.iter().map(|node| (node.claim.clone(), node.clone())));
            needs.absent_nodes.extend(device.absent_nodes.iter().cloned());
        }
        for (plugin, devices) in by_plugin(&inventory, positions) {
            let asked = state.plugins.for_container(plugin, &devices, options)?;
            needs.variables.extend(plugin_variables::for_container(asked.variables));
            needs.mounts.extend(asked.mounts);
            needs.driver_files.extend(asked.driver_files);
        }
        Ok(needs)
    }

    /// For all of a lease's devices, with the variables that name the lease and them.
    pub fn of_lease(state: &mut NodeState, id: LeaseId) -> Result<Self, String> {
        let lease = state.lease(id).map_err(|refusal| refusal.error)?;
        let devices = Vec::from_iter(lease.devices().iter().map(|it| it.id.clone()));
        let options = lease.request.options.clone();
        let mut needs = Self::of(state, &devices, &options)?;
        let listed = Vec::from_iter(devices.iter().map(DeviceId::as_str)).join(",");
        needs.variables.insert("HOSTLER_LEASE".into(), id.to_string());
        needs.variables.insert("HOSTLER_DEVICES".into(), listed);
        Ok(needs)
    }
}

pub fn by_plugin(
    inventory: &Inventory,
    positions: impl IntoIterator<Item = usize>,
) -> BTreeMap<&str, Vec<&Device>> {
    let mut plugins: BTreeMap<&str, Vec<&Device>> = BTreeMap::new();
    for at in positions {
        plugins.entry(inventory.plugin(at)).or_default().push(&inventory.devices()[at]);
    }
    plugins
}

/// Looks up the node's files for one round of specs. It may block.
pub struct Search {
    driver: Driver,
    /// `None` on a simulated node without a driver root, which must not use this machine's driver.
    root: Option<DriverRoot>,
}

impl Search {
    pub fn new(engine: &Engine) -> Self {
        let driver = engine.settings().driver.clone();
        let folder = driver.folder().or(engine.simulation.is_none().then_some(Path::new("/")));
        Self { root: folder.map(DriverRoot::new), driver }
    }

    fn is_current(&self) -> bool {
        self.root.as_ref().is_none_or(DriverRoot::is_current)
    }

    pub fn resolve(&mut self, needs: &Needs) -> Result<ContainerEdits, String> {
        let mut edits = ContainerEdits { variables: needs.variables.clone(), ..Default::default() };
        let mut absent = needs.absent_nodes.clone();
        for DeviceNode { path, claim, scope, .. } in needs.nodes.values() {
            if path.exists() {
                let (host, container) = (self.driver.on_host(path), claim.clone());
                edits.nodes.push(Passed { host, container, read_only: false });
            } else if *scope == Scope::Control {
                absent.insert(claim.clone());
            } else {
                return Err(format!("the node {} has gone", claim.display()));
            }
        }
        if !absent.is_empty() {
            let absent = and_list(absent.iter().map(|path| path.display()));
            edits.missing.push(Problem::of_containers(
    format!("containers will lack {absent}, which the driver has not made"),
    "load the rest of its kernel modules and make their nodes at boot, since no container can",
));
        }
        let (mounts, missing) = self.mounts(needs);
        edits.mounts = mounts;
        if !missing.is_empty() {
            let (missing, root) = (and_list(missing), self.driver.root().display());
            edits.missing.push(Problem::of_containers(
                format!(
                    "containers will lack {missing}, which the driver root {root} does not have"
                ),
                "install the rest of the driver, or set driver.root to where it is",
            ));
        }
        Ok(edits)
    }

    /// Returns the mounts, sorted so that a folder comes before its contents, and the names of the
    /// required files that are missing.
    fn mounts(&mut self, needs: &Needs) -> (Vec<Passed>, Vec<String>) {
        let Some(root) = &mut self.root else { return (Vec::new(), Vec::new()) };
        let (mut mounts, mut missing) = (BTreeMap::new(), Vec::new());
        let mut pass = |found: &Path, container: PathBuf, read_only| {
            let host = self.driver.on_host(found);
            mounts.insert(container.clone(), Passed { host, container, read_only });
        };
        for Mount { host, within, container, read_only, required } in &needs.mounts {
            let granted =
                |found: &PathBuf| root.resolve(within).is_some_and(|it| found.starts_with(it));
            match root.resolve(host).filter(granted) {
                Some(found) => pass(&found, container.clone(), *read_only),
                None => missing.extend(required.then(|| host.display().to_string())),
            }
        }
        for DriverFile { kind, name, aliases, required } in &needs.driver_files {
            let Some(found) = root.find(*kind, name) else {
                missing.extend(required.then(|| name.clone()));
                continue;
            };
            for name in aliases.iter().chain([name]) {
                for folder in folders_in_container(*kind) {
                    pass(&found, Path::new(folder).join(name), true);
                }
            }
        }
        (mounts.into_values().collect(), missing)
    }
}

/// A library goes where loaders look without a cache, so nothing has to run `ldconfig` as root on
/// an image's contents. Debian's and Alpine's look in the first folder, and RHEL's in the second.
/// CUDA's images put the third on their path, ahead of any copy that their cache lists.
fn folders_in_container(kind: FileKind) -> &'static [&'static str] {
    match kind {
        FileKind::Library => &["/usr/lib", "/usr/lib64", "/usr/local/nvidia/lib64"],
        FileKind::Program => &["/usr/bin"],
        FileKind::Firmware => &["/lib/firmware"],
    }
}
