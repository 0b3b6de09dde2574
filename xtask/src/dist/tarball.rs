//! Packs the files for `/usr/local`, with a script that installs them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use hostler_test_support::programs::output;

use super::arch::Arch;
use super::tree::{Contents, put, source};

/// Returns the path of the tarball, which is in `folder`.
pub fn pack(contents: &Contents, arch: Arch, version: &str, folder: &Path) -> Result<PathBuf> {
    let scratch = tempfile::tempdir()?;
    let name = format!("hostler-{version}-{}-linux", arch.name());
    let root = scratch.path().join(&name);
    contents.write(&root, "usr/local")?;
    put(&root.join("install.sh"), 0o755, source("packaging/install.sh")?)?;

    let file = folder.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--sort=name", "--owner=root:0", "--group=root:0", "--file"]);
    output(tar.arg(&file).arg(name).current_dir(&scratch))?;
    Ok(file)
}
