//! `hostler sim`.

use bytesize::ByteSize;
use clap::{Args, Subcommand, ValueEnum};
use hostler_api::{Client, Device, Injection, SimFault, SimUse};

use crate::care::standing;
use crate::output::note;

#[derive(Subcommand)]
pub enum Command {
    /// Add a line to the kernel log
    Log {
        /// As dmesg prints it, with or without its time
        #[arg(allow_hyphen_values = true)]
        line: String,
    },
    /// Set a file under /sys or /proc
    Write {
        /// As a plugin names it, in a folder that exists
        path: String,
        /// What it is to hold
        #[arg(allow_hyphen_values = true)]
        value: String,
    },
    /// Break a device, or mend it
    Fault {
        /// An id, an index or a PCI address
        device: String,
        /// What becomes of it
        fault: Fault,
    },
    /// Make a process compute on a GPU, or stop
    Use(Use),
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

#[derive(Args)]
pub struct Use {
    /// An id, an index or a PCI address
    device: String,
    /// The process, which must exist; it leaves the device when it ends
    #[arg(long)]
    pid: i32,
    /// How busy it keeps the device
    #[arg(long, value_name = "PERCENT", default_value = "100%", value_parser = percentage)]
    utilisation: f64,
    /// How much memory it takes, like 10GiB
    #[arg(long, value_name = "SIZE", default_value = "512MiB")]
    memory: ByteSize,
    /// Have the driver list the process, but show its use only in the device's totals
    #[arg(long)]
    no_figures: bool,
    /// Take the process off the device
    #[arg(long, conflicts_with_all = ["utilisation", "memory", "no_figures"])]
    stop: bool,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    hostler_core::percentage(text).ok_or("give a percentage from 0% to 100%, with its sign")
}

pub async fn run(mut client: Client, command: Command) -> anyhow::Result<()> {
    let injection = match command {
        Command::Log { line } => Injection::Log { line },
        Command::Write { path, value } => Injection::Write { path, value },
        Command::Use(Use {
            device,
            pid,
            utilisation,
            memory: ByteSize(memory),
            no_figures,
            stop,
        }) => Injection::Use(SimUse { device, pid, utilisation, memory, no_figures, stop }),
        Command::Fault { device, fault } => {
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
    client.inject(&injection).await?.iter().filter(changed).map(standing).for_each(note);
    Ok(())
}
