//! Measures a release build on simulated nodes. `docs/performance.md` has the figures.

mod faults;
mod replay;

use std::fs;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use crate::programs::release;
use crate::workspace;

#[derive(Clone, Copy, ValueEnum)]
pub enum Benchmark {
    /// From a kernel log line until its device is withheld
    Faults,
    /// The time of a placement policy's answer, through the sandbox
    PlacementCost,
    /// The chosen GPUs' share of the best measured throughput (needs ../shared/data/placement)
    PlacementQuality,
    /// The time of a replay, and how the bundled policies do in it (needs ../shared/data/trace)
    Replay,
}

pub fn run(names: &[Benchmark]) -> Result<()> {
    for name in if names.is_empty() { Benchmark::value_variants() } else { names } {
        match name {
            Benchmark::Faults => faults::run()?,
            Benchmark::PlacementCost => in_process("placement-cost")?,
            Benchmark::PlacementQuality => in_process("placement-quality")?,
            Benchmark::Replay => replay::run(&release("hostler")?)?,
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

struct Daemon {
    process: Child,
    /// Holds its `socket` and its `state`.
    folder: TempDir,
}

impl Daemon {
    /// It may not answer yet.
    fn start(node: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let config = folder.path().join("hostler.toml");
        fs::write(&config, "state-dir = 'state'\nplugin-dir = 'plugins'\nsocket = 'socket'\n")?;
        let mut daemon = Command::new(release("hostler")?);
        daemon.args(["daemon", "--simulate", node, "--config"]).arg(config);
        let process = daemon.env_remove("HOSTLER_SOCKET").stderr(Stdio::null()).spawn()?;
        Ok(Self { process, folder })
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // It has no jobs, so nothing is left behind.
        let _ = (self.process.kill(), self.process.wait());
    }
}
