//! Several users run, submit and preempt jobs and book devices, and operators reset and split cards,
//! while the daemon and the users' runners are killed again and again. The jobs note when they start
//! and what they can open, and a checker judges their notes.

mod api;
mod batch;
mod booking;
mod campaign;
mod checker;
mod evidence;
mod fleet;
mod history;
mod kills;
mod node;
mod outage;
mod patience;
mod preemption;
mod report;
mod terms;
mod units;
mod users;
mod witness;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand, value_parser};

use report::Report;

/// The folder, inside the namespaces, that holds all but the jobs' notes.
const HOME: &str = "/run/campaign";
/// The campaign makes no more kills once this file exists.
const STOP: &str = "/run/campaign/stop";
const EVIDENCE: &str = "evidence.json";
/// The bundled plugins whose files are added to the plugin folder and removed again.
const SWAPPED: [&str; 2] = ["nvidia", "topology"];

#[derive(Args)]
pub struct Flags {
    /// How often the daemon is killed, or more often if that leaves something untried
    #[arg(long, default_value_t = 40, value_parser = value_parser!(u32).range(1..))]
    kills: u32,
    /// How many independent nodes share the kills at a time
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=64))]
    nodes: u32,
    /// Stop killing after this long, and judge the kills so far, as Ctrl-C does
    #[arg(long)]
    minutes: Option<u32>,
    /// The first node's seed. It fixes what is done and the pauses, but not how the processes
    /// interleave
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Test this build of hostler [default: the debug build]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Keep each node's evidence, log and store below this folder [default: target/crash]
    #[arg(long, value_name = "FOLDER")]
    evidence: Option<PathBuf>,
    #[command(subcommand)]
    helper: Option<Helper>,
}

#[derive(Subcommand)]
enum Helper {
    /// Run nothing, and judge again what nodes have left
    Judge {
        /// Like target/crash/seed-1
        #[arg(required = true)]
        folders: Vec<PathBuf>,
    },
    // The rest run inside the namespaces.
    #[command(hide = true)]
    Campaign,
    #[command(hide = true)]
    Witness(witness::Flags),
    #[command(hide = true)]
    Submitted(batch::witness::Flags),
    #[command(hide = true)]
    ResetCard { pci: String },
}

pub fn run(flags: &Flags) -> Result<()> {
    match &flags.helper {
        None => fleet::run(flags)?.finish(),
        Some(Helper::Judge { folders }) => {
            let mut report = Report::default();
            for folder in folders {
                report.add(fleet::judge(folder)?);
            }
            report.finish()
        }
        Some(Helper::Campaign) => campaign::run(flags.kills, flags.seed),
        Some(Helper::Witness(flags)) => witness::run(flags).map(drop),
        Some(Helper::Submitted(flags)) => batch::witness::run(flags),
        Some(Helper::ResetCard { pci }) => outage::driver::reset_card(pci),
    }
}
