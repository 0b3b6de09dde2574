//! `hostler yarn`: the socket's end of the Java adapter, and the first line of each container.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::{ArgGroup, Args, Subcommand};
use hostler_api::{Client, Error, Lease, NewYarnLease};
use hostler_core::{LeaseId, LeaseState, span};
use rustix::fs::{Access, access};
use rustix::io::Errno;
use tokio::time::{Instant, sleep, timeout_at};

use crate::output::{self, note};
use crate::reserve::Shell;

/// Not a flag, because everybody can read a process's arguments.
const KEY: &str = "HOSTLER_YARN_KEY";
const RECONNECT_EVERY: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Flags {
    /// How long the daemon may take over any one answer
    #[arg(long, default_value = "10s", value_parser = hostler_core::duration::parse)]
    timeout: Duration,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print what the node has of these resource types
    Offer { types: Vec<String> },
    /// Ask for a container's lease, and print its id
    Lease {
        #[arg(long)]
        container: String,
        #[arg(long)]
        application: String,
        #[arg(long)]
        user: String,
        #[arg(long, value_name = "TYPE=N", value_parser = pair::<u32>)]
        resource: Vec<(String, u32)>,
        #[arg(long, value_name = "NAME=VALUE", value_parser = pair::<String>)]
        variable: Vec<(String, String)>,
    },
    /// End a container's lease
    Release { lease: u64 },
    /// Enter a lease, and become a bash script whose argument is the commands that set its variables
    #[command(group(ArgGroup::new("admission").required(true)))]
    Launch {
        #[arg(long, group = "admission")]
        lease: Option<u64>,
        /// Do without a lease, if the kernel denies each of these nodes anyway
        #[arg(long, value_name = "NODE", group = "admission")]
        denied: Vec<PathBuf>,
        script: PathBuf,
    },
}

fn pair<T: FromStr>(text: &str) -> Result<(String, T), &'static str> {
    let pair = text.split_once('=').and_then(|(name, it)| Some((name.into(), it.parse().ok()?)));
    pair.ok_or("it must be a name, = and a value")
}

#[derive(Debug, thiserror::Error)]
#[error("the daemon at {} does not answer: {why}", socket.display())]
struct Unavailable {
    socket: PathBuf,
    why: String,
}

/// The adapter treats a daemon that is down differently from one that refuses.
pub fn unavailable(error: &anyhow::Error) -> Option<ExitCode> {
    error.is::<Unavailable>().then(|| 69.into())
}

struct Daemon<'a> {
    client: Client,
    socket: &'a Path,
    timeout: Duration,
    /// Whether to wait for one that may only be restarting.
    patient: bool,
}

impl Daemon<'_> {
    /// Each request is safe to send twice.
    async fn ask<T>(
        &mut self,
        request: impl AsyncFn(&mut Client) -> Result<T, Error>,
    ) -> anyhow::Result<T> {
        let deadline = Instant::now() + self.timeout;
        let why = loop {
            let why = match timeout_at(deadline, request(&mut self.client)).await {
                Ok(Err(Error::Unreachable { cause, .. })) => cause.to_string(),
                Ok(Err(Error::Interrupted(cause))) => cause.to_string(),
                Ok(answer) => return Ok(answer?),
                Err(_) => break format!("it said nothing for {}", span(self.timeout)),
            };
            if !self.patient || Instant::now() + RECONNECT_EVERY >= deadline {
                break why;
            }
            sleep(RECONNECT_EVERY).await;
        };
        bail!(Unavailable { socket: self.socket.into(), why })
    }

    /// The daemon bounds the wait, by `yarn.wait` and by the plugin's time for preparing.
    async fn enter(&mut self, id: LeaseId) -> anyhow::Result<Lease> {
        let (key, refresh) = (key()?, self.timeout / 2);
        let mut lease = self.ask(async |client| client.yarn_enter(id, &key).await).await?;
        if lease.state == LeaseState::Waiting {
            note(format!("lease {id} waits for {}: {}", lease.request, lease.reason));
        }
        while matches!(lease.state, LeaseState::Waiting | LeaseState::Preparing) {
            let state = lease.state;
            lease = self.ask(async |client| client.watch(id, state, refresh).await).await?;
        }
        ensure!(lease.outcome.is_none(), "lease {id} has ended: {}", lease.reason);
        Ok(lease)
    }
}

fn key() -> anyhow::Result<String> {
    std::env::var(KEY).with_context(|| format!("cannot read {KEY}"))
}

pub async fn run(client: Client, flags: Flags, socket: &Path) -> anyhow::Result<()> {
    // The adapter asks for the others again by itself.
    let patient = matches!(flags.command, Command::Lease { .. } | Command::Launch { .. });
    let mut daemon = Daemon { client, socket, timeout: flags.timeout, patient };
    match flags.command {
        Command::Offer { types } => {
            output::json(&daemon.ask(async |client| client.yarn_offer(&types).await).await?)
        }
        Command::Lease { container, application, user, resource, variable } => {
            let (resources, variables) =
                (resource.into_iter().collect(), variable.into_iter().collect());
            let new =
                NewYarnLease { container, application, user, resources, variables, key: key()? };
            output::json(&daemon.ask(async |client| client.yarn_lease(&new).await).await?.id)
        }
        Command::Release { lease } => {
            daemon.ask(async |client| client.yarn_release(LeaseId(lease)).await).await.map(drop)
        }
        Command::Launch { lease, denied, script } => {
            let commands = match lease {
                Some(id) => daemon.enter(LeaseId(id)).await.and_then(|it| commands(it, socket)),
                None => unleased(&denied),
            };
            let commands = commands.context("Hostler cannot start this container")?;
            let mut bash = process::Command::new("/bin/bash");
            Err(bash.arg(script).arg(commands).env_remove(KEY).exec()).context("cannot run bash")
        }
    }
}

/// For the script to run once it has set its user's variables, and opened its logs.
fn commands(lease: Lease, socket: &Path) -> anyhow::Result<String> {
    let Lease { id, reason, environment, warnings, simulated, devices, .. } = lease;
    let mut environment = environment.ok_or_else(|| anyhow!("lease {id} has another process"))?;
    // So that a `run` inside the container finds the same daemon.
    environment.insert("HOSTLER_SOCKET".into(), Some(socket.display().to_string()));
    let granted = (!devices.is_empty()).then(|| format!("lease {id} is granted: {reason}"));
    let notes = granted.into_iter().chain(simulated.then(|| "this node is simulated".into()));
    let variables = environment.iter().map(|(name, value)| Shell::Sh.line(name, value.as_deref()));
    variables.chain(notes.chain(warnings).map(|it| echo(&it))).collect()
}

fn unleased(nodes: &[PathBuf]) -> anyhow::Result<String> {
    match nodes.iter().find(|node| access(*node, Access::EXISTS) != Err(Errno::PERM)) {
        Some(node) => bail!(
            "the daemon does not answer, and without it no fence keeps this container from {}",
            node.display()
        ),
        None => echo("the daemon does not answer, so this container has no lease; it is fenced"),
    }
}

fn echo(text: &str) -> anyhow::Result<String> {
    let line = format!("hostler: {}", hostler_core::printable(text));
    Ok(format!("echo {}\n", shlex::try_quote(&line)?))
}
