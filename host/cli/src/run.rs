//! `hostler run`: lease devices, then become the command.
//!
//! Nothing stays behind to relay signals or an exit code. The daemon sees the process end.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{anyhow, bail};
use clap::{ArgGroup, Args};
use hostler_api::{Client, Code, Error, Lease, NewLease, Refusal};
use hostler_core::{LeaseId, LeaseState, and_list, span};
use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::output::note;
use crate::{cpus, wish};

const RECONNECT_EVERY: Duration = Duration::from_millis(100);
/// How long a request that may not wait allows a daemon to restart.
const RESTART: Duration = Duration::from_secs(10);

type Environment = BTreeMap<String, Option<String>>;

#[derive(Args)]
#[group(skip)]
#[command(
    group(ArgGroup::new(wish::WANTED).required(true).multiple(true)),
    after_help = "The exit code is the command's own. Otherwise it is 2 for a wrong flag, 75 if the devices were busy, \
                  125 for any other refusal, and 126 or 127 if the command cannot be run or found."
)]
pub struct Flags {
    #[command(flatten)]
    wish: wish::Flags,
    /// End the job this long after it starts, like 2h [default: the queue's limit, if it has one]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    time: Option<Duration>,
    /// Keep the job to the CPUs near its devices
    #[arg(long)]
    bind_cpus: bool,
    /// Enter a lease that was made through the API
    #[arg(long, value_name = "LEASE", group = wish::WANTED)]
    #[arg(conflicts_with_all = [wish::ALL, "time", "wait", "no_wait"])]
    lease: Option<u64>,
    /// Give up after this long, like 90s or 2h [default: wait for as long as it takes]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
    /// Give up at once if the devices are busy
    #[arg(long, conflicts_with = "wait")]
    no_wait: bool,
    /// Say which devices were granted, and why
    #[arg(long, short)]
    verbose: bool,
    /// The command and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Flags {
    fn request(&self) -> anyhow::Result<NewLease> {
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        Ok(NewLease {
            time_ms: self.time.map(millis),
            wait: !self.no_wait,
            wait_ms: self.wait.map(millis),
            enter: true,
            key: Some(format!("run-{}-{}", std::process::id(), now.as_nanos())),
            ..self.wish.wish()?.into()
        })
    }
}

/// Returns once this process holds the devices.
pub async fn acquire(client: Client, flags: &Flags) -> anyhow::Result<Environment> {
    let patience = if flags.no_wait { Some(RESTART) } else { flags.wait };
    let gives_up = patience.and_then(|patience| Instant::now().checked_add(patience));
    let mut daemon = Daemon { client, met: false, gives_up };
    loop {
        let acquired = ask_once(&mut daemon, flags).await;
        // A launcher may put this process under limits of its own just as it starts.
        match acquired.as_ref().map_err(anyhow::Error::downcast_ref) {
            Err(Some(Error::Refused(Refusal { code: Code::Moved, .. })))
                if flags.lease.is_none() =>
            {
                note("this process was moved to another cgroup; asking again from there");
            }
            _ => return acquired,
        }
    }
}

