//! Whether a job with a share of a GPU can allocate below its cap, and cannot above it.

use anyhow::Context;
use hostler_api::Device;
use hostler_core::bytes;

use super::under_lease::{ask, worker};
use super::{PLUGIN, computation};
use crate::selftest::job::Job;
use crate::selftest::report::{Checked, Outcome, fail, skip};
use crate::selftest::session::Session;

pub const MEMORY_CAP: &str = "memory-cap";
/// The rest of an idle GPU has room for the allocation over the cap, so only the cap can refuse it.
const SHARE: &str = "0.25";
const STEP: u64 = (computation::MEMORY_MIB as u64) << 20;
/// CUDA's context counts towards the cap too.
const SMALLEST_CAP: u64 = 1 << 30;

/// `device` is idle, and has just been leased whole.
pub async fn check_memory_cap(session: &mut Session<'_>, device: &Device) {
    let outcome = with_share(session, device).await;
    session.report.add(Some(PLUGIN), MEMORY_CAP, outcome);
}

async fn with_share(session: &mut Session<'_>, device: &Device) -> Outcome {
    session.require_real()?;
    session.require_isolation()?;
    if !session.report.has_passed(PLUGIN, "computation")
        || !session.report.has_passed(PLUGIN, "return")
    {
        return skip("it needs the computation, and the device back");
    }
    let mut job = Job::start_with(session, &[device], Some(SHARE)).await?;
    let (outcome, lease) = (allocate(session, &mut job, device).await, job.lease);
    job.finish().await;
    session.wait_for(|status| status.leases.iter().all(|it| it.id != lease)).await?;
    outcome
}

async fn allocate(session: &mut Session<'_>, job: &mut Job, device: &Device) -> Outcome {
    let lease = session.refresh().await?.leases.iter().find(|it| it.id == job.lease);
    let Some(cap) = lease.context("the lease has ended")?.memory_caps.get(&device.id).cloned()
    else {
        return skip("the daemon gave the job no share");
    };
    let limit = match cap.limit {
        Some(limit @ SMALLEST_CAP..) => limit,
        Some(limit) => return skip(format!("a cap of {} leaves CUDA no room", bytes(limit))),
        None => {
            return skip(format!(
                "a share is only watched, because {}",
                cap.reason.unwrap_or_default()
            ));
        }
    };
    let (under, over) = (STEP, limit + STEP);
    let job_can = format!("a job that is capped at {} of {} can", bytes(limit), device.label);
    if !fits(job, device, under).await? {
        return fail(format!("{job_can}not allocate {}", bytes(under)));
    }
    if fits(job, device, over).await? {
        return fail(format!("{job_can} allocate {}", bytes(over)));
    }
    let but =
        cap.reason.map(|why| format!("; it is not enforced, because {why}")).unwrap_or_default();
    Ok(format!("{job_can} allocate {}, and not {}{but}", bytes(under), bytes(over)))
}

async fn fits(job: &mut Job, device: &Device, bytes: u64) -> Checked<bool> {
    ask(job, worker(&["cuda-allocation", device.id.as_str(), &bytes.to_string()])).await
}
