//! A fenced node whose daemon has a real NVML worker, on the fake library, and the harm that can be
//! done to it. It runs inside the namespaces, where every process is the campaign's.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::evidence::now;
use super::users::USERS;
use super::{HOME, SWAPPED};
use crate::interop::checks::{eventually, same};

pub const GPUS: u32 = 8;

const CONFIG: &str = r#"
discovery.root = "/run/campaign/root"
nvml.library = "/run/campaign/libfake-nvml.so"
fence.mode = "enforce"
sharing.allow = true
leases.kill-after = "200ms"
health = { interval = "200ms", clean-checks = 1 }
plugins.nvidia.replace-bundled = true
plugins.topology.replace-bundled = true
"#;

pub fn node_of(minor: u32) -> String {
    format!("{HOME}/root/dev/nvidia{minor}")
}

fn address(minor: u32) -> String {
    format!("0000:{:02x}:00.0", minor + 1)
}

fn sh(script: &str) -> Result<String> {
    let output = Command::new("sh").args(["-ec", script]).current_dir(HOME).output()?;
    ensure!(output.status.success(), "`{script}`: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

/// In one step, so that the daemon never reads half of it.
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
        sh("mkdir -p told root/dev /etc/hostler/plugins; touch root/dev/kmsg; chmod 755 .")?;
        for user in USERS {
            sh(&format!("useradd {user}; mkdir -p /sys/fs/cgroup/user.slice/{user}"))?;
        }
        for minor in 0..GPUS {
            let folder = format!("root/proc/driver/nvidia/gpus/{}", address(minor));
            sh(&format!("mknod -m 666 {} c 63 {minor}; mkdir -p {folder}", node_of(minor)))?;
            let facts = format!("Model: Fake\nGPU UUID: GPU-{minor}\nDevice Minor: {minor}\n");
            fs::write(format!("{HOME}/{folder}/information"), facts)?;
        }
        tell_nvml(None)?;
        configure("topology")?;
        Ok(Self::default())
    }

    pub fn start(&mut self) -> Result<()> {
        let mut log =
            File::options().create(true).append(true).open(format!("{HOME}/daemon.log"))?;
        writeln!(log, "-- started at {}", now())?;
        let mut daemon = Command::new("hostler");
        daemon.arg("daemon").env("FAKE_NVML", format!("{HOME}/nvml")).stderr(log);
        self.daemon = Some(daemon.spawn()?);
        Ok(())
    }

    pub fn kill(&mut self) -> Result<()> {
        let mut daemon = self.daemon.take().context("no daemon was started")?;
        same("the daemon's own end", daemon.try_wait()?, None)?;
        daemon.kill()?;
        Ok(daemon.wait().map(drop)?)
    }

    /// Waits until it answers.
    pub fn leases(&self) -> Result<BTreeSet<u64>> {
        let listed = eventually(|| sh("hostler leases --json"))?;
        let leases: Vec<hostler_api::Lease> = serde_json::from_str(&listed)?;
        Ok(leases.iter().map(|lease| lease.id.0).collect())
    }

    /// Says whether there was one.
    pub fn kill_worker(&self) -> Result<bool> {
        Ok(workers()?.into_iter().any(|pid| kill_process(pid, Signal::KILL).is_ok()))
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

    /// Has NVML lose a GPU, or the kernel log say so. One is faulty at a time, so that jobs go on.
    pub fn fail(&mut self, minor: u32, logged: bool) -> Result<()> {
        self.mend()?;
        self.faulty.insert(minor);
        if !logged {
            return tell_nvml(Some(minor));
        }
        self.logged += 1;
        let (number, address) = (self.logged, address(minor));
        let line =
            format!("3,{number},{},-;NVRM: GPU {address}: GPU has fallen off the bus.\n", now());
        let mut log = File::options().append(true).open(format!("{HOME}/root/dev/kmsg"))?;
        Ok(log.write_all(line.as_bytes())?)
    }

    pub fn mend(&mut self) -> Result<()> {
        tell_nvml(None)?;
        self.faulty.retain(|minor| sh(&format!("hostler clear {minor}")).is_err());
        Ok(())
    }

    /// For when every job has ended.
    pub fn leaks(&mut self) -> Vec<String> {
        let left = |find| eventually(|| same("left", sh(find)?, ""));
        let checks = [
            eventually(|| same("leases", self.leases()?, BTreeSet::new())),
            eventually(|| {
                // A fault that was cleared before any daemon had judged it comes afterwards.
                self.faulty.extend(0..GPUS);
                self.mend()?;
                sh(&format!("hostler run --gpus {GPUS} --no-wait -- true")).map(drop)
            }),
            left("find /sys/fs/cgroup -name 'hostler-*'"),
            left("find /sys/fs/bpf -name 'hostler-*' ! -name '*-fence-*'"),
            eventually(|| same("workers", workers()?.len(), 1)),
        ];
        checks.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect()
    }
}

pub fn configure(placement: &str) -> Result<()> {
    replace("/etc/hostler/hostler.toml", format!("scheduling.placement = '{placement}'{CONFIG}"))
}

fn tell_nvml(lost: Option<u32>) -> Result<()> {
    let gpu = |minor| {
        let error = if lost == Some(minor) { "error 15\n" } else { "" };
        format!("gpu GPU-{minor} {} {minor} Fake\nmemory 16384\n{error}", address(minor))
    };
    replace(&format!("{HOME}/nvml"), String::from_iter((0..GPUS).map(gpu)))
}

fn workers() -> Result<Vec<Pid>> {
    let worker = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let words = fs::read_to_string(entry.path().join("cmdline")).ok()?;
        (words.split('\0').nth(1) == Some("nvml-worker")).then_some(pid)
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(worker).collect())
}
