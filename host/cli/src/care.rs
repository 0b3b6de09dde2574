//! `hostler drain`, `undrain`, `clear`, `maintenance` and `sim`.

use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use hostler_api::{Client, Device, Injection, SimFault, Status};
use hostler_core::{Remedy, and_list};

use crate::output::note;

#[derive(Args)]
pub struct Target {
    /// An id, an index, or a PCI address, which stands for all partitions of that card
    device: String,
}

#[derive(Args)]
pub struct Drain {
    #[command(flatten)]
    target: Target,
    /// Why, for whoever looks next
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
}

#[derive(Subcommand)]
pub enum Maintenance {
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

#[derive(Subcommand)]
pub enum Sim {
    /// Add a line to the kernel log
    Log {
        #[arg(allow_hyphen_values = true)]
        line: String,
    },
    /// Set a file under /sys or /proc
    Write {
        path: String,
        #[arg(allow_hyphen_values = true)]
        value: String,
    },
    /// Break a device, or mend it
    Fault { device: String, fault: Fault },
    /// Make a process compute on a GPU, or stop
    Use(crate::sim_use::Flags),
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Fault {
    /// It falls off the bus
    Lost,
    /// The driver's calls for it never return
    Hang,
    /// It has an uncorrectable memory error
    Ecc,
    /// It is reset, which ends the other three
    Clear,
}

pub async fn drain(mut client: Client, flags: Drain) -> anyhow::Result<()> {
    report(&client.drain(&flags.target.device, flags.note).await?);
    Ok(())
}

pub async fn undrain(mut client: Client, target: Target) -> anyhow::Result<()> {
    report(&client.undrain(&target.device).await?);
    Ok(())
}

pub async fn clear(mut client: Client, target: Target) -> anyhow::Result<()> {
    report(&client.clear(&target.device).await?);
    Ok(())
}

fn report(devices: &[Device]) {
    devices.iter().for_each(|device| note(standing(device)));
}

/// Whether a device can be leased, and if not why.
pub fn standing(device: &Device) -> String {
    let state = match (&device.withheld, &device.reason) {
        (Some(withheld), _) => withheld.clone(),
        (None, Some(reason)) => format!("{} ({reason})", device.health),
        (None, None) => device.health.to_string(),
    };
    let drained =
        device.drain.as_ref().map(ToString::to_string).filter(|drained| *drained != state);
    let held = device
        .lease
        .filter(|_| device.withheld.is_some())
        .map(|lease| format!("still held by lease {lease}"));
    let occupied = device.occupants.first().map(|first| format!("occupied by process {first}"));
    let all = [state].into_iter().chain(drained).chain(held).chain(occupied);
    format!("{} is {}", device.label, and_list(all))
}

pub async fn maintenance(mut client: Client, command: Maintenance) -> anyhow::Result<()> {
    let Maintenance::Begin { wait, note: why } = command else {
        let before = client.status().await?.devices;
        let status = client.end_maintenance().await?;
        let leasable = status.devices.iter().filter(|device| device.withheld.is_none()).count();
        note(format!(
            "maintenance is over; {leasable} of {} devices can be leased",
            status.devices.len()
        ));
        status
            .devices
            .iter()
            .filter(|device| device.reason.is_some())
            .for_each(|device| note(standing(device)));
        for was in
            before.iter().filter(|was| was.remedy.is_some_and(|remedy| remedy != Remedy::Time))
        {
            if status.devices.iter().any(|now| now.id == was.id && now.remedy.is_none()) {
                let fault = was.reason.as_deref().unwrap_or_default();
                note(format!(
                    "{} is taken to have been reset, which ends its fault: {fault}",
                    was.label
                ));
            }
        }
        return Ok(());
    };
    let holders = |status: Status| {
        Vec::from_iter(status.leases.into_iter().filter(|lease| !lease.devices.is_empty()))
    };
    let (mut left, mut told) = (holders(client.begin_maintenance(why).await?), 0);
    while let Some(first) = left.first() {
        if std::mem::replace(&mut told, left.len()) != left.len() {
            let leases =
                and_list(left.iter().map(|lease| format!("{} ({})", lease.id, lease.user)));
            note(format!("maintenance has begun, but devices are still held by lease {leases}"));
        }
        if !wait {
            return Ok(());
        }
        // That it has ended is an error here, and just what is hoped for.
        let _ = client.watch(first.id, first.state, Duration::from_secs(30)).await;
        let status = client.status().await?;
        anyhow::ensure!(status.maintenance.is_some(), "somebody has ended the maintenance");
        left = holders(status);
    }
    note("maintenance has begun; no lease has a device, and the daemon has let go of the driver");
    Ok(())
}

pub async fn sim(mut client: Client, command: Sim) -> anyhow::Result<()> {
    let injection = match command {
        Sim::Log { line } => Injection::Log { line },
        Sim::Write { path, value } => Injection::Write { path, value },
        Sim::Use(flags) => Injection::Use(flags.into()),
        Sim::Fault { device, fault } => {
            let fault = match fault {
                Fault::Lost => SimFault::Lost,
                Fault::Hang => SimFault::Hang,
                Fault::Ecc => SimFault::Ecc,
                Fault::Clear => SimFault::Clear,
            };
            Injection::Fault { device, fault }
        }
    };
    let before = client.status().await?.devices;
    let changed =
        |now: &&Device| before.iter().all(|was| was.id != now.id || standing(was) != standing(now));
    client
        .inject(&injection)
        .await?
        .iter()
        .filter(changed)
        .for_each(|device| note(standing(device)));
    Ok(())
}
