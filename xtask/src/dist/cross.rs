//! Builds release binaries with Zig as the C compiler and linker, which can target any glibc.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use hostler_test_support::programs::{built, output};
use hostler_test_support::workspace;

use super::arch::Arch;
use super::elf::OLDEST_GLIBC;

const TOOLS: [&str; 2] = ["cargo-zigbuild==0.24.1", "ziglang==0.15.2"];

/// Returns one binary for each architecture.
pub fn build(architectures: &[Arch]) -> Result<Vec<PathBuf>> {
    let tools = install_tools().context("cannot install Zig, which needs Python and its venv")?;
    let mut architectures = architectures.to_vec();
    architectures.sort();
    architectures.dedup();
    architectures.iter().try_for_each(|&arch| install_std(arch))?;

    // cargo-zigbuild finds Zig through the first Python on the path.
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([tools.clone()].into_iter().chain(env::split_paths(&inherited)))?;
    let build = |arch: Arch| {
        let mut cargo = Command::new(tools.join("cargo-zigbuild"));
        cargo.args(["zigbuild", "--package", "hostler", "--release", "--locked"]);
        cargo.arg(format!("--target={}.{OLDEST_GLIBC}", arch.rust_target()));
        cargo.arg("--message-format=json-render-diagnostics");
        // `cargo run` has set these for xtask, and ring is built again whenever they change.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                cargo.env_remove(&name);
            }
        }
        built(cargo.env("PATH", &path).current_dir(workspace()).stderr(Stdio::inherit()))
    };
    architectures.into_iter().map(build).collect()
}

/// Returns the folder of the programs. They are downloaded only once.
fn install_tools() -> Result<PathBuf> {
    let home = workspace().join("target/tools/zig");
    let programs = home.join("bin");
    if !programs.join("pip").exists() {
        eprintln!("fetching {}", TOOLS.join(" and "));
        output(Command::new("python3").args(["-m", "venv"]).arg(&home))?;
    }
    output(Command::new(programs.join("pip")).args(["install", "--quiet"]).args(TOOLS))?;
    Ok(programs)
}

fn install_std(arch: Arch) -> Result<()> {
    let target = arch.rust_target();
    let mut rustc = Command::new("rustc");
    let folder = output(rustc.args(["--print", "target-libdir", "--target", &target]))?;
    if !std::fs::exists(folder.trim())? {
        output(Command::new("rustup").args(["target", "add", &target]))
            .with_context(|| format!("cannot install Rust's standard library for {target}"))?;
    }
    Ok(())
}
