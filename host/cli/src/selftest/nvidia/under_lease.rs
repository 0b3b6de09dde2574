//! What CUDA and `nvidia-smi` see in a job, and what Hostler sees of the job's work.

use std::time::{Duration, Instant};

use anyhow::Context;
use hostler_api::{Device, DeviceUse, Status};
use hostler_core::LeaseId;
use serde::de::DeserializeOwned;

use super::computation::{CudaError, MEMORY_MIB, RESULTS, is_same};
use super::{Baseline, PLUGIN, VISIBLE, comparisons, smi};
use crate::output::counted;
use crate::selftest::WORKER;
use crate::selftest::comparison::{MIB, reading, used_mib, with_retries};
use crate::selftest::job::{Job, Program};
use crate::selftest::leases::LeasedJob;
use crate::selftest::report::{Checked, Outcome, fail, skip};
use crate::selftest::session::Session;
use crate::try_open::OWN_EXECUTABLE;

pub const UNDER_LEASE: [&str; 8] = [
    "cuda-device",
    "cuda-denied",
    "smi-in-job",
    "computation",
    "memory-use",
    "utilisation",
    "readings-at-work",
    "idle-link",
];
/// The driver samples each process's utilisation only now and then.
const SAMPLING: Duration = Duration::from_secs(5);
const OTHER_NAMESPACE: &str = "this runs in a PID namespace of its own, as in a container, and \
    Hostler cannot match the driver's process numbers to its jobs; use the machine's PID namespace";

pub async fn check_job(
    session: &mut Session<'_>,
    baseline: &Baseline,
    LeasedJob { job, device }: &mut LeasedJob,
    outsider: &mut Checked<Job>,
) {
    if let Err(error) = session.require_real() {
        for name in UNDER_LEASE {
            session.report.add(Some(PLUGIN), name, Err(error.clone()));
        }
        return;
    }
    let identified = cuda_device(job, device).await;
    session.report.add(Some(PLUGIN), "cuda-device", identified.clone());
    let outcome = match &identified {
        Ok(_) => cuda_denied(session, job, device, outsider).await,
        Err(_) => skip("it needs CUDA on the leased device"),
    };
    session.report.add(Some(PLUGIN), "cuda-denied", outcome);
    let outcome = smi_in_job(session, baseline, job, device).await;
    session.report.add(Some(PLUGIN), "smi-in-job", outcome);

    let computed = match identified {
        Ok(_) => compute(job, device).await,
        Err(_) => skip("it needs CUDA on the leased device"),
    };
    session.report.add(Some(PLUGIN), "computation", computed.clone());
    let outcomes = match computed {
        Ok(_) => at_work(session, baseline, job.lease, device).await,
        Err(_) => skip("it needs the computation"),
    };
    let outcomes = outcomes.unwrap_or_else(|error| [(); 4].map(|()| Err(error.clone())));
    for (name, outcome) in UNDER_LEASE[4..].iter().zip(outcomes) {
        session.report.add(Some(PLUGIN), name, outcome);
    }
}

pub(super) fn worker(arguments: &[&str]) -> Program {
    Program {
        path: OWN_EXECUTABLE.into(),
        arguments: [WORKER].iter().chain(arguments).map(|word| word.to_string()).collect(),
        // CUDA would keep the compiled kernel in the user's home folder.
        variables: [("CUDA_CACHE_DISABLE".into(), Some("1".into()))].into(),
        keep_running: false,
    }
}

async fn answer_of<T: DeserializeOwned>(
    job: &mut Job,
    program: Program,
) -> anyhow::Result<Result<T, CudaError>> {
    let printed = job.run(program).await?;
    let answer = printed.lines().find_map(|line| serde_json::from_str(line).ok());
    answer.context("the process that uses CUDA crashed")
}

