//! Tasks for Hostler's developers: `cargo xtask --help`.

mod chart;
mod deb;
mod dist;
mod fuzz;
mod image;
mod plugins;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use clap::{Args, Parser};
use hostler_test_support::programs::{built, cargo, output, sibling};

/// Tasks for Hostler's developers
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the committed WebAssembly components from their sources
    Plugins {
        /// The plugins to rebuild [default: all]
        names: Vec<String>,
    },
    /// Pack a release build for this machine's Debian or Ubuntu
    Deb(deb::Flags),
    /// Build every file of a release: packages, tarballs, the image and the chart
    Dist(dist::Flags),
    /// Pack a binary into a container image
    Image(image::Flags),
    /// Rewrite the files that follow from the Helm chart: its schema and the plain manifests
    Chart(chart::Flags),
    /// Fuzz the parsers and the front ends, guided by coverage (needs libFuzzer)
    Fuzz(fuzz::Flags),
    /// Measure a release build
    #[command(disable_help_flag = true)]
    Bench(Forwarded),
    /// Run Hostler with real programs around it, in private namespaces (needs root)
    #[command(disable_help_flag = true)]
    Interop(Forwarded),
}

/// The arguments of another program, which parses them itself.
#[derive(Args)]
struct Forwarded {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

fn main() -> Result<()> {
    if let Some(archives) = std::env::var_os(fuzz::ARCHIVES) {
        return fuzz::wrap_rustc(&archives);
    }
    let (program, Forwarded { arguments }) = match Task::parse() {
        Task::Plugins { names } => return plugins::rebuild(&names),
        Task::Deb(flags) => return deb::run(flags),
        Task::Dist(flags) => return dist::run(&flags),
        Task::Image(flags) => return image::run(flags),
        Task::Chart(flags) => return chart::run(&flags),
        Task::Fuzz(flags) => return fuzz::run(flags),
        Task::Bench(forwarded) => {
            (built(cargo("build", "hostler-bench").arg("--quiet"))?, forwarded)
        }
        Task::Interop(forwarded) => {
            // One build for both gives their dependencies the same features, so each compiles once.
            output(cargo("build", "hostler-interop").args(["--package", "hostler"]))?;
            (sibling("hostler-interop")?, forwarded)
        }
    };
    Err(Command::new(program).args(arguments).exec().into())
}
