//! `hostler hook`: what a container's runtime calls, as the CDI specs tell it to.

mod runtime;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{Args, Parser, Subcommand};
use hostler_api::{Client, Error, NewContainer, short_id};
use hostler_core::{LeaseId, and_list};
use hostler_linux::{ProcessState, process_state};
use serde::Deserialize;
use tokio::time::timeout;

use crate::connection::{RetryingClient, Socket};
use crate::waiting::until_granted;

/// How long to wait for a daemon that is down, as during a restart.
const MAX_OUTAGE: Duration = Duration::from_secs(5);
/// How long each device's hook may delay the stop of a container.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub enum Command {
    /// Lease the devices of the container on standard input
    CreateRuntime(HookRequest),
    /// Wait briefly for the container's lease to end
    Poststop,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct HookRequest {
    #[arg(long, allow_hyphen_values = true)]
    device: Vec<String>,
    #[arg(long)]
    lease: Option<u64>,
}

/// The arguments with which a bundle calls one of these hooks.
#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    socket: Socket,
    #[command(subcommand)]
    command: Subcommands,
}

#[derive(Subcommand)]
enum Subcommands {
    #[command(subcommand)]
    Hook(Command),
}

/// The container's state, which the runtime writes to standard input.
#[derive(Deserialize)]
struct State {
    id: String,
    #[serde(default)]
    pid: i32,
    bundle: PathBuf,
}

/// The part of the bundle's `config.json` that matters here.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Bundle {
    hooks: Hooks,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Hooks {
    create_runtime: Vec<Hook>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Hook {
    args: Vec<String>,
}

pub async fn run(command: Command, socket: &Path) -> anyhow::Result<()> {
    match command {
        Command::CreateRuntime(request) => create_runtime(request, socket)
            .await
            .context("hostler")
            .inspect_err(|error| _ = runtime::forward_error(&format!("{error:#}"))),
        Command::Poststop => {
            // The daemon sees the container end by itself, and a stop must not fail.
            let _ = timeout(RELEASE_WAIT, poststop(Client::new(socket))).await;
            Ok(())
        }
    }
}

fn state() -> anyhow::Result<State> {
    serde_json::from_reader(std::io::stdin())
        .context("cannot read a container's state from standard input")
}

async fn create_runtime(own: HookRequest, socket: &Path) -> anyhow::Result<()> {
    let State { id, pid, bundle } = state()?;
    let mut requests = all_requests(&bundle, socket)?;
    requests.push(own);
    let leases = BTreeSet::from_iter(requests.iter().filter_map(|it| it.lease).map(LeaseId));
    if leases.len() > 1 {
        bail!("a container gets the devices of one lease, not those of {}", and_list(leases));
    }
    let devices = BTreeSet::from_iter(requests.into_iter().flat_map(|it| it.device));
    let container = NewContainer {
        name: runtime::name_of(&id),
        id,
        pid,
        devices: devices.into_iter().collect(),
        lease: leases.first().copied(),
    };
    let mut daemon = RetryingClient::silent(Client::new(socket), MAX_OUTAGE);
    let lease = match daemon.send(async |client| client.container(&container).await).await {
        Err(Error::Unreachable { socket, cause }) => {
            bail!("no device can be leased while the daemon is down ({socket:?}: {cause})")
        }
        answer => answer?,
    };
    Ok(until_granted(&mut daemon, lease).await.map(drop)?)
}

/// Collects the requests of all the container's hooks for this daemon. The first hook asks for all
/// of them, so that the container gets every device or none.
fn all_requests(bundle: &Path, socket: &Path) -> anyhow::Result<Vec<HookRequest>> {
    let file = bundle.join("config.json");
    let read = || anyhow::Ok(serde_json::from_slice::<Bundle>(&std::fs::read(&file)?)?);
    let hooks = read().with_context(|| format!("cannot read {}", file.display()))?.hooks;
    let ours = |hook: Hook| {
        let CommandLine { socket: theirs, command } =
            CommandLine::try_parse_from(hook.args).ok()?;
        let Subcommands::Hook(Command::CreateRuntime(request)) = command else { return None };
        theirs.named().is_none_or(|named| named == socket).then_some(request)
    };
    Ok(hooks.create_runtime.into_iter().filter_map(ours).collect())
}

/// Waits for the lease to end, so that a command after `podman stop` finds the devices free. It
/// releases nothing itself, because the container may already have been started again.
async fn poststop(mut client: Client) -> anyhow::Result<()> {
    let id = state()?.id;
    for mut lease in client.leases().await? {
        let container = lease.workload.as_ref().and_then(|it| it.container.as_deref());
        let stopped = || lease.pid.is_some_and(|pid| process_state(pid) != ProcessState::Running);
        if container == Some(short_id(&id)) && stopped() {
            while let Ok(later) = client.watch(lease.id, lease.state, RELEASE_WAIT).await {
                lease = later;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod fuzzing {
    use super::*;

    #[test]
    fn bundle_gives_only_requests_that_name_devices_or_a_lease() {
        let config = r#"{"hooks":{"createRuntime":[
{"args":["hostler","--socket","/run/a.sock","hook","create-runtime","--device","0"]},
{"args":["hostler","--socket","/run/b.sock","hook","create-runtime","--lease","7"]},
{"path":"/bin/other"}]}}"#;
        let bundle = tempfile::tempdir().unwrap();
        hostler_test_support::fuzz::run(&[config], |mutant| {
            std::fs::write(bundle.path().join("config.json"), &mutant.bytes).unwrap();
            let requests = all_requests(bundle.path(), "/run/a.sock".as_ref()).unwrap_or_default();
            assert!(requests.iter().all(|it| it.device.is_empty() == it.lease.is_some()));
            !requests.is_empty()
        });
    }
}
