//! A fenced node whose daemon runs a real NVML worker on the fake library, and the faults that can
//! be injected into it. This code runs inside the namespaces, where every process belongs to the
//! campaign.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use hostler_test_support::fake_nvml::{FakeNvml, GPUS, address};
use hostler_test_support::programs::output;
use procfs::process::{Process, all_processes};
use rustix::process::{Pid, Signal, kill_process};

use super::batch::killer::{LAUNCH, RUNNER};
use super::booking::users::BOOKERS;
use super::evidence::now;
use super::users::USERS;
use super::{HOME, SWAPPED};
use crate::checks::{eventually, same};

const CONFIG: &str = r#"
fence.mode = "enforce"
sharing.allow = true
leases.kill-after = "200ms"
queues.urgent.priority = 1
preemption = { min-run-time = "100ms", grace = "300ms" }
booking.notice = "0s"
health = { interval = "200ms", clean-checks = 1 }
plugins.nvidia.replace-bundled = true
plugins.nvidia.grant = ["nvml", "mig", "nodes", "variables", "mounts", "driver-files", "kernel-log", "run"]
plugins.topology.replace-bundled = true
"#;

const NVML_WORKER: &str = "nvml-worker";

pub fn nvml() -> FakeNvml<'static> {
    FakeNvml(HOME.as_ref())
}

fn sh(script: &str) -> Result<String> {
    Ok(output(Command::new("sh").args(["-ec", script]).current_dir(HOME))?.trim().into())
}

/// Replaces the file atomically, so that the daemon never reads half of it.
fn replace(path: &str, content: impl AsRef<[u8]>) -> Result<()> {
    fs::write(format!("{path}.new"), content)?;
    Ok(fs::rename(format!("{path}.new"), path)?)
}

#[derive(Default)]
pub struct Node {
    daemon: Option<Child>,
    /// The GPUs whose faults no daemon has yet been told to clear.
    faulty: BTreeSet<u32>,
    /// How many lines the kernel log has.
    logged: u32,
}

impl Node {
    pub fn make() -> Result<Self> {
        sh("mkdir -p stderr /etc/hostler/plugins; chmod 755 .")?;
        for user in USERS.into_iter().chain(BOOKERS) {
            // The machine may have such a user, but its home folders are hidden.
            sh(&format!("id {user} || useradd {user}; install -d -o {user} /home/{user}"))?;
            sh(&format!("mkdir -p /sys/fs/cgroup/user.slice/{user}"))?;
        }
        nvml().plug_in()?;
        configure("topology")?;
        Ok(Self::default())
    }

    pub fn start(&mut self) -> Result<()> {
        let mut log =
            File::options().create(true).append(true).open(format!("{HOME}/daemon.log"))?;
        writeln!(log, "-- started at {}", now())?;
        let mut daemon = Command::new("hostler");
        daemon.arg("daemon").envs([nvml().variable()]).stderr(log);
        self.daemon = Some(daemon.spawn()?);
        Ok(())
    }

    pub fn kill(&mut self) -> Result<()> {
        let mut daemon = self.daemon.take().context("no daemon was started")?;
        same("the daemon's own end", daemon.try_wait()?, None)?;
        daemon.kill()?;
        Ok(daemon.wait().map(drop)?)
    }

    /// Waits until the daemon answers.
    pub fn leases(&self) -> Result<BTreeSet<u64>> {
        let listed = eventually(|| sh("hostler leases --json"))?;
        let leases: Vec<hostler_api::Lease> = serde_json::from_str(&listed)?;
        Ok(leases.iter().map(|lease| lease.id.0).collect())
    }

    /// Waits until the first daemon has checked every GPU. On a busy machine a new node takes longer
    /// for that than the daemons that follow will live, and none of them would grant anything.
    pub fn warm_up(&self) -> Result<()> {
        eventually(|| sh(&format!("hostler run --gpus {GPUS} --no-wait -- true"))).map(drop)
    }

    /// Returns whether there was a worker to kill.
    pub fn kill_worker(&self) -> Result<bool> {
        Ok(processes(NVML_WORKER)?.into_iter().any(|pid| kill_process(pid, Signal::KILL).is_ok()))
    }

    /// Puts a file in the place of a bundled plugin, or takes it away again.
    pub fn swap_plugin(&self, which: usize) -> Result<()> {
        let file = format!("{}.wasm", SWAPPED[which]);
        let installed = format!("/etc/hostler/plugins/{file}");
        match fs::exists(&installed)? {
            true => Ok(fs::remove_file(installed)?),
            false => replace(&installed, fs::read(format!("{HOME}/{file}"))?),
        }
    }

    /// Reports a lost GPU through NVML or the kernel log. Only one GPU is faulty at a time, so that
    /// jobs keep running.
    pub fn fail(&mut self, minor: u32, logged: bool) -> Result<()> {
        self.clear_faults()?;
        self.faulty.insert(minor);
        if !logged {
            return nvml().lose(Some(minor));
        }
        self.logged += 1;
        let (number, address) = (self.logged, address(minor));
        let line =
            format!("3,{number},{},-;NVRM: GPU {address}: GPU has fallen off the bus.\n", now());
        let mut log = File::options().append(true).open(nvml().kernel_log())?;
        Ok(log.write_all(line.as_bytes())?)
    }

    pub fn clear_faults(&mut self) -> Result<()> {
        nvml().lose(None)?;
        self.faulty.retain(|minor| sh(&format!("hostler clear {minor}")).is_err());
        Ok(())
    }

    /// Lists what is left over or missing. Call it once every job has ended.
    pub fn leaks(&mut self) -> Vec<String> {
        let left = |find| eventually(|| same("left", sh(find)?, ""));
        let checks = [
            eventually(|| same("leases", self.leases()?, BTreeSet::new())),
            eventually(|| {
                // A fault that was cleared before any daemon had seen it can still appear later.
                self.faulty.extend(0..GPUS);
                self.clear_faults()?;
                sh(&format!("hostler run --gpus {GPUS} --no-wait -- true")).map(drop)
            }),
            left("find /sys/fs/cgroup -name 'hostler-*'"),
            left("find /sys/fs/bpf -name 'hostler-*' ! -name '*-fence-*'"),
            eventually(|| same("workers", processes(NVML_WORKER)?.len(), 1)),
            eventually(|| same("runners", [processes(RUNNER)?, processes(LAUNCH)?].concat(), [])),
        ];
        checks.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect()
    }
}

pub fn configure(placement: &str) -> Result<()> {
    let config = format!("{}scheduling.placement = '{placement}'{CONFIG}", nvml().config());
    replace("/etc/hostler/hostler.toml", config)
}

/// The processes that run this hidden command of `hostler`.
pub fn processes(command: &str) -> Result<Vec<Pid>> {
    let is_worker = |it: &Process| it.cmdline().is_ok_and(|it| it.contains(&command.into()));
    Ok(all_processes()?
        .flatten()
        .filter(is_worker)
        .filter_map(|it| Pid::from_raw(it.pid))
        .collect())
}
