//! Suites that run Hostler with the real programs around it, each in private namespaces or a
//! virtual machine.

mod browser;
mod cgroup_v1;
mod chart;
pub mod checks;
mod crash;
mod deb;
pub mod debian;
mod dra;
pub mod guest;
mod image;
mod kubernetes;
mod languages;
pub mod namespaces;
mod packages;
mod podman;
mod probe;
mod prometheus;
mod registry;
pub mod slurm;
mod systemd;
mod vm;
mod yarn;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use hostler_test_support::programs::sibling;

/// Run Hostler with real programs around it, in private namespaces (needs root)
#[derive(Parser)]
#[command(bin_name = "cargo xtask interop")]
pub enum Suite {
    /// Jobs, users, the unit and the Debian package under a real systemd
    Systemd,
    /// Jobs of several users, while the daemon and its worker are killed at random moments
    Crash(crash::Flags),
    /// Plugins in C and Python, serving leases on a simulated node
    Languages,
    /// A plugin in JavaScript, built with componentize-js
    Javascript,
    /// Three simulated nodes under a real Prometheus, with the example rules and dashboard
    Prometheus,
    /// Containers of podman, as root and rootless, and of Docker
    Podman,
    /// Pushing plugins to a real registry, and installing them from it
    Registry,
    /// The Helm chart, linted and rendered without a cluster
    Chart,
    /// Pods under a real kubelet, with the image, the Helm chart and the plain manifest
    Kubernetes,
    /// Claims on a real cluster of two nodes, with the image and the Helm chart
    Dra(dra::Flags),
    /// Jobs under a real slurmctld and slurmd
    Slurm,
    /// The web page in headless Chromium
    Browser,
    /// Applications on a real ResourceManager and NodeManager
    Yarn(yarn::Flags),
    /// The Debian package on real kernels and drivers, in a qemu guest
    Vm(vm::Flags),
    /// The packages and tarballs that `cargo xtask dist` has built
    Packages(packages::Flags),
    // The rest are helper processes that a suite starts.
    #[command(flatten)]
    Namespaces(namespaces::Helper),
    #[command(hide = true)]
    Probe { name: String },
}

pub fn run(suite: Suite) -> Result<()> {
    match suite {
        Suite::Systemd => systemd::run(),
        Suite::Crash(flags) => crash::run(&flags),
        Suite::Languages => languages::run(),
        Suite::Javascript => languages::run_javascript(),
        Suite::Prometheus => prometheus::run(),
        Suite::Podman => podman::run(),
        Suite::Registry => registry::run(),
        Suite::Chart => chart::run(),
        Suite::Kubernetes => kubernetes::run(),
        Suite::Dra(flags) => dra::run(&flags),
        Suite::Slurm => slurm::run(),
        Suite::Browser => browser::run(),
        Suite::Yarn(flags) => yarn::run(&flags),
        Suite::Vm(flags) => vm::run(&flags),
        Suite::Packages(flags) => packages::run(&flags),
        Suite::Namespaces(helper) => helper.run(),
        Suite::Probe { name } => probe::serve(&name),
    }
}

/// Names what is missing. Each need is a file and the Debian package that has it.
pub fn require(needs: &[(&str, &str)]) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "this needs root, to make namespaces");
    let needs = guest::NEEDS.iter().chain(needs);
    let missing = needs.filter(|(file, _)| !std::fs::exists(file).unwrap_or(false));
    let (files, mut packages): (Vec<&str>, Vec<&str>) = missing.copied().unzip();
    packages.dedup();
    ensure!(
        files.is_empty(),
        "cannot find {}\n  help: apt-get install {}",
        files.join(", "),
        packages.join(" ")
    );
    Ok(())
}

/// The debug binary, which `cargo xtask interop` has built together with this program.
fn hostler() -> Result<PathBuf> {
    sibling("hostler")
}
