//! Tasks for Hostler's developers: `cargo xtask --help`.

mod bench;
mod deb;
mod fake_nvml;
mod interop;
mod plugins;
mod programs;

use std::path::Path;

use clap::Parser;

/// Tasks for Hostler's developers
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the committed WebAssembly components from their sources
    Plugins,
    /// Pack a release build for Debian and Ubuntu
    Deb,
    /// Measure a release build
    Bench {
        /// The benchmarks to run [default: all]
        names: Vec<bench::Benchmark>,
    },
    /// Run Hostler with real programs around it, in private namespaces (needs root)
    #[command(subcommand)]
    Interop(interop::Suite),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bench { names } => bench::run(&names),
        Task::Deb => {
            let binary = programs::release("hostler")?;
            let file = deb::pack(&binary, deb::VERSION, binary.parent().unwrap_or(&binary))?;
            println!("{}", file.display());
            Ok(())
        }
        Task::Plugins => plugins::rebuild(),
        Task::Interop(suite) => interop::run(suite),
    }
}

/// The root of the checkout.
fn workspace() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.ancestors().nth(2).expect("xtask lives two folders below the root")
}
