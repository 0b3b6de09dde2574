//! The hardware that plugins see: the real machine with its NVML worker, or a simulation.

mod closing;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use hostler_core::Device;
use hostler_linux::control::Controller;
use hostler_linux::nvml::{
    self, Event, LimitAction, LimitCall, Snapshot, Unavailable, Worker, mig,
};
use hostler_linux::{MemoryLimits, Region};
use hostler_sandbox::{Compiler, Hardware};
use hostler_sim::Simulation;

pub(crate) use self::closing::ClosedDriver;
use self::closing::Closing;
use crate::settings::Settings;

/// The subcommands by which the daemon starts itself as a worker.
pub const NVML_WORKER: &str = "nvml-worker";
pub const CONTROL_WORKER: &str = "control-worker";
pub const COMPILE_WORKER: &str = "compile-worker";

/// The running binary, even if an upgrade has replaced its file.
pub(crate) const MYSELF: &str = "/proc/self/exe";

/// This is well within a call's deadline, so that a slow driver is not blamed on a plugin.
const NVML_TIMEOUT: Duration = Duration::from_secs(8);

/// A job waits this long for each call that concerns its cap, and then starts without it.
const LIMIT_TIMEOUT: Duration = Duration::from_secs(5);

pub fn compiler() -> Compiler {
    Compiler::Child { program: MYSELF.into(), args: vec![COMPILE_WORKER.into()] }
}

/// The partitions of a card have one driver, so its actions go by one name.
fn card_name(device: &Device) -> &str {
    device.pci.as_deref().unwrap_or(device.id.as_str())
}

#[derive(Clone)]
pub enum Machine {
    Real { root: PathBuf, driver: Arc<Driver> },
    Simulated(Arc<Simulation>),
}

pub struct Driver {
    worker: Worker,
    controller: Controller,
    /// Callers of the worker hold the read lock, so that no worker starts once this is set.
    suspended: RwLock<bool>,
    /// The number of [`DriverGuard`]s. While one exists, the worker may run although suspended.
    guards: AtomicUsize,
    closing: Closing,
}

/// Allows the use of the driver during maintenance, until it is released or dropped.
pub(crate) struct DriverGuard(Option<Arc<Driver>>);

impl DriverGuard {
    /// Returns once the devices are closed again. It may block.
    pub fn release(mut self) {
        if let Some(driver) = self.0.take() {
            driver.release_guard();
        }
    }
}

impl Drop for DriverGuard {
    fn drop(&mut self) {
        if let Some(driver) = self.0.take() {
            tokio::task::spawn_blocking(move || driver.release_guard());
        }
    }
}

impl Driver {
    fn release_guard(&self) {
        let suspended = self.suspended.write().unwrap_or_else(PoisonError::into_inner);
        if self.guards.fetch_sub(1, Ordering::SeqCst) == 1 && *suspended {
            self.worker.stop();
        }
    }
}

/// The limits that the driver keeps for one of its devices.
struct DriverLimits<'a> {
    driver: &'a Driver,
    device: &'a str,
    controller: &'static str,
}

impl DriverLimits<'_> {
    fn call(&self, cgroup: &Path, action: LimitAction) -> Result<Option<u64>, String> {
        let call = LimitCall { gpu: self.device.into(), cgroup: cgroup.into(), action };
        self.driver.worker.memory_limit(call, LIMIT_TIMEOUT)
    }
}

impl MemoryLimits for DriverLimits<'_> {
    fn controller(&self) -> &'static str {
        self.controller
    }

    fn get(&self, cgroup: &Path) -> Result<Option<u64>, String> {
        self.call(cgroup, LimitAction::Get)
    }

    fn set(&self, cgroup: &Path, bytes: Option<u64>) -> Result<(), String> {
        self.call(cgroup, LimitAction::Set(bytes)).map(drop)
    }
}

