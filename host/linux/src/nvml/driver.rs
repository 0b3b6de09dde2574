//! Loads NVML, and joins what it says of each GPU into a snapshot. It runs only in the worker process.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::callers::Callers;
use super::events::Sink;
use super::fabric_manager::FabricManager;
use super::library::{self, Installed};
use super::memory_limits::{self, LimitAnswer, LimitCall};
use super::probe::{Probe, ProbeResult};
use super::{Answer, Fault, Gpu, Peer, Snapshot, Unavailable, mig};
use crate::{DriverRoot, FileKind};

/// Driver packages often lack the name without a version.
pub(crate) const LIBRARY: &str = "libnvidia-ml.so.1";
/// How long a snapshot waits for a slow GPU. It is counted from the last answer about any GPU,
/// because the driver may serve them in turn.
const TIMEOUT: Duration = Duration::from_secs(2);
/// A GPU that nobody had open must first be started.
const FIRST_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Driver {
    /// Never shut down: the process's end does that, and the wrapper's destructor can hang in the
    /// driver or panic.
    nvml: &'static Nvml,
    library: PathBuf,
    installed: Option<Installed>,
    sink: Sink,
    probes: Vec<Probe>,
    callers: Callers,
    /// The GPUs of the last snapshot.
    last: Vec<Gpu>,
    /// The PCIe path between two addresses, which is asked for once.
    levels: HashMap<[String; 2], u32>,
}

fn library_in(root: &Path) -> Result<PathBuf, Unavailable> {
    DriverRoot::new(root).find(FileKind::Library, LIBRARY).ok_or_else(|| {
        Unavailable::Absent(format!(
            "NVIDIA's library {LIBRARY} is not in the driver root {}; install the NVIDIA driver \
             there, or correct [driver] in hostler.toml",
            root.display()
        ))
    })
}

impl Driver {
    pub fn load(
        library: Option<&Path>,
        root: Option<&Path>,
        sink: Sink,
    ) -> Result<Self, Unavailable> {
        let library = &match (library, root) {
            (None, Some(root)) => library_in(root)?,
            _ => library.unwrap_or(Path::new(LIBRARY)).to_owned(),
        };
        match Nvml::builder().lib_path(library.as_os_str()).init() {
            Ok(nvml) => Ok(Self {
                nvml: Box::leak(Box::new(nvml)),
                library: library.into(),
                installed: Installed::find(library),
                sink,
                probes: Vec::new(),
                callers: Callers::default(),
                last: Vec::new(),
                levels: HashMap::new(),
            }),
            Err(NvmlError::LibloadingError(error)) => {
                let why = format!(
                    "cannot load NVIDIA's library {} ({error}); install the NVIDIA driver, or set \
                     `nvml.library` in hostler.toml to the library's path",
                    library.display()
                );
                let installed = library.is_absolute() && library.exists();
                Err(if installed { Unavailable::Failed(why) } else { Unavailable::Absent(why) })
            }
            Err(NvmlError::FailedToLoadSymbol(error)) => Err(Unavailable::Failed(format!(
                "{} is not NVIDIA's management library ({error}); set `nvml.library` in \
                 hostler.toml to the path of {LIBRARY}",
                library.display()
            ))),
            Err(error) => Err(unavailable(library, "start", error)),
        }
    }

    /// Whether a job that starts now would load another library than this process has.
    pub fn is_outdated(&self) -> bool {
        self.installed.as_ref().is_some_and(Installed::is_replaced)
    }

    pub fn snapshot(&mut self, fabric_manager: &mut FabricManager) -> Answer {
        let count = self
            .nvml
            .device_count()
            .map_err(|error| unavailable(&self.library, "count the GPUs", error))?;
        let results = self.ask_probes(count)?;
        let slow = Vec::from_iter((0..count).filter(|index| !results.contains_key(index)));
        let (mut gpus, mut devices, mut faults) = (Vec::new(), HashMap::new(), Vec::new());
        for (index, result) in results {
            match result {
                Ok((gpu, device)) => {
                    gpus.push(gpu);
                    devices.insert(index, device);
                }
                Err(fault) => faults.push((index, fault)),
            }
        }
        // Indexes shift when a GPU goes, and it is then another that is slow or fails at this one.
        let is_listed = |gpus: &[Gpu], old: &Gpu| {
            gpus.iter().any(|gpu| gpu.uuid == old.uuid || gpu.pci == old.pci)
        };
        for index in slow {
            match self.probes[index as usize].last_answer() {
                Ok(gpu) if is_listed(&gpus, &gpu) => faults.push((index, Fault::Unresponsive)),
                Ok(gpu) => gpus.push(gpu),
                Err(fault) => faults.push((index, fault)),
            }
        }
        for last in self.last.drain(..) {
            if faults.iter().any(|(index, _)| *index == last.index) && !is_listed(&gpus, &last) {
                gpus.push(Gpu { peers: Vec::new(), ..last });
            }
        }
        gpus.sort_by_key(|gpu| gpu.index);
        self.add_peers(&mut gpus, &devices);
        fabric_manager.add_state(&mut gpus);
        let driver_version = self.nvml.sys_driver_version().unwrap_or_else(|_| "unknown".into());
        let library_version = self.nvml.sys_nvml_version().ok();
        let mut snapshot = Snapshot { driver_version, library_version, gpus, failures: Vec::new() };
        for (index, fault) in &faults {
            snapshot.fail(*index, fault);
        }
        self.last.clone_from(&snapshot.gpus);
        Ok(snapshot)
    }

