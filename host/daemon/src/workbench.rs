//! The daemon's configuration, sandbox and hardware without the daemon, for commands that run a
//! plugin once. It takes no lock, and touches no store, socket or cgroup.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hostler_core::{Inventory, Queues};
use hostler_engine::hardware::Machine;
use hostler_engine::settings::{Paths, Settings};
use hostler_engine::{Error, hardware};
use hostler_sandbox::{BUNDLED, Hardware, Interface, LoadError, Plugin, Sandbox, Source};
use hostler_sim::{Node, Simulation};
use rustix::fs::{Access, access};
use tempfile::TempDir;

use crate::config::{Config, ConfigFiles, Loaded, Options};

pub struct Workbench {
    pub hardware: Hardware,
    /// Where the node's kernel log is read.
    pub kernel_log: PathBuf,
    pub paths: Paths,
    settings: Settings,
    sandbox: Sandbox,
    machine: Machine,
    scratch: TempDir,
}

impl Workbench {
    /// Of the options, only `config`, `simulate` and `run_programs` matter.
    pub fn open(options: &Options) -> Result<Self, Error> {
        let Loaded { config, paths, files, .. } = Config::load(options)?;
        let settings = config.settings();
        let (simulated, scratch) = (options.simulated_node()?, scratch_folder()?);

        // A cache is safe to share, but a daemon's state folder is its own.
        let is_shared = !paths.cache.starts_with(&paths.state)
            && access(&paths.cache, Access::WRITE_OK).is_ok();
        let cache = if is_shared { paths.cache.clone() } else { scratch.path().join("cache") };
        let sandbox = Sandbox::new(&cache, hardware::compiler());
        let sandbox = sandbox.map_err(|error| Error::Unusable(error.to_string()))?;

        let machine = match simulated {
            Some(node) => Machine::Simulated(Arc::new(node.build(&scratch.path().join("sim"))?)),
            None => {
                settings.check_root().map_err(|invalid| files.locate(invalid))?;
                Machine::real(&settings)
            }
        };
        let (mut hardware, kernel_log) = (machine.hardware(), machine.kernel_log());
        // Only the daemon knows whether a job is using a device.
        if matches!(machine, Machine::Real { .. }) {
            hardware.control = None;
        }
        Ok(Self { hardware, kernel_log, paths, settings, sandbox, machine, scratch })
    }

    /// Another simulated node with a configuration of its own, whose errors name `file`. It shares
    /// this bench's compile cache, so it must not outlive this bench.
    pub fn variant(&self, file: &Path, config: &str, node: Node) -> Result<Self, Error> {
        let settings = ConfigFiles::alone(file, config).parse()?.settings();
        let scratch = scratch_folder()?;
        let machine = Machine::Simulated(Arc::new(node.build(&scratch.path().join("sim"))?));
        let (hardware, kernel_log) = (machine.hardware(), machine.kernel_log());
        let (paths, sandbox) = (self.paths.clone(), self.sandbox.clone());
        Ok(Self { hardware, kernel_log, paths, settings, sandbox, machine, scratch })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// `None` on real hardware.
    pub fn simulation(&self) -> Option<Arc<Simulation>> {
        let Machine::Simulated(simulation) = &self.machine else { return None };
        Some(simulation.clone())
    }

    /// Waits until the driver has started the node's devices, which can take minutes.
    pub fn wait_for_driver(&self) {
        self.machine.wait_for_driver();
    }

    /// Simulates a second node, which lasts until the next call.
    pub fn simulate(&self, node: impl AsRef<OsStr>) -> Result<Hardware, Error> {
        let folder = self.scratch.path().join("second");
        Ok(Machine::Simulated(Arc::new(Node::parse(node.as_ref())?.build(&folder)?)).hardware())
    }

    /// Loads a plugin with the configured settings, limits and grant, or with every grant if
    /// `grant_all`. If the plugin uses NVML, this waits until the driver has started.
    pub fn load(&self, source: Source, grant_all: bool) -> Result<Plugin, LoadError> {
        let manifest = source.manifest();
        let mut config = self.settings.plugins.get(&manifest.name).cloned().unwrap_or_default();
        if grant_all {
            config.grant = manifest.capabilities.requests();
        }
        let plugin = self.sandbox.load(source, &config)?;
        if plugin.manifest().capabilities.nvml {
            self.wait_for_driver();
        }
        Ok(plugin)
    }

    pub fn queues(&self) -> Queues {
        self.settings.queues()
    }

    /// Gives devices their labels, and says which may be shared.
    pub fn annotate(&self, inventory: &mut Inventory) {
        self.settings.annotate(inventory);
    }

    /// The bundled plugins that find devices.
    pub fn bundled_vendors(&self) -> Result<Vec<Plugin>, Error> {
        self.bundled(&[Interface::Discovery])
    }

    /// The bundled plugins that export any of these.
    pub fn bundled(&self, interfaces: &[Interface]) -> Result<Vec<Plugin>, Error> {
        let mut plugins = Vec::new();
        for (name, bytes) in BUNDLED {
            let refused = |error| Error::Unusable(format!("cannot load plugin {name}: {error}"));
            let source = Source::bundled(bytes).map_err(refused)?;
            if interfaces.iter().any(|interface| source.exports().contains(interface)) {
                plugins.push(self.load(source, false).map_err(refused)?);
            }
        }
        Ok(plugins)
    }
}

fn scratch_folder() -> Result<TempDir, Error> {
    let private = Permissions::from_mode(0o700);
    let scratch = tempfile::Builder::new().prefix("hostler-").permissions(private).tempdir();
    scratch.map_err(Error::file("make a folder in", &std::env::temp_dir()))
}

impl Drop for Workbench {
    fn drop(&mut self) {
        self.machine.stop();
    }
}
