//! Measures a release build on simulated nodes. `docs/performance.md` has the figures.

mod daemon;
mod faults;
mod footprint;
mod leases;
mod replay;
mod scale;
mod times;

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::programs::release;
use crate::workspace;
use daemon::Daemon;

#[derive(Clone, Copy, ValueEnum)]
pub enum Benchmark {
    /// From a kernel log line until its device is withheld
    Faults,
    /// The time to start, and memory and processor time when idle (needs root)
    Footprint,
    /// The time to get a lease, to run a job, and to hand on a killed one's devices (needs root)
    Leases,
    /// The time of a placement policy's answer, through the sandbox
    PlacementCost,
    /// The chosen GPUs' share of the best measured throughput (needs ../shared/data/placement)
    PlacementQuality,
    /// The time of a replay, and how the bundled policies do in it (needs ../shared/data/trace)
    Replay,
    /// Time and memory with many shares, waiters and past leases, and with ten times as many
    Scale,
}

pub fn run(names: &[Benchmark]) -> Result<()> {
    // This program is the daemon's client, and its own time is in every figure.
    if cfg!(debug_assertions) {
        return Err(Command::new(release("xtask")?)
            .args(std::env::args_os().skip(1))
            .exec()
            .into());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let start = |node| Daemon::start(&release("hostler")?, node, "");
    for name in if names.is_empty() { Benchmark::value_variants() } else { names } {
        match name {
            Benchmark::Faults => runtime.block_on(faults::run(&start(Some("hgx-h100"))?))?,
            Benchmark::Footprint => runtime.block_on(footprint::run(&mut start(None)?))?,
            Benchmark::Leases => runtime.block_on(leases::run(&start(Some("dgx1-v100"))?))?,
            Benchmark::PlacementCost => in_process("placement-cost")?,
            Benchmark::PlacementQuality => in_process("placement-quality")?,
            Benchmark::Replay => replay::run(&release("hostler")?)?,
            Benchmark::Scale => {
                let daemon = Daemon::start(&release("hostler")?, Some("dgx1-v100"), scale::CONFIG)?;
                runtime.block_on(scale::run(&daemon))?;
            }
        }
    }
    Ok(())
}

/// Benchmarks that link the sandbox are in `tests/bench`, so that other tasks need not compile it.
fn in_process(name: &str) -> Result<()> {
    let mut bench = Command::new(release("hostler-bench")?);
    ensure!(bench.arg(name).current_dir(workspace()).status()?.success(), "{name} failed");
    Ok(())
}
