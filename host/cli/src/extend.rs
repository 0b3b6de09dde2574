//! `hostler extend`.

use std::time::Duration;

use anyhow::bail;
use clap::Args;
use hostler_api::Client;
use hostler_core::LeaseId;

use crate::connection::RetryingClient;
use crate::describe::remaining;
use crate::output::{self, note};
use crate::request;
use crate::reserve::only_reservation;
use crate::waiting::millis;

#[derive(Args)]
pub struct Flags {
    /// A reservation, or a job with a time limit [default: your reservation, if you have just one]
    #[arg(value_name = "LEASE", env = "HOSTLER_LEASE", value_parser = request::id)]
    lease: Option<u64>,
    /// How much time to add, like 2h
    #[arg(long, visible_alias = "for", value_name = "DURATION")]
    #[arg(value_parser = hostler_core::duration::parse)]
    by: Duration,
    /// Print the lease as JSON
    #[arg(long)]
    json: bool,
}

pub async fn extend(client: Client, flags: &Flags) -> anyhow::Result<()> {
    if millis(flags.by) == 0 {
        bail!("cannot extend a lease by zero time; give --by a duration like 2h");
    }
    let mut daemon = RetryingClient::new(client);
    let mut id = match flags.lease {
        Some(id) => LeaseId(id),
        None => only_reservation(&mut daemon).await?,
    };
    // A job that runs on a reservation has no limit of its own, so the reservation is extended.
    let before = loop {
        let lease = daemon.send(async |client| client.lease_by_id(id).await).await?;
        match (lease.time_ms, lease.within) {
            (None, Some(outer)) => id = outer,
            (time, _) => break time.unwrap_or(0),
        }
    };
    let time = before.saturating_add(millis(flags.by));
    let lease = daemon.send(async |client| client.extend(id, time).await).await?;
    lease.admission.iter().for_each(note);
    note(format!("lease {id} lasts {}", remaining(&lease)));
    if flags.json { output::json(&lease) } else { Ok(()) }
}
