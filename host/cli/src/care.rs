//! `hostler drain`, `undrain` and `clear`.

use clap::Args;
use hostler_api::{Client, Device};
use hostler_core::and_list;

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
        .leases
        .first()
        .filter(|_| device.withheld.is_some())
        .map(|lease| format!("still held by lease {lease}"));
    let occupied = device.occupants.first().map(|first| format!("occupied by process {first}"));
    let all = [state].into_iter().chain(drained).chain(held).chain(occupied);
    format!("{} is {}", device.label, and_list(all))
}