    /// Calls `reply` later, unless it returns an error.
    pub fn memory_limit(
        &mut self,
        call: LimitCall,
        reply: impl FnOnce(LimitAnswer) + Send + 'static,
    ) -> Result<(), String> {
        let gpu = self.last.iter().find(|gpu| gpu.uuid == call.gpu);
        let (nvml, gpu) = (self.nvml, gpu.ok_or("NVML does not list the GPU")?);
        let index = gpu.index;
        self.callers.call(&gpu.uuid, move || reply(memory_limits::perform(nvml, index, &call)))
    }

    /// Calls `reply` later, unless it returns an error.
    pub fn mig(
        &mut self,
        call: mig::Call,
        reply: impl FnOnce(mig::Answer) + Send + 'static,
    ) -> Result<(), String> {
        let (nvml, uuid) = (self.nvml, call.uuid.clone());
        let Some(changed) = self.probes.get(call.index as usize).map(Probe::changed) else {
            // Nothing watches any GPU yet, and nothing must until this is done.
            reply(mig::perform(nvml, &call));
            return Ok(());
        };
        self.callers.call(&uuid, move || {
            let answer = mig::perform(nvml, &call);
            changed.fetch_or(call.action != mig::Action::Read, Ordering::SeqCst);
            reply(answer);
        })
    }

    /// A GPU that is still in an earlier call is not waited for again.
    fn ask_probes(&mut self, count: u32) -> Result<BTreeMap<u32, ProbeResult>, Unavailable> {
        let timeout = if self.probes.is_empty() { FIRST_TIMEOUT } else { TIMEOUT };
        self.probes.truncate(count as usize);
        for index in (0..count).skip(self.probes.len()) {
            let probe = Probe::start(self.nvml, index, Arc::clone(&self.sink));
            self.probes.push(probe.map_err(|error| {
                Unavailable::Failed(format!("the NVML worker cannot start a thread: {error}"))
            })?);
        }
        let (reply, replies) = mpsc::channel();
        self.probes.iter().for_each(|probe| probe.ask(reply.clone()));
        drop(reply);
        Ok(std::iter::from_fn(|| replies.recv_timeout(timeout).ok()).collect())
    }

    /// Asks only about `devices`, which have just answered.
    fn add_peers(&mut self, gpus: &mut [Gpu], devices: &HashMap<u32, Device>) {
        for (a, b) in (0..gpus.len()).flat_map(|b| (0..b).map(move |a| (a, b))) {
            let pair = [a, b].map(|gpu| gpus[gpu].pci.clone());
            let ask = || {
                let [one, other] = [a, b].map(|gpu| devices.get(&gpus[gpu].index));
                Some(self.nvml.topology_common_ancestor(one?, other?).ok()?.as_c())
            };
            let Some(level) = self.levels.get(&pair).copied().or_else(ask) else { continue };
            self.levels.insert(pair, level);
            for (from, to) in [(a, b), (b, a)] {
                let peer = Peer { index: gpus[to].index, level };
                gpus[from].peers.push(peer);
            }
        }
    }
}

fn unavailable(library: &Path, action: &str, error: NvmlError) -> Unavailable {
    match error {
        NvmlError::DriverNotLoaded => Unavailable::Absent(
            "NVIDIA's library is installed, but its driver is not loaded; if this node has NVIDIA \
             GPUs, run `modprobe nvidia`"
                .into(),
        ),
        NvmlError::LibraryNotFound => Unavailable::Absent(
            "NVIDIA's library cannot find the rest of the driver; install the NVIDIA driver".into(),
        ),
        NvmlError::LibRmVersionMismatch => Unavailable::Absent(format!(
            "NVIDIA's library, version {}, does not match the loaded kernel module, as after an \
             upgrade; run `hostler maintenance begin`, then reload the module or reboot",
            library::version(library).as_deref().unwrap_or("unknown")
        )),
        NvmlError::NoPermission | NvmlError::OperatingSystem => Unavailable::Failed(format!(
            "NVML is not allowed to {action}; check that the daemon can open /dev/nvidiactl"
        )),
        _ => Unavailable::Failed(format!(
            "NVML cannot {action} ({error}); see `nvidia-smi` and the kernel log"
        )),
    }
}
