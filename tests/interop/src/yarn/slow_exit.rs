//! Containers that are slow to die, and the applications that come after them (YARN-8423).

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hostler_core::LeaseState;

use super::application::Application;
use super::cluster::Cluster;
use super::eventually;
use super::site::GPU;
use crate::checks::{Checks, same};
use crate::probe::Probe;

const FREEZER: &str = "/sys/fs/cgroup/freezer";

/// Holds a process as a stuck driver does: not even SIGKILL ends it until this is dropped.
pub struct Freezer(PathBuf);

impl Freezer {
    pub fn hold(pid: i32) -> Result<Self> {
        let table = fs::read_to_string("/proc/self/cgroup")?;
        let own =
            table.lines().find_map(|line| line.split_once(":freezer:/")).unwrap_or_default().1;
        let folder = Path::new(FREEZER).join(own).join(format!("interop-{}", std::process::id()));
        fs::create_dir(&folder).context("cannot use cgroup v1's freezer")?;
        let freezer = Self(folder);
        fs::write(freezer.0.join("cgroup.procs"), pid.to_string())?;
        let state = freezer.0.join("freezer.state");
        fs::write(&state, "FROZEN")?;
        eventually(|| same("freezer", fs::read_to_string(&state)?, "FROZEN\n")).map(|()| freezer)
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("freezer.state"), "THAWED");
        // The process moves back to the parent cgroup, if it has not been killed.
        for pid in fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default().lines() {
            let _ = fs::write(self.0.join("../cgroup.procs"), pid);
        }
        let _ = eventually(|| Ok(fs::remove_dir(&self.0)?));
    }
}

pub fn slow_to_die(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let (all, gpus) = (format!("{GPU}=6"), cluster.gpus()?);
    let dying = Application::submit(cluster, "dying", &all, &[])?;
    let [stuck] = dying.containers()?;
    // YARN watches only a container's first process, and so takes this one's GPUs to be free.
    stuck.probe.spawn(&Probe::command("worker"))?;
    let worker = Probe::find(&cluster.guest, "worker")?;
    let freezer = Freezer::hold(worker.outer_pid()?)?;
    dying.kill()?;
    let next = Application::submit(cluster, "next", &all, &[])?;

    let mut waiter = None;
    checks.check("while a killed worker is stuck, the next container waits (YARN-8423)", || {
        let (id, lease) = eventually(|| {
            let waits = next.leases()?.into_iter().find(|(_, it)| it.state == LeaseState::Waiting);
            waits.filter(|(_, lease)| lease.pid.is_some()).context("no container waits")
        })?;
        waiter = Some(id);
        same("holders", lease.holders, [stuck.lease.id])
    });
    checks.check("the dying one's lease names that process", || {
        eventually(|| {
            let blockers = dying.leases()?.into_iter().flat_map(|(_, lease)| lease.blockers);
            same(
                "blockers",
                Vec::from_iter(blockers.map(|it| it.pid.cast_unsigned())),
                [worker.pid],
            )
        })
    });
    drop(freezer);
    let [container] = next.containers()?;
    checks.check("that same container starts once the process is gone", || {
        same("container", Some(&container.id), waiter.as_ref())?;
        container.opens_only_its_own(&gpus, 6)
    });

    checks.check("if the first process is stuck, the next application waits in YARN", || {
        let freezer = Freezer::hold(container.probe.outer_pid()?)?;
        next.kill()?;
        let last = Application::submit(cluster, "last", &all, &[])?;
        eventually(|| same("reserved", cluster.figure("containersReserved")?, 1))?;
        drop(freezer);
        let [container] = last.containers()?;
        container.opens_only_its_own(&gpus, 6)
    });
    Ok(())
}
