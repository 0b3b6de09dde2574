//! Tasks for Hostler's developers: `cargo xtask --help`.

mod plugins;

use std::path::Path;

use clap::Parser;

/// Tasks for Hostler's developers
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the committed WebAssembly components from their sources
    Plugins,
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Plugins => plugins::rebuild(),
    }
}

/// The root of the checkout.
fn workspace() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.ancestors().nth(2).expect("xtask lives two folders below the root")
}
