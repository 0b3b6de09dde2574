//! `--notify`: tells a user of a job's start or end, through a command of their own.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{Args, ValueEnum};
use hostler_api::{Job, Progress};
use hostler_core::{JobId, JobState, LeaseId, LeaseState, span};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use super::reference::find;
use super::words;
use crate::connection::{RetryingClient, Socket};

/// The hidden command that follows a `hostler run`.
pub const WATCHER: &str = "notify-worker";
const COMMAND_VARIABLE: &str = "HOSTLER_NOTIFY_COMMAND";
const TIME_LIMIT: Duration = Duration::from_secs(60);
const LONG_POLL: Duration = Duration::from_secs(60);
/// How long a watcher waits for a daemon that is down.
const LONGEST_OUTAGE: Duration = Duration::from_hours(24);

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    /// Run your notify command when the job starts, ends or fails; repeat it or use commas
    #[arg(long, value_name = "WHEN", value_delimiter = ',', ignore_case = true)]
    notify: Vec<When>,
    /// The shell command for --notify, which gets the message on its standard input
    #[arg(long, value_name = "COMMAND", env = COMMAND_VARIABLE, hide_env_values = true)]
    notify_command: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum When {
    #[value(alias = "begin")]
    Start,
    /// Any end
    End,
    /// Any end but a success
    Fail,
}

/// The field names are a stored format.
#[derive(Serialize, Deserialize)]
pub struct Notifier {
    when: Vec<When>,
    command: String,
}

impl Flags {
    pub fn notifier(&self) -> anyhow::Result<Option<Notifier>> {
        match self.notify_command.as_ref().filter(|command| !command.trim().is_empty()) {
            _ if self.notify.is_empty() => Ok(None),
            Some(command) => {
                Ok(Some(Notifier { when: self.notify.clone(), command: command.clone() }))
            }
            None => bail!(
                "--notify needs a command that tells you\n  help: give --notify-command, or put a line \
                 like this in your profile:  export {COMMAND_VARIABLE}='mail -s \"$HOSTLER_MESSAGE\" $USER'"
            ),
        }
    }
}

/// What a user is told.
pub struct Notice {
    event: When,
    id: JobId,
    name: String,
    state: JobState,
    exit_code: Option<u8>,
    message: String,
}

impl Notice {
    pub fn start(id: JobId, name: &str) -> Self {
        let message = format!("job {id} ({name}) has started");
        let (event, state) = (When::Start, JobState::Running);
        Self { event, id, name: name.into(), state, exit_code: None, message }
    }

    /// `job` is the job itself, unless it is an array.
    pub fn end(id: JobId, name: &str, progress: &Progress, job: Option<&Job>) -> Self {
        let (event, state) = match progress.has_succeeded() {
            true => (When::End, JobState::Succeeded),
            false => (When::Fail, job.map_or(JobState::Failed, |job| job.state)),
        };
        let (message, exit_code) =
            (words::ending(id, name, progress, job), job.and_then(|it| it.exit_code));
        Self { event, id, name: name.into(), state, exit_code, message }
    }
}

impl Notifier {
    /// Runs the command if the user asked for this notice. `prepare` gives it its environment.
    pub async fn send(
        &self,
        notice: &Notice,
        prepare: impl Fn(&mut Command),
    ) -> anyhow::Result<()> {
        let event = match notice.event {
            When::Fail if !self.when.contains(&When::Fail) => When::End,
            event => event,
        };
        if !self.when.contains(&event) {
            return Ok(());
        }
        let mut command = Command::new("/bin/sh");
        prepare(&mut command);
        // The job's name reaches the command only as data, so no name can become shell code.
        command.arg("-c").arg(&self.command).stdin(Stdio::piped()).process_group(0).envs([
            ("HOSTLER_EVENT", event.to_possible_value().context("no such event")?.get_name()),
            ("HOSTLER_JOB_ID", &notice.id.to_string()),
            ("HOSTLER_JOB_NAME", &notice.name),
            ("HOSTLER_STATE", notice.state.word()),
            ("HOSTLER_EXIT_CODE", &notice.exit_code.map(|it| it.to_string()).unwrap_or_default()),
            ("HOSTLER_MESSAGE", &notice.message),
        ]);
        command.stdout(std::io::stderr());
        let mut child = tokio::process::Command::from(command).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // The command need not read it.
            let _ = stdin.write_all(format!("{}\n", notice.message).as_bytes()).await;
        }
        let Ok(status) = tokio::time::timeout(TIME_LIMIT, child.wait()).await else {
            let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
            group.map(|group| kill_process_group(group, Signal::KILL)).transpose()?;
            bail!("the notify command was ended after {}", span(TIME_LIMIT));
        };
        match status? {
            status if status.success() => Ok(()),
            status => bail!("the notify command ended with {status}"),
        }
    }
}

/// A process that follows a `hostler run` from outside its job, since that becomes the command.
pub struct Watcher(std::process::ChildStdin);

impl Watcher {
    /// This process must not be a job yet, or the watcher would be ended with it.
    pub fn start(notifier: &Notifier, socket: &Socket) -> anyhow::Result<Self> {
        // The shell leaves at once, so that the command does not inherit a child that it never made.
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"exec 3<&0; "$@" <&3 3<&- &"#, "sh"]).arg(std::env::current_exe()?);
        shell.arg(WATCHER).arg("--socket").arg(socket.path());
        let mut shell: Child = shell.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
        let mut input = shell.stdin.take().context("the watcher has no input")?;
        shell.wait()?;
        writeln!(input, "{}", serde_json::to_string(notifier)?)?;
        Ok(Self(input))
    }

    pub fn follow(mut self, job: JobId) -> anyhow::Result<()> {
        writeln!(self.0, "{job}").context("cannot start the process for --notify")
    }
}

/// The body of [`WATCHER`].
pub async fn watch(socket: &Socket) -> anyhow::Result<()> {
    // Ctrl-C and a closed terminal end the job, which is what the user is to hear of.
    rustix::process::setsid()?;
    let input = std::io::read_to_string(std::io::stdin())?;
    let mut lines = input.lines();
    let (Some(notifier), Some(id)) = (lines.next(), lines.next()) else { return Ok(()) };
    let (notifier, id): (Notifier, _) = (serde_json::from_str(notifier)?, LeaseId(id.parse()?));
    let mut daemon = RetryingClient::silent(socket.client(), LONGEST_OUTAGE);
    let job = loop {
        let job =
            daemon.send(async |client| find(client, id).await).await?.context("no such job")?;
        if job.state != JobState::Waiting {
            break job;
        }
        for state in [LeaseState::Waiting, LeaseState::Preparing, LeaseState::Releasing] {
            // A refusal means that the lease is over, which the next round finds.
            drop(daemon.send(async |client| client.watch(id, state, LONG_POLL).await).await);
        }
    };
    if job.started.is_some() {
        let sent = notifier.send(&Notice::start(id, &job.name), |_| ()).await;
        sent.unwrap_or_else(|error| crate::output::error(&error));
    }
    loop {
        let progress = daemon.send(async |client| client.progress(id, LONG_POLL).await).await?;
        if progress.ended {
            let ended = daemon.send(async |client| find(client, id).await).await?;
            return notifier
                .send(&Notice::end(id, &job.name, &progress, ended.as_ref()), |_| ())
                .await;
        }
    }
}
