//! Measures a release build on simulated nodes. `docs/contributors/performance.md` has the figures.

mod batch;
mod contention;
mod crowd;
mod cube_mesh;
mod daemon;
mod devices;
mod draining;
mod faults;
mod footprint;
mod handover;
mod jobs;
mod kubelet;
mod leases;
mod loads;
mod long_queue;
mod long_trace;
mod nvidia_plugin;
mod preemption;
mod reader;
mod replay;
mod scale;
mod slurm;
mod soak;
mod times;
mod unprivileged;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum};
use hostler_interop::namespaces;
use hostler_test_support::programs::release;
use hostler_test_support::workspace;

use daemon::Daemon;

/// Measure a release build
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", args_conflicts_with_subcommands = true)]
struct Flags {
    /// The benchmarks to run [default: all]
    names: Vec<Benchmark>,
    /// Measure this build of hostler, and build nothing
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    #[command(flatten)]
    peers: Peers,
    #[command(subcommand)]
    helper: Option<Helper>,
}

/// The soak, which takes too long to be among "all", and the benchmarks' helper processes.
#[derive(Subcommand)]
enum Helper {
    /// Keep a daemon under mixed load, and fail if anything that it holds grows (needs root)
    Soak {
        /// How long the load lasts
        #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(3..))]
        minutes: u32,
        /// Measure this build of hostler, and build nothing
        #[arg(long, value_name = "FILE")]
        binary: Option<PathBuf>,
    },
    #[command(hide = true)]
    SoakInside { minutes: u32 },
    /// Print a program's time in nanoseconds
    #[command(hide = true)]
    Stopwatch {
        program: String,
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    #[command(flatten)]
    Namespaces(namespaces::Helper),
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// A large array, and draining empty jobs beside task-spooler and Slurm (needs root)
    Batch,
    /// The time of `hostler run`, and the daemon's memory, under another user's loads (needs root)
    Contention,
    /// Time and memory on a node of 128 whole devices, and on one of 1,024 (needs root)
    Devices,
    /// The rate at which 80 and 800 waiting `hostler run` drain (needs root)
    Draining,
    /// From a kernel log line until its device is withheld
    Faults,
    /// The time to start, and memory and processor time when idle (needs root)
    Footprint,
    /// From a job's death until its waiter has the devices (needs root)
    Handover,
    /// The time of `hostler run`, beside that of Slurm's `srun` (needs root)
    Jobs,
    /// The time of kubelet's calls, beside that of NVIDIA's device plugin (needs root)
    Kubelet,
    /// The time to get a lease, alone and during another user's flood (needs root)
    Leases,
    /// A lease while others read about 10,000 waiters, and the memory afterwards (needs root)
    LongQueue,
    /// The time and memory of replays of up to 60 MiB
    LongTrace,
    /// The time that an admission plugin adds to a lease
    AdmissionCost,
    /// The time of a placement policy's answer, through the sandbox
    PlacementCost,
    /// The chosen GPUs' share of the best measured throughput (needs ../shared/data/placement)
    PlacementQuality,
    /// From an urgent request until it has a preempted job's devices (needs root)
    Preemption,
    /// The time of a replay, and how the bundled policies do in it (needs ../shared/data/trace)
    Replay,
    /// Time and memory with many shares, waiters and past leases, and with ten times as many
    Scale,
    /// The processor time of a daemon without root that has 100 idle jobs (needs root)
    Unprivileged,
    /// The time to choose an urgent request's victims among 640 leases
    Victims,
}

/// Without these, Hostler is measured alone.
#[derive(Args)]
struct Peers {
    /// NVIDIA's k8s-device-plugin, for `kubelet`
    #[arg(long, value_name = "FILE", requires = "nvml")]
    nvidia_plugin: Option<PathBuf>,
    /// The mock NVML library of NVIDIA's k8s-test-infra, with room for 16 GPUs, for `kubelet`
    #[arg(long, value_name = "FILE")]
    nvml: Option<PathBuf>,
    /// Debian 12's packages of Slurm and MUNGE, unpacked, for `jobs` and `batch` (needs cgroup v1
    /// beside v2)
    #[arg(long, value_name = "FOLDER")]
    slurm: Option<PathBuf>,
    /// The program of task-spooler, like /usr/bin/tsp, for `batch`
    #[arg(long, value_name = "FILE")]
    task_spooler: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Flags { names, binary, peers, helper } = Flags::parse();
    match helper {
        None => run(&names, &binary, &peers),
        Some(Helper::Soak { minutes, binary }) => {
            soak::run(&existing(&binary)?.map_or_else(|| release("hostler"), Ok)?, minutes)
        }
        Some(Helper::SoakInside { minutes }) => soak::run_inside(minutes),
        Some(Helper::Namespaces(helper)) => helper.run(),
        Some(Helper::Stopwatch { program, arguments }) => {
            println!("{}", jobs::stopwatch(Command::new(program).args(arguments))?.as_nanos());
            Ok(())
        }
    }
}

/// Measures `binary`, or else a release build.
fn run(names: &[Benchmark], binary: &Option<PathBuf>, peers: &Peers) -> Result<()> {
    // This program is the daemon's client, and its own time is in every figure.
    if cfg!(debug_assertions) && binary.is_none() {
        return Err(Command::new(release("hostler-bench")?)
            .args(std::env::args_os().skip(1))
            .exec()
            .into());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let hostler = || existing(binary)?.map_or_else(|| release("hostler"), Ok);
    let start = |node| Daemon::start(&hostler()?, node, "");
    for name in if names.is_empty() { Benchmark::value_variants() } else { names } {
        match name {
            Benchmark::Batch => {
                let (spooler, slurm) = (existing(&peers.task_spooler)?, existing(&peers.slurm)?);
                let daemon = start(Some("dgx1-v100"))?;
                runtime.block_on(batch::run(&daemon, spooler.as_deref(), slurm.as_deref()))?;
            }
            Benchmark::Contention => runtime.block_on(contention::run(&hostler()?))?,
            Benchmark::Draining => runtime.block_on(draining::run(&start(Some("dgx1-v100"))?))?,
            Benchmark::Devices => runtime.block_on(devices::run(&hostler()?))?,
            Benchmark::Faults => runtime.block_on(faults::run(&start(Some("hgx-h100"))?))?,
            Benchmark::Footprint => runtime.block_on(footprint::run(&mut start(None)?))?,
            Benchmark::Handover => runtime.block_on(handover::run(&start(Some("dgx1-v100"))?))?,
            Benchmark::Jobs => {
                let slurm = existing(&peers.slurm)?;
                runtime.block_on(jobs::run(&start(Some("dgx1-v100"))?, slurm.as_deref()))?;
            }
            Benchmark::Kubelet => kubelet::run(&runtime, &hostler()?, peers)?,
            Benchmark::Leases => runtime.block_on(leases::run(&start(Some("dgx1-v100"))?))?,
            Benchmark::LongQueue => {
                let daemon = Daemon::start(&hostler()?, Some("dgx1-v100"), long_queue::CONFIG)?;
                runtime.block_on(long_queue::run(&daemon))?;
            }
            Benchmark::LongTrace => long_trace::run(&hostler()?)?,
            Benchmark::AdmissionCost => in_process("admission-cost")?,
            Benchmark::PlacementCost => in_process("placement-cost")?,
            Benchmark::PlacementQuality => in_process("placement-quality")?,
            Benchmark::Preemption => {
                let daemon = Daemon::start(&hostler()?, Some("dgx1-v100"), preemption::CONFIG)?;
                runtime.block_on(preemption::run(&daemon))?;
            }
            Benchmark::Replay => replay::run(&hostler()?)?,
            Benchmark::Scale => {
                let daemon = Daemon::start(&hostler()?, Some("dgx1-v100"), scale::CONFIG)?;
                runtime.block_on(scale::run(&daemon))?;
            }
            Benchmark::Unprivileged => runtime.block_on(unprivileged::run(&hostler()?))?,
            Benchmark::Victims => in_process("victims")?,
        }
    }
    Ok(())
}

fn existing(path: &Option<PathBuf>) -> Result<Option<PathBuf>> {
    let find = |path: &PathBuf| {
        path.canonicalize().with_context(|| format!("cannot find {}", path.display()))
    };
    path.as_ref().map(find).transpose()
}

/// The benchmarks that link the sandbox are a package of their own, so that the others need not
/// compile and link wasmtime.
fn in_process(name: &str) -> Result<()> {
    let mut bench = Command::new(release("hostler-bench-placement")?);
    ensure!(bench.arg(name).current_dir(workspace()).status()?.success(), "{name} failed");
    Ok(())
}
