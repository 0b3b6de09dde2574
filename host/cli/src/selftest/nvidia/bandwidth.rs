//! Measures the bandwidth between every two idle GPUs, under one lease.

use hostler_api::{Device, Status, Topology};
use hostler_core::LeaseState;

use super::copies::Rates;
use super::under_lease::{ask, worker};
use super::{Baseline, PLUGIN, VISIBLE};
use crate::output::counted;
use crate::selftest::bandwidth::{BANDWIDTH, Measured};
use crate::selftest::idle;
use crate::selftest::job::Job;
use crate::selftest::report::{Checked, Outcome, skip};
use crate::selftest::session::Session;

type Pair<'a> = [&'a Device; 2];

pub async fn check_bandwidth(session: &mut Session<'_>, baseline: &Baseline) {
    let devices = session.devices_of(PLUGIN);
    let cards = devices.iter().filter(|it| it.class == "gpu" && it.parent.is_none()).count();
    if cards > 1 {
        let outcome = measure_idle(session, baseline, cards * (cards - 1) / 2).await;
        session.report.add(Some(PLUGIN), BANDWIDTH, outcome);
    }
}

async fn measure_idle(session: &mut Session<'_>, baseline: &Baseline, all_pairs: usize) -> Outcome {
    session.require_real()?;
    if !["computation", "return"].iter().all(|check| session.report.has_passed(PLUGIN, check)) {
        return skip("it needs the computation, and the device back");
    }
    // CUDA shows a process only one MIG instance.
    let is_whole_gpu =
        |it: &Device| it.plugin == PLUGIN && it.class == "gpu" && it.parent.is_none();
    let idle = idle::all(session, is_whole_gpu, |it| baseline.reason_to_skip(it)).await?;
    let topology = session.client.topology().await?;
    let every_pair =
        idle.iter().enumerate().flat_map(|(at, a)| idle[at + 1..].iter().map(move |b| [a, b]));
    let mut pairs = Vec::from_iter(every_pair);
    if pairs.is_empty() {
        return skip("it needs two whole GPUs that are idle");
    }
    pairs.retain(|&pair| disturbs_nobody(session.status(), &topology, pair, None));
    if pairs.is_empty() {
        return skip("other work runs on this node, and copies over PCIe would slow it down");
    }
    let is_needed = |device: &&Device| pairs.iter().flatten().any(|it| it.id == device.id);
    let mut job =
        Job::start_with(session, &Vec::from_iter(idle.iter().filter(is_needed)), None).await?;
    let (outcome, lease) = (measure_pairs(session, &mut job, &topology, &pairs).await, job.lease);
    job.finish().await;
    session.wait_for(|status| status.leases.iter().all(|it| it.id != lease)).await?;
    outcome?;

    let rates = || session.report.bandwidth().iter().map(|it| it.gb_per_s);
    let (least, most) = (rates().fold(f64::MAX, f64::min), rates().fold(0.0, f64::max));
    let measured = rates().count() / 2;
    let text =
        format!("copies reach {least:.1} to {most:.1} GB/s in {}", counted(measured, "pair"));
    match (measured, all_pairs - measured) {
        (0, _) => skip("other jobs have come, and must not be held up"),
        (_, 0) => Ok(text),
        (_, left) => {
            Ok(format!("{text}, and {left} more could not be had without disturbing others"))
        }
    }
}

async fn measure_pairs(
    session: &mut Session<'_>,
    job: &mut Job,
    topology: &Topology,
    pairs: &[Pair<'_>],
) -> Checked<()> {
    for &pair @ [a, b] in pairs {
        let status = session.refresh().await?;
        if status.leases.iter().any(|it| it.state == LeaseState::Waiting) {
            break;
        }
        if !disturbs_nobody(status, topology, pair, Some(job)) {
            continue;
        }
        // A process for each pair has its own deadline, and stays within CUDA's limit of peers.
        let mut program = worker(&["cuda-copies", a.id.as_str(), b.id.as_str()]);
        program.variables.insert(VISIBLE.into(), Some(format!("{},{}", a.id, b.id)));
        let Rates { each_way: [there, back], is_direct } = ask(job, program).await?;
        session.report.add_bandwidth(Measured::new(a, b, there, is_direct));
        session.report.add_bandwidth(Measured::new(b, a, back, is_direct));
    }
    Ok(())
}

/// Copies over PCIe share switches and the host's memory with every other job. NVLinks do not.
fn disturbs_nobody(status: &Status, topology: &Topology, pair: Pair, own: Option<&Job>) -> bool {
    let is_others = |device: &Device| {
        !device.occupants.is_empty()
            || device.leases.iter().any(|&lease| own.is_none_or(|job| job.lease != lease))
    };
    let is_of_pair = |at: usize| pair.iter().any(|it| topology.devices.get(at) == Some(&it.id));
    let mut nvlinks =
        topology.links.iter().filter(|it| ["nvlink", "nvswitch"].contains(&&*it.kind));
    !status.devices.iter().any(is_others) || nvlinks.any(|it| is_of_pair(it.a) && is_of_pair(it.b))
}
