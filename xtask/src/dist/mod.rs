//! Builds every file of a release.

mod arch;
mod cross;
mod elf;
pub mod licences;
mod manual;
mod nfpm;
mod tarball;
pub mod tree;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use hostler_test_support::programs::{built, cargo};
use hostler_test_support::workspace;
use sha2::{Digest, Sha256};

use crate::{chart, image};
pub use arch::Arch;
use elf::Elf;
use nfpm::Nfpm;
use tree::Contents;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CHECKSUMS: &str = "SHA256SUMS";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Deb,
    Rpm,
    Tar,
    /// One container image for all the architectures
    Image,
    /// The Helm chart
    Chart,
}

#[derive(clap::Args)]
pub struct Flags {
    /// The architectures to build for
    #[arg(long = "arch", value_name = "NAME", value_delimiter = ',')]
    #[arg(default_value = "x86_64,aarch64", conflicts_with = "binaries")]
    architectures: Vec<Arch>,
    /// What to make
    #[arg(long = "format", value_name = "NAME", value_delimiter = ',')]
    #[arg(default_value = "deb,rpm,tar,image,chart")]
    formats: Vec<Format>,
    /// Pack this `hostler` and build none. Repeat it for each architecture
    #[arg(long = "binary", value_name = "FILE")]
    binaries: Vec<PathBuf>,
    /// The version in the files' names and metadata
    #[arg(long, default_value = VERSION, value_parser = version)]
    version: String,
    /// Where to put the files [default: target/dist]
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
}

/// Builds the files, and prints their paths.
pub fn run(flags: &Flags) -> Result<()> {
    let wants = |format| flags.formats.contains(&format);
    let folder = flags.output.clone().unwrap_or_else(|| workspace().join("target/dist"));
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let folder = folder.canonicalize()?;

    // Whatever may lack a tool comes before the long builds.
    let mut files = Vec::new();
    if wants(Format::Chart) {
        files.push(chart::build(&flags.version, &folder)?);
    }
    if flags.formats.iter().any(|&format| format != Format::Chart) {
        files.extend(pack_binaries(flags, &folder)?);
    }
    files.push(write_checksums(&folder)?);
    for file in files {
        println!("{}", file.display());
    }
    Ok(())
}

fn pack_binaries(flags: &Flags, folder: &Path) -> Result<Vec<PathBuf>> {
    let wants = |format| flags.formats.contains(&format);
    let nfpm = if wants(Format::Deb) || wants(Format::Rpm) { Some(Nfpm::find()?) } else { None };
    let licences = licences::list()?;
    let binaries = binaries(flags)?;

    let licences_file = folder.join(licences::FILE);
    fs::write(&licences_file, &licences)?;
    let mut files = vec![licences_file.clone()];
    if nfpm.is_some() || wants(Format::Tar) {
        let native = match binaries.values().find(|binary| binary.arch.is_native()) {
            Some(binary) => binary.path.clone(),
            None => built(&mut cargo("build", "hostler"))?,
        };
        for binary in binaries.values() {
            let contents = Contents { binary: &binary.path, native: &native, licences: &licences };
            if let Some(nfpm) = &nfpm {
                let staged = nfpm.stage(&contents, binary, &flags.version)?;
                if wants(Format::Deb) {
                    files.push(staged.deb(folder)?);
                }
                if wants(Format::Rpm) {
                    files.push(staged.rpm(folder)?);
                }
            }
            if wants(Format::Tar) {
                files.push(tarball::pack(&contents, binary.arch, &flags.version, folder)?);
            }
        }
    }
    if wants(Format::Image) {
        let paths = Vec::from_iter(binaries.into_values().map(|it| (it.arch, it.path)));
        files.push(image::build(&paths, &licences_file, &flags.version, folder)?);
    }
    Ok(files)
}

/// The binaries that were given, or new ones, each checked against the oldest supported systems.
fn binaries(flags: &Flags) -> Result<BTreeMap<Arch, Elf>> {
    let paths = if flags.binaries.is_empty() {
        cross::build(&flags.architectures)?
    } else {
        flags.binaries.clone()
    };
    let mut binaries = BTreeMap::new();
    for path in paths {
        let binary = Elf::read(&path).with_context(|| format!("cannot ship {}", path.display()))?;
        let arch = binary.arch;
        let earlier = binaries.insert(arch, binary);
        ensure!(earlier.is_none(), "two of the binaries are for {}", arch.name());
    }
    Ok(binaries)
}

/// Covers all of Hostler's files in the folder, so that a release can be built in several runs.
fn write_checksums(folder: &Path) -> Result<PathBuf> {
    let mut digests = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with("hostler-") || name.starts_with("hostler_") || name == licences::FILE {
            let mut digest = Sha256::new();
            let read = File::open(entry.path()).and_then(|mut it| io::copy(&mut it, &mut digest));
            read.with_context(|| format!("cannot read {}", entry.path().display()))?;
            digests.insert(name, digest.finalize());
        }
    }
    let lines = digests.iter().map(|(name, digest)| format!("{digest:x}  {name}\n"));
    let file = folder.join(CHECKSUMS);
    fs::write(&file, String::from_iter(lines))?;
    Ok(file)
}

fn version(text: &str) -> Result<String> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || ".+-".contains(it);
    ensure!(
        text.starts_with(|it: char| it.is_ascii_digit()) && text.chars().all(is_allowed),
        "a version is like 1.2.3, 1.2.3-rc.1 or 1.2.3+site1"
    );
    Ok(text.into())
}
