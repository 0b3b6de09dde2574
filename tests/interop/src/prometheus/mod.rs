//! A real Prometheus scrapes three simulated nodes, with the rules and the dashboard in `examples/`.

mod cluster;
mod dashboard;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hostler_test_support::workspace;

use super::checks::{Checks, eventually, same};
use cluster::{Cluster, FOLDER, H100, MIXED, NODES, V100};
use dashboard::items;

const NEEDS: &[(&str, &str)] = &[("/usr/bin/curl", "curl"), ("/usr/sbin/ip", "iproute2")];

const CAPACITY: &str = r#"cluster:hostler_capacity_devices:sum{resource="nvidia.com/gpu"}"#;
const ALLOCATED: &str = r#"cluster:hostler_allocated_devices:sum{resource="nvidia.com/gpu"}"#;
const AVAILABLE: &str = r#"cluster:hostler_available_devices:sum{resource="nvidia.com/gpu"}"#;
const UTILISATION: &str = r#"cluster:hostler_utilisation:ratio{resource="nvidia.com/gpu"}"#;
const UNHEALTHY: &str = r#"sum(cluster:hostler_devices:sum{health="unhealthy"})"#;

pub fn run() -> Result<()> {
    super::require(NEEDS)?;
    let programs = [find("prometheus")?, find("promtool")?];
    let mut cluster = Cluster::start(&crate::hostler()?, &[&programs[0], &programs[1]])?;
    let mut checks = Checks::default();
    checks.group("three nodes", |checks| idle_nodes(checks, &cluster));
    checks.group("jobs run", |checks| busy_nodes(checks, &cluster));
    checks.group("a GPU fails", |checks| failure(checks, &cluster));
    checks.group("the dashboard", |checks| dashboard::check(checks, &cluster));
    checks.group("a node leaves", |checks| departure(checks, &mut cluster));
    checks.group("promtool", |checks| promtool(checks, &cluster));
    if checks.failed() > 0 {
        eprintln!("{}", cluster.guest.log());
    }
    drop(cluster);
    checks.finish()
}

fn find(program: &str) -> Result<PathBuf> {
    which::which(program).with_context(|| {
        format!("cannot find {program} on the PATH\n  help: apt-get install prometheus")
    })
}

fn example(name: &str) -> Result<String> {
    let path = workspace().join("examples").join(name);
    std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
}

/// Returns the state and the summary of each alert.
fn alerts(cluster: &Cluster) -> Result<Vec<String>> {
    let line = |alert: &serde_json::Value| {
        let parts = [&alert["state"], &alert["annotations"]["summary"]];
        parts.map(|part| part.as_str().unwrap_or_default()).join(": ")
    };
    Ok(items(&cluster.api("alerts", &[])?["alerts"]).map(line).collect())
}

fn raises(cluster: &Cluster, start: &str) -> Result<()> {
    eventually(|| {
        let alerts = alerts(cluster)?;
        let found = alerts.iter().find(|alert| alert.starts_with(start));
        found.map(drop).with_context(|| format!("no {start:?} in {alerts:?}"))
    })
}

