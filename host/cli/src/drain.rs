//! `hostler drain`, `undrain` and `clear`.

use clap::{Args, Subcommand};
use hostler_api::{Client, Note};

use crate::describe;
use crate::output::note;

#[derive(Args)]
pub struct Target {
    /// The device's id, index or PCI address; a PCI address selects all partitions of that card
    device: String,
}

#[derive(Subcommand)]
pub enum Command {
    /// Stop granting new leases on a device
    Drain {
        #[command(flatten)]
        target: Target,
        #[arg(long, value_name = "TEXT")]
        #[arg(help = format!(
            "The reason, which `hostler status` shows; at most {} characters", Note::MAX_LENGTH
        ))]
        note: Option<String>,
    },
    /// Let a drained device be leased again
    Undrain(Target),
    /// Clear a device's faults after it has been reset or repaired
    Clear(Target),
}

pub async fn run(mut client: Client, command: Command) -> anyhow::Result<()> {
    let devices = match command {
        Command::Drain { target, note } => client.drain(&target.device, note).await?,
        Command::Undrain(target) => client.undrain(&target.device).await?,
        Command::Clear(target) => client.clear(&target.device).await?,
    };
    devices.iter().map(describe::device).for_each(note);
    Ok(())
}
