//! The daemon that the self-test goes through: the installed one if it answers, or else its own.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use hostler_api::{Client, Device, Plugin, Problem, Status, paths};
use hostler_core::{DeviceId, Isolation};
use hostler_daemon::Options;
use hostler_engine::settings::Paths;
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use super::config::{Config, PRIVATE_INTERVAL};
use super::report::{Checked, Outcome, Report, fail, skip};
use super::{Flags, nvidia, owners, tool};
use crate::atomic_write::replace;
use crate::capture::{NAME_KEPT, NOT_FAITHFUL};
use crate::private_daemon::{self, CONFIG, PrivateDaemon, SOCKET};

/// The kernel gives the machine's own PID namespace this number.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
const POLL: Duration = Duration::from_millis(100);

pub struct Session<'a> {
    pub flags: &'a Flags,
    pub report: &'a mut Report,
    pub config: Config,
    pub scratch: &'a Path,
    pub is_private: bool,
    pub is_simulated: bool,
    pub in_maintenance: bool,
    /// False in a container, where the process ids that drivers report mean nothing.
    pub sees_all_processes: bool,
    /// Why the private daemon must grant nothing.
    pub other_owner: Option<String>,
    /// The time between two of the daemon's health checks.
    pub check_interval: Duration,
    socket: PathBuf,
    pub client: Client,
    latest: Option<Status>,
    paths: Paths,
    /// The sockets at which a daemon might be, but none answers.
    unanswered: Vec<PathBuf>,
}

impl<'a> Session<'a> {
    pub async fn find(
        flags: &'a Flags,
        named: Option<&Path>,
        scratch: &'a Path,
        report: &'a mut Report,
    ) -> anyhow::Result<Self> {
        let paths_by = |config| hostler_daemon::paths(&Options { config, ..Options::default() });
        let mut paths = paths_by(flags.config.clone())?;
        let sockets: Vec<PathBuf> = match named {
            _ if flags.simulate.is_some() => Vec::new(),
            Some(socket) => vec![std::path::absolute(socket)?],
            None => vec![paths::find_socket(), paths.socket.clone()],
        };
        let (mut installed, mut unanswered) = (None, vec![paths.socket.clone()]);
        for socket in sockets {
            match Client::new(&socket).with_timeout(flags.timeout).status().await {
                // A forgotten simulation owns no device, and must not be mistaken for the real
                // node.
                Ok(status) if status.simulation.is_some() && named.is_none() => {
                    unanswered.retain(|other| *other != socket);
                }
                Ok(status) => {
                    installed = Some((socket, status));
                    break;
                }
                Err(_) => unanswered.push(socket),
            }
        }
        let (socket, latest) = installed.unzip();
        if let (Some(status), None) = (&latest, &flags.config)
            && let Ok(theirs) = paths_by(Some(status.config.clone()))
        {
            paths = theirs;
        }
        let config = Config::derive(&paths)?;
        replace(&scratch.join(CONFIG), config.text().as_bytes())?;

        let is_private = socket.is_none();
        let simulation = match &latest {
            Some(status) => status.simulation.clone(),
            None => flags.simulate.as_ref().map(|node| node.to_string_lossy().into()),
        };
        report.begin(if is_private { "private" } else { "installed" }, simulation.as_deref());
        let socket = socket.unwrap_or_else(|| scratch.join(SOCKET));
        let namespace = std::fs::metadata("/proc/self/ns/pid");
        Ok(Self {
            is_simulated: simulation.is_some(),
            in_maintenance: latest.as_ref().is_some_and(|status| status.maintenance.is_some()),
            sees_all_processes: namespace.is_ok_and(|it| it.ino() == FIRST_PID_NAMESPACE),
            other_owner: None,
            check_interval: if is_private { PRIVATE_INTERVAL } else { config.installed_interval },
            client: Client::new(&socket).with_timeout(flags.timeout),
            flags,
            report,
            config,
            scratch,
            is_private,
            socket,
            latest,
            paths,
            unanswered,
        })
    }

    /// Returns once the daemon has found the devices. A private one is left in `slot`, to be
    /// stopped however this ends. `driver_start` is how long a driver has just taken to start.
    pub async fn start(
        &mut self,
        slot: &mut Option<PrivateDaemon>,
        driver_start: Duration,
    ) -> anyhow::Result<()> {
        if self.is_private {
            let daemon = PrivateDaemon::start(self.scratch, self.flags.simulate.as_deref())?;
            let daemon = slot.insert(daemon);
            self.latest = Some(daemon.until(self.start_timeout(), |_| true).await?);
            if !self.is_simulated {
                self.other_owner = self.find_other_owner(daemon.pid()).await;
            }
        }
        // A plugin fails for as long as its driver is starting.
        let (began, mut time_limit) = (Instant::now(), self.flags.timeout + 2 * driver_start);
        let problems = loop {
            let plugins = self.client.plugins().await?;
            let status = self.refresh().await?;
            let has_none = |name: &str| status.devices.iter().all(|it| it.plugin != name);
            let failing = plugins.iter().filter(|it| it.file.is_none() && has_none(&it.name));
            let error = |it: &Plugin| Some(format!("{}: {}", it.name, it.error.as_ref()?));
            let mut problems = Vec::from_iter(failing.filter_map(error));
            let discovering = status.problems.iter().filter(|it| it.topic == Problem::DISCOVERY);
            problems.extend(discovering.map(Problem::to_string));
            if let Some(reason) = nvidia::still_starting(status) {
                time_limit = time_limit.max(self.start_timeout());
                problems.push(reason);
            }
            if problems.is_empty() || !self.is_private || began.elapsed() > time_limit {
                self.describe(&Vec::from_iter(plugins.into_iter().map(|plugin| plugin.name)));
                break problems;
            }
            sleep(POLL).await;
        };
        if !problems.is_empty() {
            self.report.add(None, "daemon", fail(problems.join("; ")));
        }
        Ok(())
    }

