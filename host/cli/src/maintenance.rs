//! `hostler maintenance`.

use std::time::Duration;

use anyhow::ensure;
use clap::Subcommand;
use hostler_api::{Client, Status};
use hostler_core::{Remedy, and_list};

use crate::care::standing;
use crate::output::note;

#[derive(Subcommand)]
pub enum Command {
    /// Grant nothing more, and let go of the driver; requests queue
    Begin {
        /// Return only when no lease has a device
        #[arg(long)]
        wait: bool,
        /// Why, for those who wait
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// Find and check the devices again, and go on granting
    End,
}

pub async fn run(client: Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Begin { wait, note } => begin(client, wait, note).await,
        Command::End => end(client).await,
    }
}

async fn begin(mut client: Client, wait: bool, why: Option<String>) -> anyhow::Result<()> {
    let holding = |status: Status| {
        Vec::from_iter(status.leases.into_iter().filter(|lease| !lease.devices.is_empty()))
    };
    let (mut left, mut told) = (holding(client.begin_maintenance(why).await?), 0);
    while let Some(first) = left.first() {
        if std::mem::replace(&mut told, left.len()) != left.len() {
            let leases =
                and_list(left.iter().map(|it| format!("lease {} ({})", it.id, it.holder())));
            note(format!("maintenance has begun, but devices are still held by {leases}"));
        }
        if !wait {
            return Ok(());
        }
        // That it has ended is an error here, and just what is hoped for.
        let _ = client.watch(first.id, first.state, Duration::from_secs(30)).await;
        let status = client.status().await?;
        ensure!(status.maintenance.is_some(), "somebody has ended the maintenance");
        left = holding(status);
    }
    note("maintenance has begun; no lease has a device, and the daemon has let go of the driver");
    Ok(())
}

async fn end(mut client: Client) -> anyhow::Result<()> {
    let before = client.status().await?.devices;
    let after = client.end_maintenance().await?.devices;
    let leasable = after.iter().filter(|device| device.withheld.is_none()).count();
    note(format!("maintenance is over; {leasable} of {} devices can be leased", after.len()));
    after.iter().filter(|device| device.reason.is_some()).map(standing).for_each(note);
    for was in before.iter().filter(|was| was.remedy.is_some_and(|it| it != Remedy::Time)) {
        if after.iter().any(|now| now.id == was.id && now.remedy.is_none()) {
            let (label, fault) = (&was.label, was.reason.as_deref().unwrap_or_default());
            note(format!("{label} is taken to have been reset, which ends its fault: {fault}"));
        }
    }
    Ok(())
}
