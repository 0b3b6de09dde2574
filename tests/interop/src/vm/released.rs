//! The package of release 0.1.0, built from this repository's history with its own packaging.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use hostler_test_support::programs::output;
use hostler_test_support::workspace;

pub const VERSION: &str = "0.1.0";
const COMMIT: &str = "d98cb09";
const BUILD: &str = "build --locked --package hostler --package xtask";

/// Returns the package, which is built only once and kept under `target/`.
pub fn package() -> Result<PathBuf> {
    let home = workspace().join("target/released");
    let package = home.join(format!("{COMMIT}.deb"));
    if package.exists() {
        return Ok(package);
    }
    eprintln!("building the package of release {VERSION}, which takes a few minutes");
    let checkout = home.join(COMMIT);
    fs::create_dir_all(&checkout)?;
    let archive = home.join("source.tar");
    let mut git = Command::new("git");
    output(git.args(["archive", COMMIT, "--output"]).arg(&archive).current_dir(workspace()))
        .context("cannot find that release; a shallow clone needs `git fetch --unshallow`")?;
    output(Command::new("tar").args(["--extract", "--file"]).arg(&archive).current_dir(&checkout))?;
    fs::remove_file(archive)?;

    // Its xtask asks $CARGO for a release build. A debug build is many times quicker to make.
    let cargo = checkout.join("debug-cargo");
    let flags = "--bin hostler --message-format=json-render-diagnostics";
    fs::write(&cargo, format!("#!/bin/sh\nexec cargo {BUILD} {flags}\n"))?;
    fs::set_permissions(&cargo, Permissions::from_mode(0o755))?;
    let target = checkout.join("target");
    let run = |command: &mut Command| {
        output(command.env("CARGO_TARGET_DIR", &target).current_dir(&checkout))
    };
    run(Command::new("cargo").args(BUILD.split(' ')))?;
    let built = run(Command::new(target.join("debug/xtask")).arg("deb").env("CARGO", &cargo))?;
    fs::rename(built.trim_end(), &package)?;
    fs::remove_dir_all(&checkout)?;
    Ok(package)
}