async fn ask_once(daemon: &mut Daemon, flags: &Flags) -> anyhow::Result<Environment> {
    let request = flags.request()?;
    let mut lease = match flags.lease {
        Some(id) => daemon.ask(async |client| client.enter(LeaseId(id)).await).await?,
        None => daemon.ask(async |client| client.lease(&request).await).await?,
    };
    let waited = lease.state == LeaseState::Waiting;
    if waited {
        // A typing mistake should not surface after hours in the queue.
        require_program(&flags.command[0])?;
    }
    let mut shown = None;
    while let Some(position) = lease.position {
        let (id, request) = (lease.id, &lease.request);
        if shown.replace((position, lease.stranded)) != Some((position, lease.stranded)) {
            let standing = if lease.stranded {
                ", which cannot be had for now".into()
            } else {
                format!(" at position {position}")
            };
            note(format!("lease {id} waits for {request}{standing}: {}", lease.reason));
        }
        // A grant wakes it at once. This is only how often it hears of its position.
        let refresh = Duration::from_millis(1000 + 50 * position.min(1000) as u64);
        lease =
            daemon.ask(async |client| client.watch(id, LeaseState::Waiting, refresh).await).await?;
    }
    if lease.state == LeaseState::Preparing && !request.options.is_empty() {
        note(format!("lease {} has its devices, which are being prepared", lease.id));
    }
    while lease.state == LeaseState::Preparing {
        let (id, a_while) = (lease.id, Duration::from_secs(60));
        lease = daemon
            .ask(async |client| client.watch(id, LeaseState::Preparing, a_while).await)
            .await?;
    }
    if let Some(outcome) = lease.outcome {
        let error = format!("lease {} has ended: {}", lease.id, lease.reason);
        bail!(Error::Refused(Refusal { code: outcome.into(), error }));
    }
    if (waited || flags.verbose) && !lease.devices.is_empty() {
        note(format!("lease {} is granted: {}", lease.id, lease.reason));
    }
    if lease.simulated {
        note("this node is simulated");
    }
    lease.warnings.iter().for_each(note);
    if let Some(limit) = lease.time_ms.filter(|_| flags.time.is_none() || flags.verbose) {
        note(format!("lease {} ends after {}", lease.id, span(Duration::from_millis(limit))));
    }
    if flags.bind_cpus && !lease.devices.is_empty() {
        cpus::bind(&lease.cpus)?;
    }
    if let Some(node) =
        lease.nodes.iter().find(|node| access(*node, Access::READ_OK) == Err(Errno::PERM))
    {
        note(format!(
            "{} is leased, but another device filter denies it here: a container's, a service's, \
             or an old fence that `hostler unfence` lifts",
            node.display()
        ));
    }
    let devices = and_list(&lease.devices);
    lease.environment.ok_or_else(|| anyhow!("{devices} went to another process than this one"))
}

/// A daemon that may restart at any moment.
struct Daemon {
    client: Client,
    /// A daemon that was never there is not waited for.
    met: bool,
    gives_up: Option<Instant>,
}

impl Daemon {
    /// Each request is safe to send twice.
    async fn ask(
        &mut self,
        request: impl AsyncFn(&mut Client) -> Result<Lease, Error>,
    ) -> Result<Lease, Error> {
        let mut told = false;
        loop {
            let answer = request(&mut self.client).await;
            self.met |= !matches!(answer, Err(Error::Unreachable { .. }));
            let lost = matches!(answer, Err(Error::Unreachable { .. } | Error::Interrupted(_)));
            if !lost || !self.met || self.gives_up.is_some_and(|time| time <= Instant::now()) {
                return answer;
            }
            if !std::mem::replace(&mut told, true) {
                note("the daemon has gone; keeping this place until it is back");
            }
            tokio::time::sleep(RECONNECT_EVERY).await;
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot run {}: {cause}", program.display())]
pub struct CannotRun {
    program: OsString,
    cause: io::Error,
}

/// A path is not checked: its file may be built while the job waits.
fn require_program(program: &OsString) -> Result<(), CannotRun> {
    let searched =
        !program.as_encoded_bytes().contains(&b'/') && std::env::var_os("PATH").is_some();
    if searched && which::which(program).is_err() {
        let cause = io::Error::new(io::ErrorKind::NotFound, "it is not on the PATH");
        return Err(CannotRun { program: program.clone(), cause });
    }
    Ok(())
}

/// Returns only if it fails.
pub fn exec(flags: &Flags, environment: Environment, socket: Option<&Path>) -> CannotRun {
    let mut command = Command::new(&flags.command[0]);
    command.args(&flags.command[1..]);
    for (name, value) in environment {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    // So that a `run` inside the job finds the same daemon, from any folder.
    command.envs(socket.and_then(|path| Some(("HOSTLER_SOCKET", std::path::absolute(path).ok()?))));
    CannotRun { program: flags.command[0].clone(), cause: command.exec() }
}

/// As `env` and `timeout` have them, and 75 for "try again later".
pub fn exit_code(error: &anyhow::Error) -> ExitCode {
    ExitCode::from(match (error.downcast_ref(), error.downcast_ref::<CannotRun>()) {
        (Some(Error::Refused(Refusal { code: Code::Busy | Code::TimedOut, .. })), _) => 75,
        (_, Some(failure)) if failure.cause.kind() == io::ErrorKind::NotFound => 127,
        (_, Some(_)) => 126,
        _ => 125,
    })
}
