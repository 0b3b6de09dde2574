//! Running other programs, cargo among them.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::workspace;

/// Fails with the program's complaint.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Builds the program that is named after its package.
pub fn release(package: &str) -> Result<PathBuf> {
    let mut build = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    build.args(["build", "--quiet", "--release", "--package", package]).current_dir(workspace());
    ensure!(build.status()?.success(), "cannot build {package}");
    let target = env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    Ok(workspace().join(target).join("release").join(package))
}