pub(super) async fn ask<T: DeserializeOwned>(job: &mut Job, program: Program) -> Checked<T> {
    match answer_of(job, program).await? {
        Ok(value) => Ok(value),
        Err(CudaError::Unavailable(why)) => skip(why),
        Err(CudaError::Failed(why)) => fail(why),
    }
}

/// Fails unless CUDA's only device is this one.
fn require_only(uuids: &[String], device: &Device, when: &str) -> Checked<()> {
    let (label, count) = (&device.label, counted(uuids.len(), "device"));
    match uuids {
        [only] if is_same(only, device.id.as_str()) => Ok(()),
        [_] => fail(format!("{when}, CUDA sees a device other than {label}")),
        _ => fail(format!("{when}, CUDA sees {count} and not just {label}")),
    }
}

async fn cuda_device(job: &mut Job, device: &Device) -> Outcome {
    let uuids: Vec<String> = ask(job, worker(&["cuda-devices"])).await?;
    require_only(&uuids, device, "in the job")?;
    Ok(format!("in the job, CUDA's only device is {}", device.label))
}

async fn cuda_denied(
    session: &Session<'_>,
    job: &mut Job,
    device: &Device,
    outsider: &mut Checked<Job>,
) -> Outcome {
    session.require_isolation()?;
    let unrestricted = || {
        let mut program = worker(&["cuda-devices"]);
        program.variables.insert(VISIBLE.into(), None);
        program
    };
    let when = format!("without {VISIBLE}");
    require_only(&ask::<Vec<String>>(job, unrestricted()).await?, device, &when)?;
    // Drivers differ in the error with which they refuse to start.
    let outsider = outsider.as_mut().map_err(|error| error.clone())?;
    let answer = answer_of::<Vec<String>>(outsider, unrestricted()).await?;
    match answer.map_or(0, |uuids| uuids.len()) {
        0 => {
            Ok(format!("{when}, CUDA sees only {}, and in a job without a GPU none", device.label))
        }
        count => fail(format!("in a job without a GPU, CUDA sees {}", counted(count, "device"))),
    }
}

async fn smi_in_job(
    session: &Session<'_>,
    baseline: &Baseline,
    job: &mut Job,
    device: &Device,
) -> Outcome {
    let (path, arguments) = (baseline.tool()?.path.clone(), vec!["-L".into()]);
    let printed = job.run(Program { path, arguments, ..Program::default() }).await?;
    let (uuids, label) = (smi::listed_uuids(&printed), &device.label);
    let card = device.parent.as_ref().unwrap_or(&device.id).as_str();
    if !uuids.contains(&device.id.as_str()) {
        return fail(format!("in the job, nvidia-smi does not show {label}"));
    }
    match uuids.iter().filter(|uuid| uuid.starts_with("GPU-") && **uuid != card).count() {
        0 if baseline.smi()?.gpus.len() == 1 => {
            Ok(format!("in the job, nvidia-smi shows {label}; there is no other GPU to hide"))
        }
        0 => Ok(format!("in the job, nvidia-smi shows {label} and no other GPU")),
        others => {
            session.require_isolation()?;
            fail(format!("in the job, nvidia-smi shows {}", counted(others, "other GPU")))
        }
    }
}

async fn compute(job: &mut Job, device: &Device) -> Outcome {
    let program =
        Program { keep_running: true, ..worker(&["cuda-computation", device.id.as_str()]) };
    ask::<()>(job, program).await?;
    Ok(format!("{} computed {RESULTS} results, and all are right", device.label))
}

fn usage(status: &Status, lease: LeaseId) -> Option<&DeviceUse> {
    status.leases.iter().find(|it| it.id == lease)?.usage.first()
}

