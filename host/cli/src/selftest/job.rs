//! A real job that the self-test controls. Each request and each answer is one line of JSON.

use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow};
use hostler_api::Device;
use hostler_core::{LeaseId, span};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout};
use tokio::time::timeout;

use super::WORKER;
use super::report::{Checked, fail, skip};
use super::session::Session;
use crate::command::{Environment, set_variables};
use crate::output::print;
use crate::try_open::OWN_EXECUTABLE;

/// The exit codes of `hostler run` if the devices are busy, and if it is refused for another
/// reason.
const BUSY: i32 = 75;
const REFUSED: i32 = 125;

#[derive(Serialize, Deserialize)]
enum Request {
    Open(Vec<PathBuf>),
    Run(Program),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Program {
    pub path: PathBuf,
    pub arguments: Vec<String>,
    pub variables: Environment,
    /// Take its first line of JSON, and let it run until the job ends.
    pub keep_running: bool,
}

/// The result of trying to open a device node.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Access {
    Allowed,
    /// A device filter denies it.
    Denied,
    /// The node is missing, or its mode forbids it.
    Unknown(String),
}

pub struct Job {
    pub lease: LeaseId,
    process: Child,
    answers: BufReader<ChildStdout>,
    timeout: Duration,
    /// After a timeout, a late answer would be mistaken for the answer to the next request.
    is_stuck: bool,
}

impl Job {
    /// Returns once it runs under a lease of this device, or of none.
    pub async fn start(session: &Session<'_>, device: Option<&Device>) -> Checked<Self> {
        Self::start_with(session, device.as_slice(), None).await
    }

    /// The same for any number of devices, with only a `share` of each if one is given.
    pub async fn start_with(
        session: &Session<'_>,
        devices: &[&Device],
        share: Option<&str>,
    ) -> Checked<Self> {
        if let Some(sign) = &session.other_owner {
            return skip(format!(
                "another Hostler may own these devices: {sign}, but none answers; start that \
                 daemon, or name its socket with --socket"
            ));
        }
        let mut run = session.hostler()?;
        let ids = Vec::from_iter(devices.iter().map(|device| device.id.as_str()));
        match ids[..] {
            [] => run.args(["run", "--gpus", "0"]),
            _ => run.args(["run", "--device", &ids.join(",")]),
        };
        run.args(share.iter().flat_map(|share| ["--share", share]));
        // A device is not granted before the daemon has checked it.
        let timeout = session.flags.timeout;
        run.args(["--wait", &format!("{}ms", timeout.as_millis() / 2)]);
        run.args(["--", OWN_EXECUTABLE, WORKER, "job"]);
        let mut process = run.stdin(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().context("the job has no output")?);
        let mut job = Self { lease: LeaseId(0), process, answers, timeout, is_stuck: false };
        match job.receive().await {
            Ok(lease) => Ok(Self { lease: LeaseId(lease), ..job }),
            Err(error) => job.explain(error, session.is_private, share.is_some()).await,
        }
    }

    async fn explain(
        self,
        error: anyhow::Error,
        is_private: bool,
        is_share: bool,
    ) -> Checked<Self> {
        if self.is_stuck {
            return Err(error.into());
        }
        let ended = timeout(self.timeout, self.process.wait_with_output()).await;
        let ended = ended.ok().context("`hostler run` did not end")??;
        let (code, message) = (ended.status.code(), String::from_utf8_lossy(&ended.stderr));
        let message = message.split_once("error: ").map_or("", |(_, message)| message);
        // An installed daemon's own words may name other people, their queues and their jobs.
        match code {
            Some(BUSY) => {
                skip("the daemon did not grant the device, because another job has or wants it")
            }
            Some(REFUSED) if is_share && !is_private => {
                skip("the daemon refuses a share of the device; `hostler run --share` says why")
            }
            Some(REFUSED) if !is_private => {
                skip("the daemon refuses this user a lease; `hostler run` says why")
            }
            Some(_) => fail(format!("`hostler run` failed: {message}")),
            None => Err(error.into()),
        }
    }

