//! NVIDIA's GPUs: against `nvidia-smi`, and with a computation through the driver's `libcuda`.

mod bandwidth;
mod comparisons;
mod computation;
mod copies;
mod driver_checks;
mod memory_cap;
mod smi;
mod under_lease;

use std::path::PathBuf;

pub use bandwidth::check_bandwidth;
use clap::Subcommand;
pub use driver_checks::{Start, check_capture, time_start};
use hostler_api::{Device, Health, Status};
use hostler_linux::nvml::Fault;
pub use memory_cap::{MEMORY_CAP, check_memory_cap};
use smi::{Gpu, Smi};
pub use under_lease::{UNDER_LEASE, check_job};

use super::comparison::with_retries;
use super::job;
use super::report::{Checked, NotPassed};
use super::session::Session;
use super::tool::Tool;

pub const PLUGIN: &str = "nvidia";
const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const NOT_ATTEMPTED: [&str; 4] = [
    "whether the clients of an MPS daemon that a job starts are listed",
    "whether CUDA still starts after the fabric manager is stopped",
    "making a MIG instance after a fresh boot, to see whether it gets its nodes",
    "enabling MIG at boot on a board with NVSwitches, to see the fabric's state",
];

#[derive(Subcommand)]
pub enum Worker {
    CudaDevices,
    CudaComputation { device: String },
    CudaAllocation { device: String, bytes: usize },
    CudaCopies { first: String, second: String },
    NvmlStart { library: Option<PathBuf> },
}

pub fn run_worker(worker: Worker) -> anyhow::Result<()> {
    match worker {
        Worker::CudaDevices => job::answer(&computation::devices()),
        Worker::CudaComputation { device } => computation::compute(&device),
        Worker::CudaAllocation { device, bytes } => {
            job::answer(&computation::allocates(&device, bytes))
        }
        Worker::CudaCopies { first, second } => job::answer(&copies::measure([&first, &second])),
        Worker::NvmlStart { library } => {
            job::answer(&hostler_linux::nvml_start::measure(library.as_deref()))
        }
    }
}

/// What `nvidia-smi` said before any job ran, or why it said nothing.
pub struct Baseline {
    smi: Checked<(Tool, Smi)>,
    /// Whether Hostler or the tool finds a GPU.
    is_present: bool,
    /// The devices that a scheduler or the user has allotted to this process.
    allotted: Option<String>,
}

impl Baseline {
    fn tool(&self) -> Checked<&Tool> {
        self.smi.as_ref().map(|(tool, _)| tool).map_err(NotPassed::clone)
    }

    fn smi(&self) -> Checked<&Smi> {
        self.smi.as_ref().map(|(_, smi)| smi).map_err(NotPassed::clone)
    }

    /// Says why a device must be left alone although Hostler considers it idle, since Hostler may
    /// be wrong.
    pub fn reason_to_skip(&self, device: &Device) -> Option<String> {
        let gpu = self.smi().ok().and_then(|smi| smi.gpu_of(device));
        if device.parent.is_none() && gpu.is_some_and(|gpu| gpu.computes) {
            return Some("is in use, says nvidia-smi".into());
        }
        let names_it = |name: &str| {
            (device.parent.is_none() && name == device.index.to_string())
                || (name.len() > "GPU-".len() && device.id.as_str().starts_with(name))
        };
        let is_allotted = self.allotted.as_ref()?.split(',').map(str::trim).any(names_it);
        (!is_allotted).then(|| format!("is not in {VISIBLE}"))
    }
}

/// The daemon lists a GPU that the driver has yet to start, but knows nothing about it.
pub fn still_starting(status: &Status) -> Option<String> {
    let starting = Fault::Starting.to_string();
    let reasons = status.devices.iter().flat_map(|it| it.withheld.iter().chain(&it.reason));
    reasons.chain(&status.notes).find(|reason| reason.contains(&starting)).cloned()
}

pub async fn compare(session: &mut Session<'_>, start: Start) -> Baseline {
    // Before its first check a GPU counts as healthy and idle. If the daemon has stopped answering,
    // the checks say so.
    let is_unchecked = |it: &Device| {
        let is_in_service = it.health == Health::Healthy && it.withheld.is_none();
        it.plugin == PLUGIN && is_in_service && it.readings.is_empty()
    };
    let _ = session.wait_for(|status| !status.devices.iter().any(is_unchecked)).await;
    let ask = async {
        let tool = Tool::find(session, &["nvidia-smi"], "/usr/bin:/usr/local/nvidia/bin")?;
        let smi = tool.ask(&["-q", "-x"], Smi::parse).await?;
        Checked::Ok((tool, smi))
    };
    let (smi, devices) = (ask.await, session.devices_of(PLUGIN));
    let is_present = !devices.is_empty() || smi.as_ref().is_ok_and(|(_, smi)| !smi.gpus.is_empty());
    let allotted = if session.is_simulated { None } else { std::env::var(VISIBLE).ok() };
    let baseline = Baseline { smi, is_present, allotted };
    if !is_present && !matches!(start, Err(NotPassed::Failed(_))) {
        return baseline;
    }
    let outcome = baseline.smi().and_then(|smi| comparisons::discovery(&devices, smi));
    session.report.add(Some(PLUGIN), "discovery", outcome);
    let outcome = comparisons::topology(session, &baseline, &devices).await;
    session.report.add(Some(PLUGIN), "topology", outcome);
    let readings =
        async |session: &mut Session<'_>| comparisons::readings(session, &baseline, None).await;
    let outcome = with_retries(session, readings).await;
    session.report.add(Some(PLUGIN), "readings", outcome);
    let devices = session.devices_of(PLUGIN);
    let outcome = baseline.smi().and_then(|smi| comparisons::health(&devices, smi));
    session.report.add(Some(PLUGIN), "health", outcome);
    driver_checks::check_node(session, &baseline, start).await;
    session.report.not_attempted(&NOT_ATTEMPTED);
    baseline
}

/// Each GPU that both list, with Hostler's device for the whole card.
fn pairs<'a>(devices: &'a [Device], smi: &'a Smi) -> impl Iterator<Item = (&'a Device, &'a Gpu)> {
    let cards = devices.iter().filter(|device| device.parent.is_none());
    cards.filter_map(|device| Some((device, smi.gpu_of(device)?)))
}
