//! Loads a plugin: checks its grant, and compiles it, either at once or at its first call.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use hostler_core::Event;
use hostler_linux::nvml::Unavailable;
use sha2::{Digest, Sha256};
use wasmtime::component::Linker;

use crate::actions::ActionLog;
use crate::compile::{self, Cache};
use crate::config::check_programs;
use crate::grant::Grant;
use crate::imports::{self, Linked, Profile, State};
use crate::manifest::pci_vendor;
use crate::signing::Signer;
use crate::status::StatusTracker;
use crate::text::sanitised;
use crate::ticker::Ticker;
use crate::{
    Compiler, Fault, Hardware, Interface, Limits, LoadError, Manifest, PluginConfig, PluginStatus,
    SandboxError, Source, is_transient, signatures,
};

/// The engine, the compiler and the cache, which all plugins share.
#[derive(Clone)]
pub struct Sandbox(Arc<Shared>);

struct Shared {
    linker: Linker<State>,
    ticker: Ticker,
    cache: Option<Cache>,
    compiler: Compiler,
    action_log: OnceLock<Arc<ActionLog>>,
}

/// A plugin with its grant. The module of each interface adds the method that makes an instance.
#[derive(Clone)]
pub struct Plugin(Arc<Loaded>);

struct Loaded {
    sandbox: Sandbox,
    profile: Arc<Profile>,
    digest: String,
    signers: Vec<Signer>,
    is_bundled: bool,
    exports: Vec<Interface>,
    tracker: StatusTracker,
    linked: OnceLock<Linked>,
    /// The source of a plugin that is compiled only at its first call.
    deferred: Option<Mutex<Source>>,
    /// Why that compilation last failed, and when it may be tried again.
    failure: Mutex<Option<(String, Instant)>>,
}

impl Sandbox {
    /// Compiled plugins are kept in the folder `cache`, which is made if it is missing.
    pub fn new(cache: &Path, compiler: Compiler) -> Result<Self, SandboxError> {
        let failed = |error| SandboxError::Engine(format!("{error:#}"));
        let engine = compile::engine().map_err(failed)?;
        Ok(Self(Arc::new(Shared {
            cache: Cache::open(cache, &engine)?,
            linker: imports::linker(&engine).map_err(failed)?,
            ticker: Ticker::start(engine).map_err(SandboxError::Ticker)?,
            compiler,
            action_log: OnceLock::new(),
        })))
    }

    /// Only the first call has an effect.
    pub fn on_action(&self, log: impl Fn(Event) + Send + Sync + 'static) {
        self.0.action_log.get_or_init(|| Arc::new(log));
    }

    /// Blocks while the plugin is compiled, unless it is in the cache. None of its code is run.
    pub fn load(&self, source: Source, config: &PluginConfig) -> Result<Plugin, LoadError> {
        let manifest = source.manifest.clone();
        Grant::check_entries(&manifest, &config.grant)?;
        check_programs(&manifest, &config.programs)?;
        let grant = if source.bundled {
            Grant::bundled(&manifest)
        } else {
            Grant::from_operator(&manifest, &config.grant)?
        };
        let signers = source.signers.clone();
        let (digest, exports) = (source.digest.clone(), source.exports.clone());
        let is_bundled = source.bundled;
        // Most nodes have one vendor's hardware, so the others' plugins are never even compiled.
        let (linked, deferred) = if source.bundled && !manifest.hardware.is_empty() {
            (OnceLock::new(), Some(Mutex::new(source)))
        } else {
            (OnceLock::from(self.link(&source, &config.limits)?), None)
        };
        let settings = imports::flatten(&config.settings);
        Ok(Plugin(Arc::new(Loaded {
            sandbox: self.clone(),
            profile: Arc::new(Profile { manifest, config: config.clone(), grant, settings }),
            digest,
            signers,
            is_bundled,
            exports,
            tracker: StatusTracker::default(),
            linked,
            deferred,
            failure: Mutex::default(),
        })))
    }

    fn link(&self, source: &Source, limits: &Limits) -> Result<Linked, LoadError> {
        let Shared { linker, cache, compiler, .. } = &*self.0;
        let component =
            compile::component(linker.engine(), compiler, cache.as_ref(), source, limits)
                .map_err(LoadError::Compile)?;
        let mismatch = |error| LoadError::Link(sanitised(&format!("{error:#}")));
        let linked = linker.instantiate_pre(&component).map_err(mismatch)?;
        for &interface in &source.exports {
            signatures::check(&linked, interface).map_err(mismatch)?;
        }
        Ok(linked)
    }
}

impl Plugin {
    pub fn manifest(&self) -> &Manifest {
        &self.0.profile.manifest
    }

    /// The file's SHA-256, as `sha256sum` prints it.
    pub fn digest(&self) -> &str {
        &self.0.digest
    }

