//! A release build's daemon, in a folder of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hostler_api::{Client, Lease, Status};
use hostler_core::Isolation;
use hostler_test_support::fake_nvml::FakeNvml;
use hostler_test_support::programs::Running;
use tempfile::TempDir;
use tokio::time::sleep;

pub const PATIENCE: Duration = Duration::from_secs(60);
/// The daemon runs on the machine itself, which no benchmark may fence.
const SETTINGS: &str =
    "state-dir = 'state'\nplugin-dir = 'plugins'\nsocket = 'socket'\nfence.mode = 'off'\n";

pub struct Daemon {
    command: Command,
    process: Running,
    /// Holds its `socket` and its `state`.
    folder: TempDir,
}

impl Daemon {
    /// Starts a daemon on a simulated node, or else on the fake NVML library. It may not answer
    /// yet.
    pub fn start(hostler: &Path, node: Option<&str>, config: &str) -> Result<Self> {
        Self::prepare(hostler, |folder, command| {
            if let Some(node) = node {
                command.args(["--simulate", node]);
                return Ok(config.into());
            }
            let nvml = FakeNvml(folder);
            nvml.compile().and_then(|()| nvml.plug_in())?;
            command.envs([nvml.variable()]);
            Ok(format!("{config}{}", nvml.config()))
        })
    }

    /// `set_up` fills its folder, adds to its command, and returns its settings.
    pub fn prepare(
        hostler: &Path,
        set_up: impl FnOnce(&Path, &mut Command) -> Result<String>,
    ) -> Result<Self> {
        // Unlike /tmp, this folder is rarely mounted with `nodev`.
        let folder = tempfile::tempdir_in("/var/tmp")?;
        let (file, mut command) = (folder.path().join("hostler.toml"), Command::new(hostler));
        command.args(["daemon", "--config"]).arg(&file);
        command.env_remove("HOSTLER_SOCKET").stderr(Stdio::null());
        fs::write(file, format!("{SETTINGS}{}", set_up(folder.path(), &mut command)?))?;
        Ok(Self { process: Running(command.spawn()?), command, folder })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    pub fn client(&self) -> Client {
        Client::new(&self.path("socket"))
    }

    /// `hostler` with these words, as this daemon's client.
    pub fn hostler(&self, words: &[&str]) -> Command {
        let mut command = Command::new(self.command.get_program());
        command.args(words).env("HOSTLER_SOCKET", self.path("socket")).stderr(Stdio::null());
        command
    }

    /// Waits until it has devices.
    pub async fn ready(&self) -> Result<Status> {
        let began = Instant::now();
        loop {
            match self.client().status().await {
                Ok(status) if !status.devices.is_empty() => return Ok(status),
                _ => sleep(Duration::from_millis(1)).await,
            }
            ensure!(began.elapsed() < PATIENCE, "the daemon did not start");
        }
    }

    /// Waits until it has devices, and fails if it would confine no job.
    pub async fn enforcing(&self) -> Result<()> {
        let status = self.ready().await?;
        let why = status.isolation_reason;
        ensure!(status.isolation != Isolation::Advisory, "leases are advisory: {why}");
        Ok(())
    }

    /// It asks seldom, because a long list takes the daemon's time.
    pub async fn until_leases(&self, reached: impl Fn(&[Lease]) -> bool) -> Result<()> {
        let (mut client, began) = (self.client(), Instant::now());
        while !reached(&client.leases().await?) {
            ensure!(began.elapsed() < PATIENCE, "the jobs do not get their leases");
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    /// Waits until it has no lease, and so no cgroup that it would leave behind.
    pub async fn idle(&self) -> Result<()> {
        let (mut client, began) = (self.client(), Instant::now());
        while !client.leases().await?.is_empty() {
            ensure!(began.elapsed() < PATIENCE, "a lease does not end");
            sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    /// Returns the moment at which the new daemon was started.
    pub fn restart(&mut self) -> Result<Instant> {
        self.process.0.kill().and_then(|()| self.process.0.wait())?;
        let started = Instant::now();
        self.process.0 = self.command.spawn()?;
        Ok(started)
    }
}
