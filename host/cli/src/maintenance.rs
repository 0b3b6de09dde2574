//! `hostler maintenance`.

use std::time::{Duration, SystemTime};

use anyhow::ensure;
use clap::Subcommand;
use hostler_api::{
    Client, Device, EventDetails, EventFilter, NewMaintenanceWindow, Note, ScheduledMaintenance,
    Status,
};
use hostler_core::{EventKind, Remedy, and_list, short_list};

use crate::output::{self, note};
use crate::waiting::{millis, millis_since_1970};
use crate::{describe, local_time};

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
    /// Begin maintenance at a later time; until then, no job starts that would run into it
    Schedule {
        /// When it begins, in local time, like "tomorrow 09:00" or "2027-01-05 18:00"
        #[arg(long, value_name = "TIME", value_parser = local_time::parse)]
        at: SystemTime,
        /// How long it lasts, like 2h [default: until `hostler maintenance end`]
        #[arg(long = "for", value_name = "DURATION", value_parser = hostler_core::duration::parse)]
        time: Option<Duration>,
        /// The reason, which waiting users are shown
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Cancel maintenance that is scheduled and has not begun
    Cancel,
    /// Discover and check the devices again, and resume granting leases
    End {
        /// The devices that you have reset; any other keeps its fault unless Hostler detects a
        /// reset
        #[arg(long, value_name = "DEVICE", num_args = 1.., value_delimiter = ',')]
        reset: Vec<String>,
    },
}

pub async fn run(mut client: Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Begin { wait, note } => begin(client, wait, note).await,
        Command::Schedule { at, time, note, json } => {
            let (start_ms, time_ms) = (millis_since_1970(at), time.map(millis));
            schedule(client, &NewMaintenanceWindow { start_ms, time_ms, note }, json).await
        }
        Command::Cancel => {
            client.cancel_maintenance().await?;
            note("the scheduled maintenance is cancelled");
            Ok(())
        }
        Command::End { reset } => end(client, &reset).await,
    }
}

async fn schedule(
    mut client: Client,
    window: &NewMaintenanceWindow,
    json: bool,
) -> anyhow::Result<()> {
    let earlier = client.status().await?.scheduled_maintenance;
    let scheduled = client.schedule_maintenance(window).await?;
    if json {
        return output::json(&scheduled);
    }
    let ScheduledMaintenance { window, in_the_way, delayed, .. } = scheduled;
    let until = window.end.map_or_else(|| "`hostler maintenance end`".into(), local_time::show);
    note(format!("maintenance is scheduled from {} until {until}", local_time::show(window.start)));
    if let Some(earlier) = earlier {
        note(format!("it replaces the one from {}", local_time::show(earlier.start)));
    }
    for lease in in_the_way {
        let limit = lease.ends.map(|ends| format!("lasts until {}", local_time::show(ends)));
        let limit = limit.unwrap_or_else(|| "has no time limit".into());
        note(format!(
            "lease {} ({}) {limit}, and will not be ended for it",
            lease.id,
            lease.holder()
        ));
    }
    if !delayed.is_empty() {
        let leases = output::counted(delayed.len(), "waiting lease");
        note(format!("{leases} can start only after it: {}", short_list(&delayed, 10)));
    }
    Ok(())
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
    let Status { devices: before, maintenance, scheduled_maintenance, .. } =
        client.status().await?;
    if let (None, Some(window), []) = (maintenance, scheduled_maintenance, reset) {
        let start = local_time::show(window.start);
        note(format!(
            "maintenance is still scheduled from {start}; `hostler maintenance cancel` drops it"
        ));
    }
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
        _ if device.resetter.is_some() => format!(
            "{label} {stays}, because nothing shows that it was reset; run `hostler reset {id}`, \
             or if you did reset it, `hostler maintenance end --reset {id}`"
        ),
        _ => format!(
            "{label} {stays}, because nothing shows that it was reset; if you did reset it, run \
             `hostler maintenance end --reset {id}`"
        ),
    }
}
