//! One thread for each GPU, so that a call that never returns costs that GPU alone.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use hostler_core::Value;
use nvml_wrapper::{Device, Nvml};

use super::answer::{required, unsupported};
use super::describe::{self, Cache};
use super::events::{Sink, Watch};
use super::{Fault, Gpu, START_TIMEOUT};

/// Until then a GPU that has not answered is only slow, as a busy one can be.
const UNRESPONSIVE_AFTER: Duration = Duration::from_secs(10);
/// Listing a busy card's instances has been seen to take ten seconds by itself.
const UNRESPONSIVE_AFTER_WITH_MIG: Duration = Duration::from_secs(30);

pub type ProbeResult = Result<(Gpu, Device<'static>), Fault>;

pub struct Probe {
    requests: Sender<Sender<(u32, ProbeResult)>>,
    progress: Arc<Mutex<Progress>>,
    changed: Arc<AtomicBool>,
}

#[derive(Default)]
struct Progress {
    /// When the request that is still open was made.
    asked: Option<Instant>,
    last: Option<Result<Gpu, Fault>>,
}

/// What a probe keeps of a GPU that answers.
#[derive(Default)]
struct GpuState {
    cache: Cache,
    /// The watch is `None` if the GPU has no events.
    watched: Option<(Identity, Option<Watch>)>,
}

/// A GPU's UUID, PCI address and MIG mode. A change of mode may reset it, and so end its events.
type Identity = (String, String, Option<Value>);

impl Probe {
    pub fn start(nvml: &'static Nvml, index: u32, sink: Sink) -> io::Result<Self> {
        let (requests, inbox) = mpsc::channel::<Sender<_>>();
        let progress = Arc::new(Mutex::new(Progress::default()));
        let changed = Arc::new(AtomicBool::new(false));
        let (own, is_changed) = (Arc::clone(&progress), Arc::clone(&changed));
        thread::Builder::new().name(format!("gpu-{index}")).spawn(move || {
            let mut known = GpuState::default();
            for reply in inbox {
                if is_changed.swap(false, Ordering::SeqCst) {
                    known.cache = Cache::default();
                }
                let result = read_gpu(nvml, index, &mut known, &sink);
                if result.is_err() {
                    // The reset that ends the fault may also change the links and end the events.
                    known = GpuState::default();
                }
                let last = result.as_ref().map(|(gpu, _)| gpu.clone()).map_err(Fault::clone);
                *lock(&own) = Progress { asked: None, last: Some(last) };
                // Nobody listens if the answer is late.
                _ = reply.send((index, result));
            }
        })?;
        Ok(Self { requests, progress, changed })
    }

    /// A flag to set after changing the GPU, so that the next answer holds nothing remembered.
    pub fn changed(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.changed)
    }

    /// A probe that is still in an earlier call is not asked, and drops `reply`.
    pub fn ask(&self, reply: Sender<(u32, ProbeResult)>) {
        let mut progress = lock(&self.progress);
        if progress.asked.is_none() {
            progress.asked = Some(Instant::now());
            // Its thread ends only by a panic, and the GPU then shows as unresponsive.
            _ = self.requests.send(reply);
        }
    }

    /// The answer to use when a new one has not come in time.
    pub fn last_answer(&self) -> Result<Gpu, Fault> {
        let progress = lock(&self.progress);
        let waited = progress.asked.map(|at| at.elapsed()).unwrap_or_default();
        fallback(progress.last.as_ref(), waited)
    }
}

fn lock(progress: &Mutex<Progress>) -> MutexGuard<'_, Progress> {
    progress.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn fallback(last: Option<&Result<Gpu, Fault>>, waited: Duration) -> Result<Gpu, Fault> {
    let has_mig = |gpu: &Gpu| gpu.attributes.get("mig-enabled") == Some(&Value::Flag(true));
    let (answer, timeout) = match last {
        None => (Err(Fault::Starting), START_TIMEOUT),
        Some(Ok(gpu)) if has_mig(gpu) => (Ok(gpu.clone()), UNRESPONSIVE_AFTER_WITH_MIG),
        Some(last) => (last.clone(), UNRESPONSIVE_AFTER),
    };
    if waited < timeout { answer } else { Err(Fault::Unresponsive) }
}

fn read_gpu(nvml: &'static Nvml, index: u32, known: &mut GpuState, sink: &Sink) -> ProbeResult {
    let device = required("handle", nvml.device_by_index(index))?;
    let gpu = describe::gpu(index, &device, &mut known.cache)?;
    let identity = (gpu.uuid.clone(), gpu.pci.clone(), gpu.attributes.get("mig-enabled").cloned());
    if known.watched.as_ref().is_none_or(|(watched, _)| *watched != identity) {
        known.watched = match Watch::start(&device, gpu.pci.clone(), Arc::clone(sink)) {
            Ok(watch) => Some((identity, Some(watch))),
            Err(error) if unsupported(&error) => Some((identity, None)),
            Err(_) => None,
        };
    }
    Ok((gpu, device))
}
