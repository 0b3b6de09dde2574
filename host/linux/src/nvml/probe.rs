//! One thread for each GPU, so that a call that never returns costs that GPU alone.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use nvml_wrapper::{Device, Nvml};

use super::answer::{required, unsupported};
use super::events::{Sink, Watch};
use super::{Fault, Gpu, describe};

/// How long a GPU's links are taken for granted while nothing else about it changes.
const LINKS_AGE: Duration = Duration::from_secs(60);

pub type Finding = Result<(Gpu, Device<'static>), Fault>;

pub struct Probe {
    requests: Sender<Sender<(u32, Finding)>>,
    busy: Arc<AtomicBool>,
}

/// What a probe keeps of a GPU that answers.
struct Known {
    gpu: Gpu,
    links_read: Instant,
    /// `None` is tried again, and `Some(None)` is a GPU that has no events.
    watch: Option<Option<Watch>>,
}

impl Probe {
    pub fn start(nvml: &'static Nvml, index: u32, sink: Sink) -> io::Result<Self> {
        let (requests, inbox) = mpsc::channel::<Sender<_>>();
        let busy = Arc::new(AtomicBool::new(false));
        let own = Arc::clone(&busy);
        thread::Builder::new().name(format!("gpu-{index}")).spawn(move || {
            let mut known = None;
            for reply in inbox {
                let finding = look(nvml, index, &mut known, &sink);
                own.store(false, Ordering::Release);
                // Nobody listens for a late answer, which may be stale in part.
                _ = reply.send((index, finding));
            }
        })?;
        Ok(Self { requests, busy })
    }

    /// A probe that is still in an earlier call is not asked, and drops `reply`.
    pub fn ask(&self, reply: Sender<(u32, Finding)>) {
        if !self.busy.swap(true, Ordering::AcqRel) {
            // Its thread ends only by a panic, and the GPU then shows as unresponsive.
            _ = self.requests.send(reply);
        }
    }
}

/// A fault makes it forget the GPU, whose links and events may not outlast what ends the fault.
fn look(nvml: &'static Nvml, index: u32, known: &mut Option<Known>, sink: &Sink) -> Finding {
    let last = known.take();
    let device = required("handle", nvml.device_by_index(index))?;
    let mut gpu = describe::gpu(index, &device)?;
    let last = last.filter(|last| (&last.gpu.uuid, &last.gpu.pci) == (&gpu.uuid, &gpu.pci));
    let same_links = |last: &&Known| {
        let same = |name| last.gpu.attributes.get(name) == gpu.attributes.get(name);
        last.links_read.elapsed() < LINKS_AGE && same("fabric") && same("mig-enabled")
    };
    let (nvlinks, links_read) = match last.as_ref().filter(same_links) {
        Some(last) => (last.gpu.nvlinks.clone(), last.links_read),
        None => (describe::nvlinks(&device)?, Instant::now()),
    };
    gpu.nvlinks = nvlinks;
    let watch = last.and_then(|last| last.watch).or_else(|| {
        match Watch::start(&device, gpu.pci.clone(), Arc::clone(sink)) {
            Ok(watch) => Some(Some(watch)),
            Err(error) => unsupported(&error).then_some(None),
        }
    });
    *known = Some(Known { gpu: gpu.clone(), links_read, watch });
    Ok((gpu, device))
}
