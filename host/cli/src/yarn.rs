//! `hostler yarn`: the Java adapter calls the daemon through these commands, and each container
//! starts with `launch`. For a container of Docker's, its runtime calls `attach` instead.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use clap::{ArgGroup, Args, Subcommand};
use hostler_api::{Client, DockerContainer, Error, Lease, NewYarnLease};
use hostler_core::{LeaseId, LeaseState, span};
use rustix::fs::{Access, access};
use rustix::io::Errno;
use serde::Deserialize;

use crate::connection::{RetryingClient, SOCKET_VARIABLE};
use crate::output;
use crate::request::pair;
use crate::shell::Shell;
use crate::waiting::until_granted;

/// The key is not a flag, because everybody can read a process's arguments.
const KEY_VARIABLE: &str = "HOSTLER_YARN_KEY";
const CANNOT_START: &str = "Hostler cannot start this container";

#[derive(Args)]
pub struct Flags {
    /// How long to wait for each answer from the daemon
    #[arg(long, default_value = "10s", value_parser = hostler_core::duration::parse)]
    timeout: Duration,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print how many devices of these resource types the node offers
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
        /// YARN's Docker runtime will start the container
        #[arg(long)]
        docker: bool,
    },
    /// Wait until Docker can start a lease's container, and print the commands that set its variables
    Ready { lease: u64 },
    /// Make the container on standard input the job of a lease, as a hook of its runtime
    Attach { lease: u64 },
    /// End a container's lease
    Release { lease: u64 },
    /// Enter a lease and run a bash script, passing it the commands that set the lease's variables
    #[command(group(ArgGroup::new("admission").required(true)))]
    Launch {
        #[arg(long, group = "admission")]
        lease: Option<u64>,
        /// Run without a lease, provided that the kernel denies each of these device nodes
        #[arg(long, value_name = "NODE", group = "admission")]
        denied: Vec<PathBuf>,
        script: PathBuf,
    },
}

/// The part of what a runtime tells its hooks that matters here.
#[derive(Deserialize)]
struct ContainerState {
    id: String,
    pid: i32,
}

#[derive(Debug, thiserror::Error)]
#[error("the daemon at {} does not answer: {why}", socket.display())]
struct Unavailable {
    socket: PathBuf,
    why: String,
}

/// The adapter treats a daemon that is down differently from one that refuses.
pub fn unavailable_exit_code(error: &anyhow::Error) -> Option<ExitCode> {
    error.is::<Unavailable>().then(|| 69.into())
}

fn classify(error: Error, socket: &Path) -> anyhow::Error {
    let why = match error {
        Error::Unreachable { cause, .. } => cause.to_string(),
        Error::Interrupted(cause) => cause.to_string(),
        Error::Silent { time, .. } => format!("no reply came within {}", span(time)),
        Error::Unreadable(_) | Error::Refused(_) => return error.into(),
    };
    Unavailable { socket: socket.into(), why }.into()
}

fn key() -> anyhow::Result<String> {
    std::env::var(KEY_VARIABLE).with_context(|| format!("cannot read {KEY_VARIABLE}"))
}