    /// Only the plugins' notes are reported, because the daemon's others name people and their
    /// jobs.
    fn describe(&mut self, plugins: &[String]) {
        let Some(status) = &self.latest else { return };
        self.report.describe(status);
        for note in &status.notes {
            if note.split_once(": ").is_some_and(|(who, _)| plugins.iter().any(|it| it == who)) {
                self.report.note(note);
            }
        }
    }

    async fn find_other_owner(&self, ours: Option<u32>) -> Option<String> {
        let (sockets, state) = (self.unanswered.clone(), self.paths.state.clone());
        let found = self.read_files(move |root| owners::find(root, &sockets, &state, ours)).await;
        found.unwrap_or_else(|_| Some("the search for other daemons did not end".into()))
    }

    /// Reads files below the node's root, which can block.
    pub async fn read_files<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Path) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        let root = self.config.root();
        let reading = tokio::task::spawn_blocking(move || read(&root));
        Ok(timeout(self.flags.timeout, reading).await.context("a read of sysfs did not end")??)
    }

    pub fn start_timeout(&self) -> Duration {
        6 * self.flags.timeout
    }

    /// The status at the last refresh.
    pub fn status(&self) -> &Status {
        self.latest.as_ref().expect("checks run only after the daemon has answered")
    }

    pub async fn refresh(&mut self) -> anyhow::Result<&Status> {
        Ok(self.latest.insert(self.client.status().await?))
    }

    /// Returns without an error after the time for two checks, so the caller must verify the
    /// condition.
    pub async fn wait_for(
        &mut self,
        mut reached: impl FnMut(&Status) -> bool,
    ) -> anyhow::Result<()> {
        let deadline = Instant::now() + self.flags.timeout + 2 * self.check_interval;
        while !reached(self.refresh().await?) && Instant::now() < deadline {
            sleep(POLL).await;
        }
        Ok(())
    }

    pub fn devices_of(&self, plugin: &str) -> Vec<Device> {
        self.status().devices.iter().filter(|device| device.plugin == plugin).cloned().collect()
    }

    pub fn device(&self, id: &DeviceId) -> anyhow::Result<&Device> {
        let device = self.status().devices.iter().find(|device| device.id == *id);
        device.with_context(|| format!("Hostler no longer lists {id}"))
    }

    pub fn require_real(&self) -> Checked<()> {
        if self.is_simulated { skip("the node is simulated") } else { Ok(()) }
    }

    pub fn require_isolation(&self) -> Checked<()> {
        match self.status() {
            Status { isolation: Isolation::Advisory, isolation_reason: why, .. } => {
                skip(format!("leases are advisory here: {why}"))
            }
            _ => Ok(()),
        }
    }

    /// This program, as a client of the daemon.
    pub fn hostler(&self) -> anyhow::Result<Command> {
        let mut command = private_daemon::hostler(&self.socket)?;
        // Any temporary files that it leaves are removed with the scratch folder.
        command.env("TMPDIR", self.scratch).env_remove(hostler_api::TOPO_POLICY);
        Ok(command)
    }

    /// The text of a recording of the node, and whether its replay is right.
    pub async fn capture(&self) -> Checked<(String, Outcome)> {
        if self.is_simulated && !self.is_private {
            return skip("the daemon's simulated node cannot be recorded from outside");
        }
        let (mut capture, file) = (self.hostler()?, self.scratch.join("capture.json"));
        capture.arg("capture").arg(&file).arg("--config").arg(self.scratch.join(CONFIG));
        capture.args(self.flags.simulate.iter().flat_map(|node| ["--simulate".as_ref(), &**node]));
        let printed = tool::output("hostler capture", &mut capture, self.start_timeout()).await?;
        let recorded = "the node is recorded, and a replay has the same devices";
        let outcome = match printed.lines().find(|line| line.starts_with(NOT_FAITHFUL)) {
            Some(warning) => fail(warning.trim_start_matches("warning: ")),
            // The report is meant to be shared, so it does not give the name.
            None if printed.contains(NAME_KEPT) => Ok(format!(
                "{recorded}; the recording may name a user, and `hostler capture` says whom"
            )),
            None => Ok(recorded.into()),
        };
        Ok((std::fs::read_to_string(file)?, outcome))
    }
}
