//! Helm, and Hostler's chart.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::programs::output;
use crate::workspace;

pub fn chart() -> PathBuf {
    workspace().join("packaging/helm/hostler")
}

/// The `helm` on the PATH, or else conda-forge's, which is fetched only once.
pub fn program() -> Result<PathBuf> {
    let prefix = workspace().join("target/conda/helm-4");
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain([prefix.join("bin")]);
    if let Some(helm) = folders.map(|folder| folder.join("helm")).find(|file| file.is_file()) {
        return Ok(helm);
    }
    eprintln!("fetching Helm");
    let mut create = Command::new("micromamba");
    create.args(["create", "--yes", "--override-channels", "--channel=conda-forge", "--prefix"]);
    output(create.arg(&prefix).arg("kubernetes-helm=4"))
        .context("cannot fetch Helm; install helm or micromamba")?;
    Ok(prefix.join("bin/helm"))
}
