//! A fenced node whose daemon runs a real NVML worker on the fake library, and the faults that can
//! be injected into it. This code runs inside the namespaces, where every process belongs to the
//! campaign.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use hostler_test_support::fake_nvml::{FakeNvml, GPUS, address};
use hostler_test_support::programs::output;
use rustix::process::{Pid, Signal, kill_process};

use super::batch::killer::{LAUNCH, RUNNER};
use super::booking::users::BOOKERS;
use super::evidence::now;
use super::outage::driver;
use super::units::{LOSABLE, SPLITTABLE};
use super::users::USERS;
use super::{HOME, SWAPPED, api};
use crate::checks::{eventually, eventually_within, same};

const CONFIG: &str = r#"
fence.mode = "enforce"
sharing.allow = true
leases.kill-after = "200ms"
queues.urgent.priority = 1
preemption = { min-run-time = "100ms", grace = "300ms" }
booking.notice = "0s"
health = { interval = "300ms", clean-checks = 1, auto-reset = true, reset-backoff = "100ms" }
partitioning.on-demand = ["GPU-7"]
plugins.nvidia.programs.nvidia-smi.path = "/run/campaign/nvidia-smi"
plugins.nvidia.replace-bundled = true
plugins.nvidia.grant = ["nvml", "mig", "nodes", "variables", "mounts", "driver-files", "kernel-log", "run"]
plugins.topology.replace-bundled = true
"#;

/// A daemon that has to compile its plugins can take minutes to start on an overloaded machine.
const START: Duration = Duration::from_secs(300);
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
}

impl Node {
    pub fn make() -> Result<Self> {
        sh("mkdir -p stderr /etc/hostler/plugins; chmod 755 .")?;
        for user in USERS.into_iter().chain(BOOKERS) {
            // The machine may have such a user, but its home folders are hidden.
            sh(&format!("id {user} || useradd {user}; install -d -o {user} /home/{user}"))?;
            sh(&format!("mkdir -p /sys/fs/cgroup/user.slice/{user}"))?;
        }
        for card in SPLITTABLE {
            nvml().make_splittable(card)?;
            fs::write(nvml().mig_changes(card), "")?;
        }
        fs::write(format!("{HOME}/nvidia-smi"), driver::SCRIPT)?;
        sh("chmod 755 nvidia-smi")?;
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
        Ok(eventually_within(START, api::leases)?.iter().map(|lease| lease.id.0).collect())
    }

    /// Starts a daemon, and waits until it has compiled the plugins and checked every GPU. On a busy
    /// machine that takes longer than the daemons that follow will live.
    pub fn warm_up(&mut self) -> Result<()> {
        let job = format!("hostler run --gpus {GPUS} --placement spread --no-wait -- true");
        // The files need not be those that the binary bundles.
        for _files_then_bundled in 0..2 {
            (0..SWAPPED.len()).try_for_each(|which| self.swap_plugin(which))?;
            self.start()?;
            eventually_within(START, || sh(&job))?;
            self.kill()?;
        }
        self.start()?;
        self.leases().map(drop)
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
        log_line(&format!("NVRM: GPU {}: GPU has fallen off the bus.", address(minor)))
    }

    pub fn clear_faults(&mut self) -> Result<()> {
        nvml().lose(None)?;
        let clear = |id: String| api::call(async |client| client.clear(&id).await);
        self.faulty.retain(|minor| clear(format!("GPU-{minor}")).is_err());
        Ok(())
    }

    /// Lists what is left over or missing. Call it once every job has ended.
    pub fn leaks(&mut self) -> Vec<String> {
        let left = |find| eventually(|| same("left", sh(find)?, ""));
        let checks = [
            eventually(|| same("leases", self.leases()?, BTreeSet::new())),
            eventually(|| {
                // A fault that was cleared before any daemon had seen it can still appear later.
                self.faulty.extend(LOSABLE);
                self.clear_faults()?;
                // It has to wait if a card must be joined for it.
                sh(&format!("hostler run --gpus {GPUS} --wait 5s -- true")).map(drop)
            }),
            left("find /sys/fs/cgroup -name 'hostler-*'"),
            left("find /sys/fs/bpf -name 'hostler-*' ! -name '*-fence-*'"),
            eventually(|| same("workers", processes(NVML_WORKER)?.len(), 1)),
            eventually(|| same("runners", [processes(RUNNER)?, processes(LAUNCH)?].concat(), [])),
        ];
        checks.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect()
    }
}

/// Adds a line to the kernel's log.
pub fn log_line(text: &str) -> Result<()> {
    static LINES: Mutex<u32> = Mutex::new(0);
    let mut lines = LINES.lock().unwrap_or_else(PoisonError::into_inner);
    *lines += 1;
    let mut log = File::options().append(true).open(nvml().kernel_log())?;
    Ok(log.write_all(format!("3,{lines},{},-;{text}\n", now()).as_bytes())?)
}

pub fn configure(placement: &str) -> Result<()> {
    let config = format!("{}scheduling.placement = '{placement}'{CONFIG}", nvml().config());
    replace("/etc/hostler/hostler.toml", config)
}

/// The processes that run this hidden command of `hostler`.
pub fn processes(command: &str) -> Result<Vec<Pid>> {
    among_newest(usize::MAX, command)
}

/// The same among the processes with the highest pids, which is cheap enough to ask all the time.
pub fn among_newest(count: usize, command: &str) -> Result<Vec<Pid>> {
    let names = fs::read_dir("/proc")?.flatten().map(|entry| entry.file_name());
    let pids = Vec::from_iter(names.filter_map(|name| name.to_str()?.parse::<i32>().ok()));
    let runs_it = |pid: &i32| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline"));
        words.is_ok_and(|words| words.split('\0').any(|word| word == command))
    };
    Ok(pids.into_iter().rev().take(count).filter(runs_it).filter_map(Pid::from_raw).collect())
}