impl Machine {
    pub fn real(settings: &Settings) -> Self {
        let mut args = vec![OsString::from(NVML_WORKER)];
        args.extend(
            settings.nvml.library.iter().flat_map(|path| ["--library".into(), path.into()]),
        );
        let driver_root = settings.driver.folder().filter(|folder| *folder != Path::new("/"));
        args.extend(driver_root.iter().flat_map(|path| ["--driver-root".into(), path.into()]));
        args.extend(["--discovery-root".into(), settings.discovery.root.clone().into()]);
        let worker = Worker::new(MYSELF.into(), args);
        let root = settings.discovery.root.clone();
        let controller = Controller::new(MYSELF.into(), vec![CONTROL_WORKER.into()], root);
        let driver = Driver {
            worker,
            controller,
            suspended: RwLock::new(false),
            guards: AtomicUsize::new(0),
            closing: Closing::default(),
        };
        Self::Real { root: settings.discovery.root.clone(), driver: Arc::new(driver) }
    }

    pub fn kernel_log(&self) -> PathBuf {
        match self {
            Self::Real { root, .. } => root.join("dev/kmsg"),
            Self::Simulated(simulation) => simulation.kernel_log(),
        }
    }

    /// Returns the hardware for discovery, which asks the driver again at each call.
    pub fn hardware(&self) -> Hardware {
        let machine = self.clone();
        self.hardware_with(move || machine.ask_driver())
    }

    /// Returns the hardware for health checks, with the driver's last snapshot. A check must not
    /// wait, because a kernel log line may be about a driver that hangs.
    pub(crate) fn cached_hardware(&self) -> Hardware {
        let machine = self.clone();
        self.hardware_with(move || machine.latest())
    }

    fn hardware_with(
        &self,
        nvml: impl Fn() -> Result<Arc<Snapshot>, Unavailable> + Send + Sync + 'static,
    ) -> Hardware {
        let machine = self.clone();
        let mig = move |gpu: &str, action, timeout| machine.mig(gpu, action, timeout);
        match self {
            Self::Real { root, driver } => {
                let driver = driver.clone();
                Hardware {
                    mig: Some(Arc::new(mig)),
                    control: Some(Arc::new(move |device, action, deadline| {
                        driver.controller.act(card_name(device), action, deadline)
                    })),
                    ..Hardware::new(root.clone(), nvml)
                }
            }
            Self::Simulated(simulation) => {
                let [nodes, kernel, tools, files] = [(); 4].map(|()| simulation.clone());
                Hardware {
                    control: Some(Arc::new(move |device, action, _| {
                        kernel.act(device.pci.as_deref(), action)
                    })),
                    mig: Some(Arc::new(mig)),
                    tools: Some(Arc::new(move |command| tools.tool(command))),
                    imitated: &Simulation::TOOLS,
                    stand_in: Some(Arc::new(move |claimed| nodes.stand_in(claimed))),
                    programs: simulation.programs(),
                    recorded_nodes: simulation.recorded_nodes(),
                    animator: Some(Arc::new(move |path, contents| files.animate(path, contents))),
                    ..Hardware::new(simulation.root().into(), nvml)
                }
            }
        }
    }

    /// Refreshes the driver's snapshot. It blocks for a few seconds at most.
    pub(crate) fn ask_driver(&self) -> Result<Arc<Snapshot>, Unavailable> {
        if let Self::Real { driver, .. } = self {
            let suspended = driver.suspended.read().unwrap_or_else(PoisonError::into_inner);
            if *suspended && driver.guards.load(Ordering::SeqCst) == 0 {
                return Err(Unavailable::Failed("the node is in maintenance".into()));
            }
            if !self.is_driver_closed() {
                driver.worker.refresh(NVML_TIMEOUT);
            }
        }
        self.latest()
    }

    fn mig(&self, gpu: &str, action: mig::Action, timeout: Duration) -> mig::Answer {
        let driver = match self {
            Self::Real { driver, .. } => driver,
            Self::Simulated(simulation) => return simulation.mig(gpu, action),
        };
        let suspended = driver.suspended.read().unwrap_or_else(PoisonError::into_inner);
        if self.is_driver_closed() || *suspended && driver.guards.load(Ordering::SeqCst) == 0 {
            return Err(mig::Error::Failed("NVML is closed for a maintenance or a reset".into()));
        }
        driver.worker.mig(gpu, action, timeout)
    }

