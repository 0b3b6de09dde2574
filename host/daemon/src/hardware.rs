//! What plugins look at: the real machine with its NVML worker, or a simulation.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hostler_linux::nvml::Worker;
use hostler_sandbox::{Compiler, Hardware};
use hostler_sim::Simulation;

use crate::config::Config;

/// The subcommands by which the daemon starts itself as a worker.
pub const NVML_WORKER: &str = "nvml-worker";
pub const COMPILE_WORKER: &str = "compile-worker";

/// The running binary, even if an upgrade has replaced its file.
const MYSELF: &str = "/proc/self/exe";

/// Well inside a discovery's deadline, so that a slow driver is not counted against its plugin.
const NVML_PATIENCE: Duration = Duration::from_secs(8);

pub fn compiler() -> Compiler {
    Compiler::Child { program: MYSELF.into(), args: vec![COMPILE_WORKER.into()] }
}

pub fn nvml_worker(config: &Config) -> Arc<Worker> {
    let mut args = vec![OsString::from(NVML_WORKER)];
    args.extend(config.nvml.library.iter().flat_map(|path| ["--library".into(), path.into()]));
    Arc::new(Worker::new(MYSELF.into(), args))
}

pub fn real(root: &Path, worker: Arc<Worker>) -> Hardware {
    let nvml = move || {
        worker.refresh(NVML_PATIENCE);
        worker.latest()
    };
    Hardware::new(root.into(), nvml)
}

/// That of the real machine at `root`.
pub fn kernel_log(root: &Path) -> PathBuf {
    root.join("dev/kmsg")
}

pub fn simulated(simulation: Simulation) -> Hardware {
    let simulation = Arc::new(simulation);
    let (driver, nodes) = (simulation.clone(), simulation.clone());
    Hardware {
        stand_in: Some(Arc::new(move |claimed| nodes.stand_in(claimed))),
        programs: simulation.programs(),
        recorded_nodes: simulation.recorded_nodes(),
        ..Hardware::new(simulation.root().into(), move || driver.nvml())
    }
}
