//! YARN's own CPU and memory limits. Hadoop 3.4 sets them only in cgroup v1.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::application::{Application, Container};
use super::cluster::{Cluster, NODE_MANAGER};
use super::site::GPU;
use super::{docker, eventually};
use crate::checks::{Checks, same};
use crate::guest::Guest;
use crate::namespaces::remove;

const MOUNTS: &str = "/sys/fs/cgroup";
/// Docker does not start without `devices`.
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "devices"];
/// With the usual weight, the whole cluster would get as much time as one process beside it.
const CPU_SHARES: &str = "8192";
const MIB: u64 = 1 << 20;

/// Holds the suite in v1 cgroups of its own. A guest that is made meanwhile has them as its roots.
pub struct Hierarchies(Vec<(String, PathBuf)>);

impl Hierarchies {
    pub fn enter() -> Result<Self> {
        let (table, pid) = (fs::read_to_string("/proc/self/cgroup")?, std::process::id());
        let mut entered = Self(Vec::new());
        for controller in CONTROLLERS {
            let mut rows =
                table.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
            let row = rows.find(|(names, _)| names.split(',').any(|it| it == controller));
            let (names, own) = row.with_context(|| format!("cgroup v1 has no {controller}"))?;
            let folder = Path::new(MOUNTS).join(names).join(own).join(format!("yarn-{pid}"));
            fs::create_dir(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
            entered.0.push((names.into(), folder.clone()));
            if controller == "cpu" {
                fs::write(folder.join("cpu.shares"), CPU_SHARES)?;
            }
            fs::write(folder.join("cgroup.procs"), pid.to_string())?;
        }
        Ok(entered)
    }

    /// Gives the guest systemd's hybrid layout, and YARN its folder in each hierarchy.
    pub fn mount(&self, guest: &Guest) -> Result<()> {
        guest.sh(&format!(
            "umount {MOUNTS} && mount -t tmpfs -o mode=755 tmpfs {MOUNTS} && \
             mkdir {MOUNTS}/unified && mount -t cgroup2 cgroup2 {MOUNTS}/unified"
        ))?;
        for (names, _) in &self.0 {
            guest.sh(&format!(
                "cd {MOUNTS} && mkdir {names} && mount -t cgroup -o {names} cgroup {names} && \
                 mkdir {names}/hadoop-yarn && chown -R yarn {names}/hadoop-yarn"
            ))?;
        }
        Ok(())
    }
}

impl Drop for Hierarchies {
    fn drop(&mut self) {
        for (_, folder) in &self.0 {
            let _ = fs::write(folder.join("../cgroup.procs"), std::process::id().to_string());
            if let Err(error) = eventually(|| Ok(remove(folder)?)) {
                eprintln!("cannot remove {}: {error:#}", folder.display());
            }
        }
    }
}

pub fn of_a_process(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    limits(cluster, checks, Application::submit(cluster, "limited", &format!("{GPU}=2"), &[])?)
}

pub fn of_docker(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    limits(cluster, checks, docker::submit(cluster, "limited-docker", 2, &[])?)
}

/// Reads a number from a file of the cgroup that YARN made for a container.
fn figure(cluster: &Cluster, container: &Container, file: &str, key: &str) -> Result<u64> {
    let text = cluster.guest.sh(&format!("cat {MOUNTS}/*/hadoop-yarn/{}/{file}", container.id))?;
    let value = text.lines().find_map(|line| line.strip_prefix(key));
    Ok(value.with_context(|| format!("{file} has no {key}"))?.trim().parse()?)
}

/// The physical memory that the NodeManager last logged for a container.
fn measured_mib(cluster: &Cluster, container: &Container) -> Result<f64> {
    let (log, label) = (cluster.log(NODE_MANAGER)?, format!("for container-id {}: ", container.id));
    let (_, latest) = log.rsplit_once(&label).context("it has not been measured")?;
    let (figure, _) = latest.split_once(" MB of ").context("it is not measured in MB")?;
    Ok(figure.parse()?)
}

fn limits(cluster: &Cluster, checks: &mut Checks, application: Application<'_>) -> Result<()> {
    let [container] = application.containers()?;
    let figure = |file, key| figure(cluster, &container, file, key);
    checks.check("a container in a lease is still in YARN's cpu and memory cgroups", || {
        container.opens_only_its_own(&cluster.gpus()?, 2)?;
        let table = cluster.guest.run(&["cat", &format!("/proc/{}/cgroup", container.pid()?)])?;
        for controller in ["cpu", "memory"] {
            let is_its = |line: &&str| line.split([':', ',']).any(|it| it == controller);
            let line = table.lines().find(is_its).unwrap_or_default();
            ensure!(line.contains(&format!(":/hadoop-yarn/{}", container.id)), "{table}");
        }
        Ok(())
    });
    checks.check("YARN measures the memory that it takes", || {
        let before = eventually(|| measured_mib(cluster, &container))?;
        // Nothing reads the pipe, so dd keeps its buffer.
        container.probe.spawn(&["sh", "-c", "dd if=/dev/zero bs=48M count=1 | sleep 3600"])?;
        let grows =
            || same("48 MiB more", measured_mib(cluster, &container)? >= before + 44.0, true);
        eventually(grows)?;
        same("they are charged", figure("memory.usage_in_bytes", "")? >= 48 * MIB, true)
    });
    checks.check("a process of its that takes more than YARN gave is killed", || {
        same("limit", figure("memory.limit_in_bytes", "")?, 128 * MIB)?;
        container.probe.spawn(&["dd", "if=/dev/zero", "of=/dev/null", "bs=512M", "count=1"])?;
        eventually(|| same("the limit is reached", figure("memory.failcnt", "")? > 0, true))?;
        // Cgroup v1 counts a kill only in the victim's own cgroup, which is below under Docker.
        let kills =
            format!("grep -r '^oom_kill [1-9]' --include=memory.oom_control {MOUNTS}/memory");
        eventually(|| cluster.guest.sh(&format!("{kills}/hadoop-yarn/{}", container.id)))?;
        same("peak within it", figure("memory.max_usage_in_bytes", "")? <= 129 * MIB, true)
    });
    checks.check("one that spins is throttled to the container's share of the cores", || {
        let before = figure("cpu.stat", "nr_throttled")?;
        container.probe.spawn(&["sh", "-c", "while :; do :; done"])?;
        eventually(|| same("throttled", figure("cpu.stat", "nr_throttled")? > before + 2, true))
    });
    checks.check("when it has ended, YARN removes its cgroups", || {
        application.kill()?;
        eventually(|| same("leases", application.leases()?.len(), 0))?;
        let left = format!("ls -d {MOUNTS}/cpu*/*/{0} {MOUNTS}/memory/*/{0} || true", container.id);
        eventually(|| same("cgroups", cluster.guest.sh(&left)?, ""))?;
        let log = cluster.log(NODE_MANAGER)?;
        let failed =
            |line: &&str| line.contains("Unable to delete") && line.contains(&container.id);
        same("complaint", log.lines().find(failed), None)
    });
    Ok(())
}