    /// Whether a write or an ioctl that was given up is still in the device's driver.
    pub(crate) fn has_stuck_action(&self, device: &Device) -> bool {
        let Self::Real { driver, .. } = self else { return false };
        driver.controller.stuck_on(card_name(device)).is_some()
    }

    /// Finds who can limit the memory of a device that has these `regions` in the kernel, or says
    /// why nobody can. It blocks for a few seconds at most.
    pub(crate) fn memory_limits<'a>(
        &'a self,
        device: &'a str,
        mut regions: Vec<Region>,
    ) -> Result<Box<dyn MemoryLimits + 'a>, String> {
        let Self::Real { driver, .. } = self else { return Err("the node is simulated".into()) };
        let snapshot = match self.latest() {
            // Just after a start, the driver has not answered yet.
            Err(Unavailable::Failed(_)) if !driver.worker.has_answered() => self.ask_driver(),
            latest => latest,
        };
        if snapshot.as_ref().is_ok_and(|it| it.lists(device)) {
            let controller = nvml::limit_controller(!regions.is_empty());
            return Ok(Box::new(DriverLimits { driver, device, controller }));
        }
        match (regions.pop(), snapshot) {
            (Some(region), _) if regions.is_empty() => Ok(Box::new(region)),
            (Some(_), _) => {
                Err("the kernel divides the device's memory into several regions".into())
            }
            (None, Err(Unavailable::Failed(why))) => Err(why),
            (None, _) => {
                Err("neither the driver nor the kernel can cap this device's memory".into())
            }
        }
    }

    /// Waits until the driver has started, for a command that asks only once. It can take minutes.
    pub fn wait_for_driver(&self) {
        if let Self::Real { driver, .. } = self {
            driver.worker.wait_for_start();
        }
    }

    /// Whether a device may be missing from the driver's list only because it is being started.
    pub(crate) fn is_starting(&self, id: &str) -> bool {
        let Self::Real { driver, .. } = self else { return false };
        driver.worker.latest().is_ok_and(|snapshot| snapshot.is_starting() && !snapshot.lists(id))
    }

    fn latest(&self) -> Result<Arc<Snapshot>, Unavailable> {
        match self {
            Self::Real { driver, .. } => {
                driver.closing.frozen().unwrap_or_else(|| driver.worker.latest())
            }
            Self::Simulated(simulation) => simulation.nvml(),
        }
    }

    /// The vendors' libraries that the host itself has loaded, each with its version.
    pub fn libraries(&self) -> BTreeMap<String, String> {
        let Self::Real { driver, .. } = self else { return BTreeMap::new() };
        let version = driver.worker.latest().ok().and_then(|latest| latest.library_version.clone());
        version.map(|version| ("nvml".into(), version)).into_iter().collect()
    }

    pub(crate) fn on_driver_event(&self, handler: impl Fn(Event) + Send + Sync + 'static) {
        if let Self::Real { driver, .. } = self {
            driver.worker.on_event(handler);
        }
    }

    /// Closes the devices and keeps them closed, or allows the driver again. It may block. Returns
    /// the worker's pid if the worker is stuck in the kernel.
    pub(crate) fn suspend_driver(&self, suspended: bool) -> Option<u32> {
        let Self::Real { driver, .. } = self else { return None };
        *driver.suspended.write().unwrap_or_else(PoisonError::into_inner) = suspended;
        if !suspended {
            return None;
        }
        driver.worker.stop();
        driver.worker.pid()
    }

    /// Whether NVML cannot be asked, because of a maintenance.
    pub(crate) fn is_driver_suspended(&self) -> bool {
        let Self::Real { driver, .. } = self else { return false };
        driver.suspended.try_read().map_or(true, |suspended| *suspended)
    }

    /// Starts the driver although the node is in maintenance. It can block for minutes.
    pub(crate) fn hold_driver(&self) -> DriverGuard {
        let Self::Real { driver, .. } = self else { return DriverGuard(None) };
        driver.guards.fetch_add(1, Ordering::SeqCst);
        driver.worker.wait_for_start();
        DriverGuard(Some(driver.clone()))
    }

    pub fn stop(&self) {
        if let Self::Real { driver, .. } = self {
            driver.worker.stop();
        }
    }
}
