//! `hostler maintenance`.

use std::time::Duration;

use anyhow::ensure;
use clap::Subcommand;
use hostler_api::{Client, Device, EventDetails, EventFilter, Note, Status};
use hostler_core::{EventKind, Remedy, and_list};

use crate::describe;
use crate::output::note;

#[derive(Subcommand)]
pub enum Command {
    /// Stop granting leases and release the driver; new requests wait in the queue
    Begin {
        /// Wait until no lease holds a device
        #[arg(long)]
        wait: bool,
        #[arg(long, value_name = "TEXT")]
        #[arg(help = format!(
            "The reason, which waiting users are shown; at most {} characters", Note::MAX_LENGTH
        ))]
        note: Option<String>,
    },
    /// Discover and check the devices again, and resume granting leases
    End {
        /// The devices that you have reset; any other keeps its fault unless Hostler detects a
        /// reset
        #[arg(long, value_name = "DEVICE", num_args = 1.., value_delimiter = ',')]
        reset: Vec<String>,
    },
}

pub async fn run(client: Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Begin { wait, note } => begin(client, wait, note).await,
        Command::End { reset } => end(client, &reset).await,
    }
}

async fn begin(mut client: Client, wait: bool, why: Option<String>) -> anyhow::Result<()> {
    let holders = |status: Status| {
        Vec::from_iter(status.leases.into_iter().filter(|lease| !lease.devices.is_empty()))
    };
    let (mut remaining, mut reported) = (holders(client.begin_maintenance(why).await?), 0);
    while let Some(first) = remaining.first() {
        if std::mem::replace(&mut reported, remaining.len()) != remaining.len() {
            let leases =
                and_list(remaining.iter().map(|it| format!("lease {} ({})", it.id, it.holder())));
            note(format!("maintenance has begun, but devices are still held by {leases}"));
        }
        if !wait {
            return Ok(());
        }
        // The call fails once the lease has ended, which is what this loop waits for.
        let _ = client.watch(first.id, first.state, Duration::from_secs(30)).await;
        let status = client.status().await?;
        ensure!(status.maintenance.is_some(), "somebody has ended the maintenance");
        remaining = holders(status);
    }
    note("maintenance has begun; no lease has a device, and the daemon has released the driver");
    Ok(())
}

async fn end(mut client: Client, reset: &[String]) -> anyhow::Result<()> {
    let before = client.status().await?.devices;
    // The events only choose the advice below, so failing to read them stops nothing.
    let orders = EventFilter { kind: Some(EventKind::Operator), ..EventFilter::default() };
    let latest = client.events(&EventFilter { limit: Some(1), ..orders.clone() }).await;
    let latest = latest.unwrap_or_default().pop().map_or(0, |event| event.id);
    let after = client.end_maintenance(reset).await?.devices;
    // The daemon knows best which devices the names mean, and logs an event for each.
    let since = EventFilter { after: Some(latest), limit: Some(u32::MAX), ..orders };
    let mut events = client.events(&since).await.unwrap_or_default();
    events.retain(|event| matches!(event.details, Some(EventDetails::ResetReported { .. })));
    // A card that was repartitioned has new ids, but the same address.
    let was_reset = |now: &Device| {
        let same = |was: &&Device| was.id == now.id || (was.pci.is_some() && was.pci == now.pci);
        before.iter().filter(same).any(|was| events.iter().any(|it| it.devices.contains(&was.id)))
    };
    let leasable = after.iter().filter(|device| device.withheld.is_none()).count();
    note(format!("maintenance is over; {leasable} of {} devices can be leased", after.len()));
    for was in before.iter().filter(|was| has_lasting_fault(was)) {
        if after.iter().any(|now| now.id == was.id && !has_lasting_fault(now)) {
            let fault = was.reason.as_deref().unwrap_or_default();
            note(format!("{} was reset, which ends its fault: {fault}", was.label));
        }
    }
    for device in after.iter().filter(|device| device.reason.is_some()) {
        note(describe::device(device));
        if has_lasting_fault(device) {
            note(next_step(device, was_reset(device)));
        }
    }
    Ok(())
}

fn has_lasting_fault(device: &Device) -> bool {
    device.remedy.is_some_and(|remedy| remedy != Remedy::Time)
}

fn next_step(device: &Device, was_reset: bool) -> String {
    let Device { id, label, .. } = device;
    let stays = if device.withheld.is_some() {
        "stays out of service"
    } else {
        "stays last in line for leases"
    };

    let clear = format!("`hostler clear {id}`");
    match device.remedy {
        _ if device.has_failed_clean_up() => format!(
            "{label} {stays}, because it may hold the last job's data; once you have cleaned it, \
             run {clear}"
        ),
        Some(Remedy::Repair) => {
            format!("{label} {stays} until it is repaired; if it has been, run {clear}")
        }
        _ if was_reset => {
            format!("{label} {stays} although you reset it; if you know it is healthy, run {clear}")
        }
        _ => format!(
            "{label} {stays}, because nothing shows that it was reset; if you did reset it, run \
             `hostler maintenance end --reset {id}`"
        ),
    }
}
