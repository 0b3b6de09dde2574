//! Benchmarks, as kubelet and the API server measure them. Counts are checked, and times are only
//! printed.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::cluster::Cluster;
use super::health::{UNHEALTHY, fail};
use super::pod::{Pod, exactly};
use crate::checks::{Checks, same};

const CLAIMS: usize = 9;
/// Each fault is of another GPU, because a second fault of one GPU would count as flapping.
const FAULTS: [usize; 3] = [3, 4, 5];
/// How long writes are counted. It spans several health checks of every device.
const WINDOW: Duration = Duration::from_secs(30);
/// A device returns at once, and after each relapse it must stay well for 1, 2, 4, 8 and 16 s,
/// which ends the window. It goes out once more than it returns.
const MOST_WRITES: usize = 13;

pub fn figures(cluster: &mut Cluster, checks: &mut Checks) -> Result<()> {
    let seconds = WINDOW.as_secs();
    let pod = Pod::claiming(cluster, "lasting", exactly(&cluster.one().gpu(0)?))?;
    pod.until_running()?;
    let lease = pod.lease()?.id;
    checks.check(&format!("idle nodes write nothing in {seconds} s"), || idle(cluster));
    checks.check("a running pod has kept its lease all that time", || {
        same("lease", pod.lease()?.id, lease)
    });

    let (prepare, unprepare) = claim_times(cluster)?;
    checks.print(&summary("preparing a claim", prepare));
    checks.print(&summary("unpreparing a claim", unprepare));
    let taints = FAULTS.into_iter().map(|index| time_to_taint(cluster, index));
    checks.print(&summary("from a fault to its stored taint", taints.collect::<Result<_>>()?));

    let (flaps, writes) = flap(cluster)?;
    checks.print(&format!("      {flaps} flaps in {seconds} s caused {writes} writes"));
    checks.check(&format!("a flapping device causes at most {MOST_WRITES} writes"), || {
        ensure!(flaps > MOST_WRITES, "{flaps} flaps are too few to tell");
        ensure!((1..=MOST_WRITES).contains(&writes), "it caused {writes}");
        Ok(())
    });
    Ok(())
}

pub fn idle(cluster: &Cluster) -> Result<()> {
    let before = cluster.writes()?.len();
    sleep(WINDOW);
    same("writes", cluster.writes()?.len() - before, 0)
}

fn summary(what: &str, mut seconds: Vec<f64>) -> String {
    seconds.sort_by(f64::total_cmp);
    let count = seconds.len();
    let [median, most] = [count / 2, count - 1].map(|index| seconds[index] * 1e3);
    format!("      {what}: median {median:.1} ms, at most {most:.1} ms, of {count}")
}

/// Returns how long kubelet waited for the daemon to prepare, and to unprepare, each claim.
fn claim_times(cluster: &Cluster) -> Result<(Vec<f64>, Vec<f64>)> {
    let node = cluster.two()?;
    let totals = || -> Result<[f64; 2]> {
        let path = format!("/api/v1/nodes/{}/proxy/metrics", node.spec.name);
        let metrics = cluster.request("GET", &path, "")?;
        Ok(["/NodePrepareResources", "/NodeUnprepareResources"].map(|call| {
            let sums = metrics.lines().filter(|line| {
                line.starts_with("dra_grpc_operations_duration_seconds_sum") && line.contains(call)
            });
            sums.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
        }))
    };
    let (gpu, mut before) = (node.gpu(0)?, totals()?);
    let (mut prepare, mut unprepare) = (Vec::new(), Vec::new());
    for index in 0..CLAIMS {
        let pod = Pod::claiming(cluster, &format!("timed-{index}"), exactly(&gpu))?;
        pod.until_running()?;
        pod.delete()?;
        let after = totals()?;
        ensure!(after[0] > before[0] && after[1] > before[1], "kubelet has timed no call");
        prepare.push(after[0] - before[0]);
        unprepare.push(after[1] - before[1]);
        before = after;
    }
    Ok((prepare, unprepare))
}

/// The time includes starting the command that logs the fault.
fn time_to_taint(cluster: &Cluster, index: usize) -> Result<f64> {
    let node = cluster.two()?;
    let (gpu, before) = (node.gpu(index)?, cluster.writes()?.len());
    let failed = std::time::UNIX_EPOCH.elapsed()?.as_secs_f64();
    fail(node, &gpu)?;
    cluster.until_taint(node, &gpu, UNHEALTHY)?;
    let writes = cluster.writes()?;
    let write = writes[before..].last().context("no write is recorded")?;
    let stored = write["stageTimestamp"].as_str().context("the write has no time")?;
    let stored: f64 = node.guest.run(&["date", "--date", stored, "+%s.%N"])?.parse()?;
    node.hostler(&["reset", &gpu.id.to_string()])?;
    cluster.until_taint(node, &gpu, None)?;
    Ok(stored - failed)
}

/// Returns the numbers of flaps and of writes. It drains and undrains the device, which is the
/// worst case, because a fault takes several health checks to clear.
fn flap(cluster: &Cluster) -> Result<(usize, usize)> {
    let node = cluster.two()?;
    let (id, before) = (node.gpu(1)?.id.to_string(), cluster.writes()?.len());
    let (start, mut flaps) = (Instant::now(), 0);
    while start.elapsed() < WINDOW {
        for command in ["drain", "undrain"] {
            node.hostler(&[command, &id])?;
            sleep(Duration::from_millis(100));
        }
        flaps += 1;
    }
    Ok((flaps, cluster.writes()?.len() - before))
}