pub async fn run(flags: Flags, socket: &Path) -> anyhow::Result<()> {
    let max_outage = match flags.command {
        // The adapter retries these itself.
        Command::Offer { .. } | Command::Release { .. } => Duration::ZERO,
        _ => flags.timeout,
    };
    let client = Client::new(socket).with_timeout(flags.timeout);
    let mut daemon = RetryingClient::silent(client, max_outage);
    let classify = |error| classify(error, socket);
    match flags.command {
        Command::Offer { types } => {
            let offer = daemon.send(async |client| client.yarn_offer(&types).await).await;
            output::json(&offer.map_err(classify)?)
        }
        Command::Lease { container, application, user, resource, variable, docker } => {
            let (resources, variables) =
                (resource.into_iter().collect(), variable.into_iter().collect());
            let key = key()?;
            let new =
                NewYarnLease { container, application, user, resources, variables, key, docker };
            let lease = daemon.send(async |client| client.yarn_lease(&new).await).await;
            output::json(&lease.map_err(classify)?.id)
        }
        Command::Ready { lease } => {
            let lease = ready(&mut daemon, LeaseId(lease)).await.map_err(classify)?;
            output::json(&commands(lease, None)?)
        }
        Command::Attach { lease } => {
            let ContainerState { id, pid } = serde_json::from_reader(std::io::stdin())
                .context("cannot read a container's state from standard input")?;
            let container = DockerContainer { id, pid };
            let attached =
                daemon.send(async |client| client.yarn_attach(LeaseId(lease), &container).await);
            attached.await.map(drop).map_err(classify).context(CANNOT_START)
        }
        Command::Release { lease } => {
            let lease = daemon.send(async |client| client.yarn_release(LeaseId(lease)).await).await;
            lease.map(drop).map_err(classify)
        }
        Command::Launch { lease, denied, script } => {
            let commands = match lease {
                Some(id) => {
                    let entered = enter(&mut daemon, LeaseId(id), &key()?).await;
                    entered.map_err(classify).and_then(|lease| commands(lease, Some(socket)))
                }
                None => commands_without_lease(&denied),
            };
            let commands = commands.context(CANNOT_START)?;
            let mut bash = process::Command::new("/bin/bash");
            bash.arg(script).arg(commands).envs(crate::limits::variables(std::env::var_os));
            Err(bash.env_remove(KEY_VARIABLE).exec()).context("cannot run bash")
        }
    }
}

/// The daemon bounds the wait, by `yarn.wait` and by the plugin's time for preparing.
async fn enter(daemon: &mut RetryingClient, id: LeaseId, key: &str) -> Result<Lease, Error> {
    let lease = daemon.send(async |client| client.yarn_enter(id, key).await).await?;
    until_granted(daemon, lease).await
}

async fn ready(daemon: &mut RetryingClient, id: LeaseId) -> Result<Lease, Error> {
    let unchanged = LeaseState::Waiting;
    let lease = daemon.send(async |client| client.watch(id, unchanged, Duration::ZERO).await);
    let lease = lease.await?;
    until_granted(daemon, lease).await?;
    daemon.send(async |client| client.yarn_docker(id).await).await
}

/// Returns the commands that the script runs once it has set its user's variables and opened its
/// logs. `socket` is the daemon's, if the container can reach it.
fn commands(lease: Lease, socket: Option<&Path>) -> anyhow::Result<String> {
    let Lease { id, reason, environment, warnings, simulated, devices, .. } = lease;
    let mut environment =
        environment.ok_or_else(|| anyhow!("another process has already entered lease {id}"))?;
    // A `hostler run` inside the container must find the same daemon.
    environment.extend(socket.map(|it| (SOCKET_VARIABLE.into(), Some(it.display().to_string()))));
    let granted = (!devices.is_empty()).then(|| format!("lease {id} is granted: {reason}"));
    let notes = granted.into_iter().chain(simulated.then(|| "this node is simulated".into()));
    let variables = environment.iter().map(|(name, value)| Shell::Sh.line(name, value.as_deref()));
    variables.chain(notes.chain(warnings).map(|it| echo(&it))).collect()
}

fn commands_without_lease(nodes: &[PathBuf]) -> anyhow::Result<String> {
    match nodes.iter().find(|node| access(*node, Access::EXISTS) != Err(Errno::PERM)) {
        Some(node) => bail!(
            "the daemon does not answer, and no fence would stop this container from opening {}",
            node.display()
        ),
        None => echo("the daemon does not answer, so this container has no lease; it is fenced"),
    }
}

fn echo(text: &str) -> anyhow::Result<String> {
    let line = format!("hostler: {}", hostler_core::printable(text));
    Ok(format!("echo {}\n", shlex::try_quote(&line)?))
}
