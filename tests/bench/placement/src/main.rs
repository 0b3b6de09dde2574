//! Benchmarks that call the sandbox in their own process. `cargo xtask bench` runs them.

mod admission;
mod baselines;
mod cost;
mod fixture;
mod quality;
mod victims;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
enum Benchmark {
    /// The time that an admission plugin adds to a lease
    AdmissionCost,
    /// The time of a placement policy's answer
    PlacementCost,
    /// The chosen GPUs' share of the best measured throughput
    PlacementQuality {
        /// Holds topology.txt and throughput.csv
        #[arg(default_value = "../shared/data/placement")]
        folder: PathBuf,
    },
    /// The time to choose an urgent request's victims among 640 leases
    Victims,
}

fn main() -> anyhow::Result<()> {
    match Benchmark::parse() {
        Benchmark::AdmissionCost => admission::run(),
        Benchmark::PlacementCost => cost::run(),
        Benchmark::PlacementQuality { folder } => quality::run(&folder),
        Benchmark::Victims => victims::run(),
    }
}