    pub async fn opens(&mut self, nodes: &[PathBuf]) -> anyhow::Result<Vec<Access>> {
        self.ask(&Request::Open(nodes.into())).await
    }

    /// Returns what the program printed, whatever its exit status.
    pub async fn run(&mut self, program: Program) -> anyhow::Result<String> {
        let ran: Result<String, String> = self.ask(&Request::Run(program)).await?;
        ran.map_err(|why| anyhow!(why))
    }

    /// Tells it to end, and kills it if it does not.
    pub async fn finish(mut self) {
        drop(self.process.stdin.take());
        if !self.is_stuck {
            let _ = timeout(self.timeout, self.process.wait()).await;
        }
    }

    async fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> anyhow::Result<T> {
        anyhow::ensure!(!self.is_stuck, "the job is stuck in an earlier step");
        let line = serde_json::to_string(request)? + "\n";
        let input = self.process.stdin.as_mut().context("the job has no input")?;
        let sent = timeout(self.timeout, input.write_all(line.as_bytes())).await;
        sent.ok().and_then(Result::ok).context("the job has ended")?;
        self.receive().await
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> anyhow::Result<T> {
        let mut line = String::new();
        let heard = timeout(self.timeout, self.answers.read_line(&mut line)).await.ok();
        self.is_stuck = heard.is_none();
        heard
            .with_context(|| format!("the job did not answer within {}", span(self.timeout)))??;
        serde_json::from_str(&line).ok().context("the job has ended")
    }
}

/// Opening a device can wake or reset it. `access` goes through the same filter and reaches no
/// driver, so a node is really opened only to confirm that this is denied.
pub fn access(node: &Path) -> Access {
    let open =
        || rustix::fs::open(node, OFlags::NONBLOCK | OFlags::NOCTTY, Mode::empty()).map(drop);
    match rustix::fs::access(node, rustix::fs::Access::READ_OK) {
        Err(Errno::PERM) if open() == Err(Errno::PERM) => Access::Denied,
        Ok(()) | Err(Errno::PERM) => Access::Allowed,
        Err(error) => Access::Unknown(error.to_string()),
    }
}

pub fn answer(value: &impl Serialize) -> anyhow::Result<()> {
    print(&(serde_json::to_string(value)? + "\n"))
}

/// Runs inside the job, and answers requests until its input ends.
pub fn serve() -> anyhow::Result<()> {
    let lease = std::env::var("HOSTLER_LEASE").context("this command must run under a lease")?;
    answer(&lease.parse::<u64>()?)?;
    let mut running = Vec::new();
    for line in io::stdin().lines() {
        match serde_json::from_str(&line?)? {
            Request::Open(nodes) => answer(&Vec::from_iter(nodes.iter().map(|it| access(it))))?,
            Request::Run(program) => {
                answer(&run(program, &mut running).map_err(|error| error.to_string()))?;
            }
        }
    }
    // Waiting closes a program's input, which tells it to end.
    Ok(running.iter_mut().try_for_each(|child| child.wait().map(drop))?)
}

fn run(program: Program, running: &mut Vec<std::process::Child>) -> io::Result<String> {
    let mut command = std::process::Command::new(program.path);
    set_variables(&mut command, program.variables);
    command.args(program.arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
    hostler_linux::end_with_parent(command.stderr(Stdio::null()));
    let mut child = command.spawn()?;
    let mut output = io::BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
    let mut printed = String::new();
    if program.keep_running {
        // A driver may print lines of its own.
        let mut lines = output.lines().map_while(Result::ok);
        printed = lines.find(|line| line.starts_with('{')).unwrap_or_default();
        running.push(child);
    } else {
        output.read_to_string(&mut printed)?;
        child.wait()?;
    }
    Ok(printed)
}
