//! A daemon in a scratch folder, which touches nothing of a daemon that the machine already has.

use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use hostler_api::{Client, Status};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::output::print;
use crate::replacing::replace;

/// A first start compiles the plugins, perhaps in a debug build on a busy machine.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Stage {
    folder: TempDir,
    daemon: Child,
    client: Client,
}

impl Stage {
    pub fn start(node: &str) -> anyhow::Result<Self> {
        // Device nodes cannot be opened on a `nodev` mount, which /tmp often is.
        let takes_nodes = |folder: &PathBuf| {
            let unfit = StatVfsMountFlags::NODEV | StatVfsMountFlags::RDONLY;
            statvfs(folder).is_ok_and(|mount| !mount.f_flag.intersects(unfit))
        };
        let base = [std::env::temp_dir(), "/var/tmp".into()].into_iter().find(takes_nodes);
        let base = base.unwrap_or_else(std::env::temp_dir);
        let folder = tempfile::Builder::new().prefix("hostler-demo-").tempdir_in(&base);
        let folder =
            folder.with_context(|| format!("cannot make a folder in {}", base.display()))?;

        let (config, socket) = (folder.path().join("hostler.toml"), folder.path().join("socket"));
        replace(&config, b"state-dir = 'state'\nplugin-dir = 'plugins'\n")?;
        let mut daemon = command(&folder)?;
        daemon.args(["daemon", "--simulate", node, "--config"]).arg(config);
        let daemon = daemon.stderr(File::create(folder.path().join("log"))?).spawn()?;
        Ok(Self { folder, daemon, client: Client::new(&socket) })
    }

    /// `hostler` with these arguments, as a client of this daemon.
    pub fn hostler<const N: usize>(&self, arguments: [&str; N]) -> anyhow::Result<Command> {
        let mut command = command(&self.folder)?;
        command.args(arguments);
        Ok(command)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Prints a command, runs it, prints what it said, and tells whether it succeeded.
    pub async fn show(&self, arguments: &[&str]) -> anyhow::Result<bool> {
        let typed =
            |word: &&str| if word.contains(' ') { format!("'{word}'") } else { (*word).into() };
        print(&format!("$ hostler {}\n", Vec::from_iter(arguments.iter().map(typed)).join(" ")))?;
        let ran = command(&self.folder)?.args(arguments).output().await?;
        print(&String::from_utf8_lossy(&[ran.stderr, ran.stdout].concat()))?;
        Ok(ran.status.success())
    }

    pub async fn until(&mut self, reached: impl Fn(&Status) -> bool) -> anyhow::Result<Status> {
        let started = Instant::now();
        loop {
            if let Some(status) = self.client.status().await.ok().filter(&reached) {
                return Ok(status);
            }
            if self.daemon.try_wait()?.is_some() || started.elapsed() > PATIENCE {
                let log = std::fs::read_to_string(self.folder.path().join("log"))?;
                bail!("the daemon did not do as expected. Its log:\n{log}");
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    /// Lets the daemon remove the cgroups of its jobs, which have been killed, and then stops it.
    pub async fn clear(mut self) -> anyhow::Result<()> {
        if self.client.status().await.is_ok() {
            self.until(|status| status.leases.is_empty()).await?;
        }
        if let Some(pid) = self.daemon.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
            kill_process(pid, Signal::TERM)?;
            self.daemon.wait().await?;
        }
        Ok(self.folder.close()?)
    }
}

/// In a process group of its own, so that Ctrl-C reaches only the demo, which clears up in order.
fn command(folder: &TempDir) -> anyhow::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env("HOSTLER_SOCKET", folder.path().join("socket")).process_group(0).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok(command)
}
