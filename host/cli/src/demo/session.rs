//! The demo's daemon, and the commands that it shows.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::ensure;
use hostler_api::Status;
use tempfile::TempDir;
use tokio::process::Command;

use crate::atomic_write::replace;
use crate::output::print;
use crate::private_daemon::{self, CONFIG, PrivateDaemon, SOCKET};

/// A first start compiles the plugins, perhaps in a debug build on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(120);
const SETTINGS: &str = "state-dir = 'state'\nplugin-dir = 'plugins'\nfence.mode = 'off'\n";

pub struct Session {
    folder: TempDir,
    daemon: PrivateDaemon,
}

impl Session {
    pub fn start(node: &str) -> anyhow::Result<Self> {
        let folder = private_daemon::scratch_folder("hostler-demo-")?;
        replace(&folder.path().join(CONFIG), SETTINGS.as_bytes())?;
        let daemon = PrivateDaemon::start(folder.path(), Some(node.as_ref()))?;
        Ok(Self { folder, daemon })
    }

    /// `hostler` with these arguments, as a client of this daemon.
    pub fn hostler<const N: usize>(&self, arguments: [&str; N]) -> anyhow::Result<Command> {
        let mut command = private_daemon::hostler(&self.path(SOCKET))?;
        command.args(arguments).current_dir(&self.folder);
        // The runner of the demo's submitted jobs must leave nothing outside the folder.
        command.env("XDG_STATE_HOME", self.path("home")).env("HOSTLER_LINGER", "no");
        Ok(command)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Prints a command, runs it, and prints what it said. Returns its output if it succeeded.
    pub async fn show(&self, arguments: &[&str]) -> anyhow::Result<Option<String>> {
        let typed =
            |word: &&str| if word.contains(' ') { format!("'{word}'") } else { (*word).into() };
        print(&format!("$ hostler {}\n", Vec::from_iter(arguments.iter().map(typed)).join(" ")))?;
        let ran = self.hostler([])?.args(arguments).output().await?;
        print(&String::from_utf8_lossy(&[&ran.stderr[..], &ran.stdout].concat()))?;
        Ok(ran.status.success().then(|| String::from_utf8_lossy(&ran.stdout).into()))
    }

    pub async fn until(&mut self, reached: impl Fn(&Status) -> bool) -> anyhow::Result<Status> {
        self.daemon.until(TIMEOUT, reached).await
    }

    /// On a busy machine the daemon answers before it has checked every device. The first job would
    /// then get the first two that were checked, and not the best pair.
    pub async fn until_all_are_checked(&self) -> anyhow::Result<()> {
        let started = Instant::now();
        while !self.hostler(["place", "--gpus", "8"])?.output().await?.status.success() {
            ensure!(started.elapsed() < TIMEOUT, "the daemon did not check its devices in time");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    pub async fn stop(self) -> anyhow::Result<()> {
        self.daemon.stop(TIMEOUT).await?;
        Ok(self.folder.close()?)
    }
}