/// The outcomes of the last four checks, which share the running computation.
async fn at_work(
    session: &mut Session<'_>,
    baseline: &Baseline,
    lease: LeaseId,
    before: &Device,
) -> Checked<[Outcome; 4]> {
    let is_loaded =
        |it: &Device| it.id == before.id && used_mib(it) - used_mib(before) >= MEMORY_MIB as f64;
    // Once the device's own readings show the work, the lease's are due.
    let (due_within, mut loaded_at) = (2 * session.check_interval + SAMPLING, None);
    let taken = (MEMORY_MIB as u64) << 20;
    let settled = |status: &Status| {
        if status.devices.iter().any(is_loaded) {
            loaded_at.get_or_insert_with(Instant::now);
        }
        usage(status, lease)
            .is_some_and(|it| it.memory >= Some(taken) && it.utilisation > Some(0.0))
            || loaded_at.is_some_and(|at| at.elapsed() > due_within)
    };
    session.wait_for(settled).await?;
    let now = session.device(&before.id)?.clone();
    let usage = usage(session.status(), lease).context("the lease has ended")?;
    let attribution = Attribution { usage, device: &now, sees_all: session.sees_all_processes };
    let (memory, utilisation) = (attribution.memory(), attribution.utilisation());
    let attempt = async |session: &mut Session<'_>| {
        comparisons::readings(session, baseline, Some(&now)).await
    };
    let readings = with_retries(session, attempt).await;
    Ok([memory, utilisation, readings, idle_link(before, session.device(&before.id)?)])
}

struct Attribution<'a> {
    usage: &'a DeviceUse,
    device: &'a Device,
    /// Whether the driver's process numbers are this process's too.
    sees_all: bool,
}

impl Attribution<'_> {
    /// Whether Hostler has found the job's process at all.
    fn require_process(&self) -> Checked<()> {
        let (label, memory) = (&self.device.label, self.usage.memory);
        match memory {
            Some(1..) => Ok(()),
            _ if !self.sees_all => skip(OTHER_NAMESPACE),
            _ if !self.device.occupants.is_empty() => {
                fail(format!("Hostler attributes the work on {label} to a process without a lease"))
            }
            Some(0) => fail(format!("Hostler finds no process of the job on {label}")),
            None if self.usage.utilisation.is_some() => Ok(()),
            None => skip("the driver gives no figures for each process"),
        }
    }

    fn memory(&self) -> Outcome {
        self.require_process()?;
        let Some(bytes) = self.usage.memory else {
            return skip("the driver gives no memory for each process");
        };
        let mib = bytes as f64 / MIB;
        let whole = reading(self.device, "memory-used").map_or(f64::MAX, |bytes| bytes / MIB);
        let text =
            format!("the job took {MEMORY_MIB} MiB and a context, and its lease shows {mib:.0}");
        match mib {
            _ if mib < MEMORY_MIB as f64 => fail(text),
            _ if mib > whole + 64.0 => {
                fail(format!("{text}, but the whole device only {whole:.0}"))
            }
            _ => Ok(text),
        }
    }

    fn utilisation(&self) -> Outcome {
        self.require_process()?;
        match self.usage.utilisation.map(|ratio| ratio * 100.0) {
            None => skip("the driver gives no utilisation for each process"),
            Some(0.0) => {
                fail(format!("the job keeps {} busy, and its lease shows 0%", self.device.label))
            }
            Some(percent) => Ok(format!("the job's lease shows {percent:.0}%")),
        }
    }
}

/// Hostler treats a narrowed link as a fault, so a GPU that narrows its link to save power would be
/// withheld.
fn idle_link(idle: &Device, at_work: &Device) -> Outcome {
    let label = &idle.label;
    match reading(idle, "pcie-lanes").zip(reading(at_work, "pcie-lanes")) {
        None => skip("the width of the PCIe link cannot be read"),
        Some((idle, at_work)) if idle == at_work => {
            Ok(format!("the PCIe link of {label} is x{idle}, both idle and at work"))
        }
        Some((idle, at_work)) => fail(format!(
            "the PCIe link of {label} is x{idle} when idle and x{at_work} at work, and Hostler \
             treats a link that narrows as a fault"
        )),
    }
}
