//! `hostler reserve`: hold devices for all of a user's processes, and print what they must export.

use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use clap::{ArgGroup, Args};
use hostler_api::{Lease, NewLease};
use hostler_core::{LeaseId, and_list, span};

use crate::connection::{RetryingClient, SOCKET_VARIABLE, Socket};
use crate::describe::remaining;
use crate::output::{self, note};
use crate::shell::Shell;
use crate::waiting::{self, until_granted};
use crate::{local_time, request};

#[derive(Args)]
#[group(skip)]
#[command(
    group(ArgGroup::new(request::REQUIRED_GROUP).required(true).multiple(true)),
    after_help = "Example:  eval \"$(hostler reserve --gpus 1 --for 4h)\"\n\
                  The exit code is 75 if the devices were busy."
)]
pub struct Flags {
    #[command(flatten)]
    request: request::Flags,
    /// How long to reserve the devices, like 90m [default: the queue's limit, or else 4h]
    #[arg(long = "for", visible_alias = "time", value_name = "DURATION")]
    #[arg(value_parser = hostler_core::duration::parse)]
    time: Option<Duration>,
    /// Book the devices from this local time, like "tomorrow 09:00", "mon 14:30" or "in 2h"
    #[arg(long, value_name = "TIME", value_parser = local_time::parse)]
    #[arg(conflicts_with_all = ["wait", "no_wait"])]
    at: Option<SystemTime>,
    #[command(flatten)]
    waiting: waiting::Flags,
    /// Print the variables of an existing reservation [default: your reservation, if you have just
    /// one]
    #[arg(long, value_name = "LEASE", group = request::REQUIRED_GROUP)]
    #[arg(value_parser = request::id)]
    #[arg(conflicts_with_all = [request::ALL_GROUP, "time", "at", "wait", "no_wait"])]
    show: Option<Option<u64>>,
    /// The shell that will read the variables
    #[arg(long, value_enum, default_value_t)]
    shell: Shell,
    /// Print the lease as JSON, with the variables in `environment`
    #[arg(long, conflicts_with = "shell")]
    json: bool,
}

pub async fn reserve(flags: &Flags, socket: &Socket) -> anyhow::Result<()> {
    let mut daemon = flags.waiting.client(socket.client());
    if let Some(id) = flags.show {
        let id = match id {
            Some(id) => LeaseId(id),
            None => only_reservation(&mut daemon).await?,
        };
        return show(&mut daemon, id, flags, socket).await;
    }
    let request =
        NewLease { reserve: true, ..flags.waiting.request(flags.request.spec()?, flags.time) };
    let request = NewLease { start_ms: flags.at.map(waiting::millis_since_1970), ..request };
    let lease = daemon.send(async |client| client.lease(&request).await).await?;
    if flags.at.is_some() {
        return show_booking(&lease, flags);
    }
    let id = until_granted(&mut daemon, lease).await?.id;
    let shown = show(&mut daemon, id, flags, socket).await;
    if shown.is_err() {
        // Otherwise the user would hold devices without knowing it.
        drop(daemon.send(async |client| client.release(id).await).await);
    }
    shown
}

/// Prints nothing that a shell could take for a command, since `eval` is the habit with `reserve`.
fn show_booking(lease: &Lease, flags: &Flags) -> anyhow::Result<()> {
    let (id, booking) = (lease.id, lease.booking.as_ref().context("the daemon has not booked it")?);
    lease.admission.iter().for_each(note);
    waiting::print_warnings(lease);
    let length = span(booking.end.duration_since(booking.start).unwrap_or_default());
    note(format!(
        "lease {id} books {} from {} for {length}",
        lease.wants,
        local_time::show(booking.start)
    ));
    note(format!(
        "to use it then, eval \"$(hostler reserve --show {id})\"; to cancel it, hostler release {id}"
    ));
    if flags.json { output::json(lease) } else { Ok(()) }
}

async fn show(
    daemon: &mut RetryingClient,
    id: LeaseId,
    flags: &Flags,
    socket: &Socket,
) -> anyhow::Result<()> {
    let mut lease = daemon.send(async |client| client.environment(id).await).await?;
    waiting::print_warnings(&lease);
    note(format!("lease {id} reserves {} {}", lease.wants, remaining(&lease)));
    let environment = lease.environment.get_or_insert_default();
    // `extend` and `release` must find the same daemon, from any folder.
    if let Some(socket) = socket.absolute() {
        environment.insert(SOCKET_VARIABLE.into(), Some(socket.to_string_lossy().into()));
    }
    if flags.json {
        return output::json(&lease);
    }
    let lines = environment.iter().map(|(name, value)| flags.shell.line(name, value.as_deref()));
    output::print(&lines.collect::<anyhow::Result<String>>()?)
}

pub async fn only_reservation(daemon: &mut RetryingClient) -> anyhow::Result<LeaseId> {
    let uid = rustix::process::geteuid().as_raw();
    let mut own = daemon.send(async |client| client.leases().await).await?;
    own.retain(|it| {
        let is_made = it.granted.is_some() || it.booking.is_some();
        it.reservation && it.uid == uid && is_made && it.outcome.is_none()
    });
    // A booking is meant only if there is nothing else, and its refusal then says when it begins.
    if own.iter().any(|it| it.granted.is_some()) {
        own.retain(|it| it.granted.is_some());
    }
    match Vec::from_iter(own.iter().map(|lease| lease.id))[..] {
        [] => bail!("you have no reservation; give the id of a lease from `hostler leases`"),
        [only] => Ok(only),
        ref all => bail!("you have the reservations {}; give the id of one", and_list(all)),
    }
}
