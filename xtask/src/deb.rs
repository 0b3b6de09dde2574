//! Packs a binary for this machine's own Debian or Ubuntu release.
//!
//! The package has the same files and scripts as that of `dist`, but needs no tool beyond dpkg's.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use hostler_test_support::programs::{output, release};

use crate::dist::licences;
use crate::dist::tree::{CONFIG, Contents, put, source};

#[derive(clap::Args)]
pub struct Flags {
    /// The `hostler` to pack [default: a release build of this checkout]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// The package's version
    #[arg(long, default_value = env!("CARGO_PKG_VERSION"))]
    version: String,
    /// Where to put the package [default: the binary's folder]
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
}

/// Builds the package, and prints its path.
pub fn run(flags: Flags) -> Result<()> {
    let binary = match flags.binary {
        Some(file) => {
            file.canonicalize().with_context(|| format!("cannot find {}", file.display()))?
        }
        None => release("hostler")?,
    };
    let folder = flags.output.as_deref().or(binary.parent()).context("the binary has no folder")?;
    println!("{}", pack(&binary, &flags.version, folder)?.display());
    Ok(())
}

/// Returns the path of the package, which is in `folder`.
fn pack(binary: &Path, version: &str, folder: &Path) -> Result<PathBuf> {
    let scratch = tempfile::tempdir()?;
    let root = scratch.path().join("root");
    Contents { binary, native: binary, licences: &licences::list()? }.write(&root, "usr")?;

    // dpkg-shlibdeps requires a source package's control file, but reads nothing from it.
    put(&scratch.path().join("debian/control"), 0o644, "")?;
    let mut libraries = Command::new("dpkg-shlibdeps");
    let libraries = output(libraries.arg("-O").arg(binary).current_dir(&scratch))?;
    let size = output(Command::new("du").args(["-sk", "."]).current_dir(&root))?;
    let control = source("packaging/debian/control")?
        .replace("@VERSION@", version)
        .replace("@ARCHITECTURE@", architecture()?.trim())
        .replace("@SIZE@", size.trim_end_matches(['\t', '.', '\n']))
        .replace("@DEPENDS@", libraries.trim().trim_start_matches("shlibs:Depends="));
    let metadata = root.join("DEBIAN");
    put(&metadata.join("control"), 0o644, control)?;
    put(&metadata.join("conffiles"), 0o644, format!("/{CONFIG}\n"))?;
    for script in ["postinst", "prerm", "postrm"] {
        put(&metadata.join(script), 0o755, source(&format!("packaging/debian/{script}"))?)?;
    }
    // dpkg-deb refuses the mode that a strict umask gives this folder.
    output(Command::new("chmod").arg("755").arg(metadata))?;

    let file = folder.join(format!("hostler_{version}_{}.deb", architecture()?.trim()));
    let mut build = Command::new("dpkg-deb");
    output(build.args(["--root-owner-group", "-Zzstd", "--build"]).arg(root).arg(&file))?;
    Ok(file)
}

fn architecture() -> Result<String> {
    output(Command::new("dpkg").arg("--print-architecture"))
}