    /// The trusted keys that had signed its file when it was loaded.
    pub fn signers(&self) -> &[Signer] {
        &self.0.signers
    }

    /// Changes with anything that could make it give the same device another id: its code, its
    /// settings and the host's version.
    pub fn fingerprint(&self) -> String {
        let (host, settings) = (env!("CARGO_PKG_VERSION"), &self.config().settings);
        format!("{:x}", Sha256::digest(format!("{host} {} {settings}", self.0.digest)))
    }

    /// Whether this configuration would still grant a dropped-in plugin all that it asks for.
    pub fn is_granted_by(&self, config: &PluginConfig) -> bool {
        Grant::from_operator(self.manifest(), &config.grant).is_ok()
    }

    /// What it was loaded with.
    pub fn config(&self) -> &PluginConfig {
        &self.0.profile.config
    }

    pub fn exports(&self, interface: Interface) -> bool {
        self.0.exports.contains(&interface)
    }

    /// Whether it is a bundled plugin that [gives way](crate::gives_way).
    pub fn gives_way(&self) -> bool {
        self.0.is_bundled && crate::gives_way(&self.manifest().name)
    }

    /// Whether the operator decides what it lists, by its file or by its settings, and it does not
    /// give way itself.
    pub fn is_operators(&self) -> bool {
        !self.0.is_bundled || !self.gives_way() && !self.config().settings.is_empty()
    }

    /// A caller on a virtual clock needs this, because the real clock times a quarantine.
    pub fn disable_quarantine(&self) {
        self.0.tracker.disable_quarantine();
    }

    /// Never waits for a running call.
    pub fn status(&self) -> PluginStatus {
        self.0.tracker.status(Instant::now())
    }

    pub(crate) fn profile(&self) -> &Arc<Profile> {
        &self.0.profile
    }

    pub(crate) fn tracker(&self) -> &StatusTracker {
        &self.0.tracker
    }

    pub(crate) fn action_log(&self) -> Option<Arc<ActionLog>> {
        self.0.sandbox.0.action_log.get().cloned()
    }

    pub(crate) fn ticker(&self) -> &Ticker {
        &self.0.sandbox.0.ticker
    }

    /// Blocks while a deferred plugin is compiled. A failed compilation is tried again later, but
    /// only for a call that `may_wait`.
    pub(crate) fn linked(&self, may_wait: bool) -> Result<&Linked, Fault> {
        let failure = || self.0.failure.lock().unwrap_or_else(PoisonError::into_inner);
        let known = || match (self.0.linked.get(), &*failure()) {
            (Some(linked), _) => Some(Ok(linked)),
            (None, Some((why, retry))) if !may_wait || Instant::now() < *retry => {
                Some(Err(Fault::Unloadable(why.clone())))
            }
            (None, _) => None,
        };
        if let Some(outcome) = known() {
            return outcome;
        }
        let deferred =
            self.0.deferred.as_ref().ok_or(Fault::Unloadable("it has no code".into()))?;
        let source = deferred.lock().unwrap_or_else(PoisonError::into_inner);
        // Another thread may have compiled it meanwhile.
        known().unwrap_or_else(|| match self.0.sandbox.link(&source, &self.config().limits) {
            Ok(linked) => Ok(self.0.linked.get_or_init(|| linked)),
            Err(error) => {
                let pause = Duration::from_secs(if error.is_transient() { 1 } else { 300 });
                *failure() = Some((error.to_string(), Instant::now() + pause));
                Err(Fault::Unloadable(error.to_string()))
            }
        })
    }

    /// Whether the plugin is not configured, and this node has none of its manifest's hardware, or
    /// else the operator has turned its discovery off.
    pub(crate) fn is_idle_on(&self, hardware: &Hardware) -> bool {
        let Profile { manifest, config, settings, .. } = &*self.0.profile;
        if config.skip_discovery {
            return true;
        }
        let is_absent = |entry: &String| {
            let by_vendor = pci_vendor(entry).map(|vendor| hardware.has_vendor(vendor));
            match by_vendor.unwrap_or_else(|| hardware.has(entry)) {
                Ok(has) => !has,
                Err(error) => !is_transient(&error),
            }
        };
        // NVML may have GPUs that sysfs does not show, as under WSL. A plugin that has run asks
        // NVML itself, and asking twice would double the wait for a slow driver.
        let lacks_nvml = || {
            self.0.linked.get().is_none()
                && matches!((hardware.nvml)(), Err(Unavailable::Absent(_)))
        };
        !manifest.hardware.is_empty()
            && settings.is_empty()
            && config.programs.is_empty()
            && manifest.hardware.iter().all(is_absent)
            && (!manifest.capabilities.nvml || lacks_nvml())
    }
}

/// Equal if they come from the same load.
impl PartialEq for Plugin {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plugin").field("manifest", self.manifest()).finish_non_exhaustive()
    }
}
