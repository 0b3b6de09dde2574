//! `hostler run`: lease devices, then become the command.
//!
//! No wrapper process remains to relay signals or the exit code. The daemon sees the process end.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::anyhow;
use clap::{ArgGroup, Args};
use hostler_api::{Code, Entry, Error, NewLease, Refusal};
use hostler_core::{LeaseId, LeaseState, and_list, span};

use crate::command::{
    CannotRun, Environment, require_one_word, require_program, set_variables, shown_command,
};
use crate::connection::{RetryingClient, SOCKET_VARIABLE, Socket};
use crate::jobs::JobFlags;
use crate::jobs::notify::{self, Watcher};
use crate::output::note;
use crate::waiting::{self, until_granted};
use crate::{cpus, request};

#[derive(Args)]
#[group(skip)]
#[command(
    group(ArgGroup::new(request::REQUIRED_GROUP).required(true).multiple(true)),
    after_help = "The exit code is the command's own. If the command does not start, it is 2 for a \
                  wrong flag, 75 if the devices were busy, 125 for any other refusal, 126 if the \
                  command cannot be run, and 127 if it is not found."
)]
pub struct Flags {
    #[command(flatten)]
    request: request::Flags,
    #[command(flatten)]
    job: JobFlags,
    /// Run on the devices of this reservation, or of this lease that was made through the API
    #[arg(long, value_name = "LEASE", value_parser = request::id, group = request::REQUIRED_GROUP)]
    #[arg(conflicts_with_all = [request::ALL_GROUP, "time", "wait", "no_wait", "priority", "preemptible", "signal"])]
    lease: Option<u64>,
    #[command(flatten)]
    waiting: waiting::Flags,
    #[command(flatten)]
    notify: notify::Flags,
    /// Say which devices were granted, and why
    #[arg(long, short)]
    verbose: bool,
    /// The command and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns once this process holds the devices.
pub async fn acquire(flags: &Flags, socket: &Socket) -> anyhow::Result<Environment> {
    require_one_word(&flags.command[0])?;
    let mut daemon = flags.waiting.client(socket.client());
    loop {
        let watcher = flags.notify.notifier()?.map(|it| Watcher::start(&it, socket)).transpose()?;
        let acquired = try_acquire(&mut daemon, flags, watcher).await;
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

async fn try_acquire(
    daemon: &mut RetryingClient,
    flags: &Flags,
    watcher: Option<Watcher>,
) -> anyhow::Result<Environment> {
    let (name, command) = (Some(flags.job.name_of(&flags.command)), shown_command(&flags.command));
    let entry = Entry { name: name.clone(), command: command.clone() };
    let spec = flags.job.add_to(flags.request.spec()?);
    let request = NewLease { name, command, ..flags.waiting.request(spec, flags.job.time) };
    let lease = match flags.lease {
        Some(id) => daemon.send(async |client| client.enter(LeaseId(id), &entry).await).await?,
        None => daemon.send(async |client| client.lease(&request).await).await?,
    };
    watcher.map(|watcher| watcher.follow(lease.id)).transpose()?;
    let waited = lease.state == LeaseState::Waiting;
    if waited {
        // A typing mistake should not surface after hours in the queue.
        require_program(&flags.command[0])?;
    }
    let lease = until_granted(daemon, lease).await?;
    if (waited || flags.verbose) && !lease.devices.is_empty() {
        note(format!("lease {} is granted: {}", lease.id, lease.reason));
    }
    waiting::print_warnings(&lease);
    if !lease.devices.is_empty() {
        crate::launchers::warn(&flags.command);
    }
    let limit = lease.time_ms.map(Duration::from_millis);
    if let Some(limit) = limit
        && (Some(limit) != flags.job.time || flags.verbose)
    {
        note(format!("lease {} ends after {}", lease.id, span(limit)));
    }
    if lease.preemptible && !request.preemptible {
        note(format!(
            "queue {} is preemptible, so this job may be ended for other work",
            lease.queue
        ));
    }
    if flags.job.bind_cpus && !lease.devices.is_empty() {
        cpus::bind(&lease.cpus)?;
    }
    let devices = and_list(&lease.devices);
    lease.environment.ok_or_else(|| {
        anyhow!("{devices} went to a different process, so this one cannot use the lease")
    })
}

/// Returns only if it fails.
pub fn exec(flags: &Flags, environment: Environment, socket: &Socket) -> CannotRun {
    let mut command = Command::new(&flags.command[0]);
    command.args(&flags.command[1..]).envs(crate::limits::variables(std::env::var_os));
    set_variables(&mut command, environment);
    // A `hostler run` inside the job must find the same daemon, from any folder.
    command.envs(socket.absolute().map(|path| (SOCKET_VARIABLE, path)));
    CannotRun { program: flags.command[0].clone(), cause: command.exec() }
}