fn idle_nodes(checks: &mut Checks, cluster: &Cluster) -> Result<()> {
    checks.check("all are scraped, and marked as simulated", || {
        cluster.reaches(&[("sum(up)", 3.0), (r#"sum(hostler_node_info{simulation!=""})"#, 3.0)])
    });
    checks.check("the totals have every vendor's devices", || {
        cluster.reaches(&[
            (CAPACITY, 20.0),
            (AVAILABLE, 20.0),
            (r#"cluster:hostler_capacity_devices:sum{resource="amd.com/gpu"}"#, 2.0),
            (r#"cluster:hostler_capacity_devices:sum{class="nic"}"#, 1.0),
        ])
    });
    checks.check("no alert is raised", || same("alerts", alerts(cluster)?, [""; 0]));
    Ok(())
}

fn busy_nodes(checks: &mut Checks, cluster: &Cluster) -> Result<()> {
    cluster.hostler(V100, "run --gpus 1 -- true")?;
    let first = cluster.submit(V100, "--device 0,1")?;
    let second = cluster.submit(MIXED, "--device nvidia.com/gpu:0")?;
    checks.check("what they hold is allocated", || {
        cluster.reaches(&[(ALLOCATED, 3.0), (AVAILABLE, 17.0)])
    });
    cluster.hostler(H100, "reserve --device 0 --at 'in 2d' --for 1h")?;
    checks.check("a booking is counted, and is neither a waiter nor allocated", || {
        let waited =
            format!(r#"hostler_queue_longest_wait_seconds{{instance="{}"}}"#, H100.address);
        let booked = r#"sum(hostler_leases{state="booked"})"#;
        cluster.reaches(&[(booked, 1.0), (&waited, 0.0), (ALLOCATED, 3.0)])
    });
    cluster.hostler(V100, &format!("sim use 0 --pid {first} --utilisation 100%"))?;
    cluster
        .hostler(MIXED, &format!("sim use nvidia.com/gpu:0 --pid {second} --utilisation 50%"))?;
    checks.check("utilisation is the mean over devices, not over nodes", || {
        let node = format!(r#"node:hostler_utilisation:ratio{{instance="{}"}}"#, V100.address);
        cluster.reaches(&[(UTILISATION, 1.5 / 20.0), (&node, 1.0 / 8.0)])
    });
    cluster.submit(V100, "--gpus 7")?;
    checks.check("a waiter's wish is shown", || {
        cluster.reaches(&[(r#"queue:hostler_wanted_devices:sum{class="gpu"}"#, 7.0)])
    });
    Ok(())
}

fn failure(checks: &mut Checks, cluster: &Cluster) -> Result<()> {
    cluster.hostler(H100, "sim fault 3 ecc")?;
    checks.check("the totals lose one GPU", || {
        cluster.reaches(&[(CAPACITY, 19.0), (AVAILABLE, 16.0), (UNHEALTHY, 1.0)])
    });
    let gpu = format!("nvidia.com/gpu 3 on {}", H100.address);
    checks.check("an alert names it, and why", || {
        let devices: serde_json::Value =
            serde_json::from_str(&cluster.hostler(H100, "devices --json")?)?;
        let reason = devices[3]["reason"].as_str().context("it has no reason")?;
        raises(cluster, &format!("firing: {gpu} is unhealthy: {reason}"))
    });
    checks.check("another tells of its errors", || {
        raises(cluster, &format!("firing: ecc-uncorrected-total of {gpu} has risen"))
    });
    Ok(())
}

fn departure(checks: &mut Checks, cluster: &mut Cluster) -> Result<()> {
    cluster.stop_node(MIXED)?;
    checks.check("the totals lose its devices and its job", || {
        cluster.reaches(&[
            (CAPACITY, 15.0),
            (ALLOCATED, 2.0),
            (UTILISATION, 1.0 / 16.0),
            (r#"absent(cluster:hostler_capacity_devices:sum{resource="amd.com/gpu"})"#, 1.0),
        ])
    });
    checks.check("its alert begins", || {
        raises(cluster, &format!("pending: Hostler on {} does not answer", MIXED.address))
    });
    cluster.start_node(MIXED)?;
    cluster.hostler(H100, "sim fault 3 clear")?;
    checks.check("when it is back and the GPU is reset, the totals are as before", || {
        cluster.reaches(&[(CAPACITY, 20.0), (ALLOCATED, 3.0), (UNHEALTHY, 0.0)])
    });
    Ok(())
}

fn promtool(checks: &mut Checks, cluster: &Cluster) -> Result<()> {
    for node in NODES {
        checks.check(&format!("it finds no fault in the metrics of {}", node.name), || {
            let scrape = format!("curl -sSf -o /tmp/scrape http://{}/metrics", node.address);
            same(
                "it says",
                cluster
                    .guest
                    .sh(&format!("{scrape} && promtool check metrics </tmp/scrape 2>&1"))?,
                "",
            )
        });
    }
    checks.check("each alert fires when it should, and not before", || {
        let tests = example("prometheus/tests.yml")?;
        for line in example("prometheus/alerts.yml")?.lines() {
            if let Some(name) = line.trim().strip_prefix("- alert: ") {
                ensure!(tests.contains(name), "{name} has no test");
            }
        }
        cluster.guest.sh(&format!("promtool test rules {FOLDER}/tests.yml >&2")).map(drop)
    });
    checks.check("Prometheus could evaluate every rule", || {
        let groups = cluster.api("rules", &[])?;
        let mut rules = items(&groups["groups"]).flat_map(|group| items(&group["rules"]));
        same("a failing rule", rules.find(|rule| rule["health"] != "ok"), None)
    });
    Ok(())
}
