//! The flags of `hostler sim use`.

use bytesize::ByteSize;
use clap::Args;
use hostler_api::SimUse;

#[derive(Args)]
pub struct Flags {
    device: String,
    /// The process, which must exist; it leaves the device when it ends
    #[arg(long)]
    pid: i32,
    #[arg(long, value_name = "PERCENT", default_value = "100%", value_parser = percentage)]
    utilisation: f64,
    /// Like 10GiB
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

impl From<Flags> for SimUse {
    fn from(Flags { device, pid, utilisation, memory, no_figures, stop }: Flags) -> Self {
        Self { device, pid, utilisation, memory: memory.as_u64(), no_figures, stop }
    }
}
