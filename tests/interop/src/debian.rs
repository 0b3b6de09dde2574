//! Debian's programs for a guest. They are unpacked and never installed, so no service starts.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use hostler_test_support::programs::output;
use hostler_test_support::workspace;

use super::guest::Guest;

pub const NEEDS: &[(&str, &str)] =
    &[("/usr/bin/apt-get", "apt"), (KEYRING, "debian-archive-keyring"), ("/usr/bin/tar", "tar")];
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const RELEASES: [&str; 2] = ["bookworm", "trixie"];

/// The folder of a package like `containerd/trixie` or `busybox:arm64/trixie`, without its
/// dependencies. It is kept under `target/`, and fetched only once.
pub fn unpack(package: &str) -> Result<PathBuf> {
    let home = workspace().join("target/debian");
    let folder = home.join(package.replace(['/', ':'], "-"));
    if folder.exists() {
        return Ok(folder);
    }
    eprintln!("fetching {package}");
    let arch = package.split_once(':').and_then(|(_, rest)| rest.split('/').next());
    let state = home.join(arch.map_or("apt".into(), |arch| format!("apt-{arch}")));
    fs::create_dir_all(state.join("lists/partial"))?;
    let scratch = tempfile::tempdir_in(&home)?;
    // An older release is used only when it is named, so that its removal from the archive breaks
    // nothing else.
    let named = package.split_once('/').map(|(_, release)| release);
    let releases = BTreeSet::from_iter(RELEASES.into_iter().chain(named));
    let options = ["APT::Architecture", "APT::Architectures"]
        .map(|option| arch.map(|arch| format!("--option={option}={arch}")));
    let options = Vec::from_iter(options.iter().flatten().map(String::as_str));
    let apt =
        |folder: &Path, words: &[&str]| apt(&state, &releases, folder, &[&options, words].concat());
    let download = || apt(scratch.path(), &["download", package]);
    // The lists may be missing, or name a version that the archive has dropped.
    download().or_else(|_| apt(&home, &["update"]).and_then(|()| download()))?;
    let file = fs::read_dir(&scratch)?.next().context("apt-get fetched nothing")??.path();
    let unpacked = scratch.path().join("root");
    output(Command::new("dpkg-deb").arg("--raw-extract").arg(file).arg(&unpacked))?;
    fs::rename(unpacked, &folder)?;
    Ok(folder)
}

/// The name of the package that a metapackage like `linux-image-amd64/trixie` stands for.
pub fn first_dependency(package: &str) -> Result<String> {
    let control = fs::read_to_string(unpack(package)?.join("DEBIAN/control"))?;
    let depends = control.lines().find_map(|line| line.strip_prefix("Depends: "));
    let name = depends.and_then(|list| list.split([' ', ',']).next());
    Ok(name.with_context(|| format!("{package} depends on nothing"))?.into())
}

/// Runs apt-get with its own sources and lists, so that the machine's stay unchanged.
fn apt(state: &Path, releases: &BTreeSet<&str>, folder: &Path, arguments: &[&str]) -> Result<()> {
    let (_, archive) = own_source()?;
    let source = |release| format!("deb [signed-by={KEYRING}] {archive} {release} main\n");
    fs::write(state.join("sources.list"), String::from_iter(releases.iter().map(source)))?;
    let state = state.display();
    let options = [
        format!("Dir::Etc::SourceList={state}/sources.list"),
        "Dir::Etc::SourceParts=-".into(),
        format!("Dir::State::Lists={state}/lists"),
        format!("Dir::Cache={state}"),
    ];
    let options = options.iter().flat_map(|option| ["--option", option]);
    output(Command::new("apt-get").args(options).args(arguments).current_dir(folder)).map(drop)
}

/// This machine's own release, and the mirror from which it gets that.
pub fn own_source() -> Result<(String, String)> {
    let format = ["indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"];
    let sources = output(Command::new("apt-get").args(format))?;
    let mut sources = sources.lines().filter_map(|line| line.split_once(' '));
    let own = sources.find(|(release, _)| RELEASES.contains(release));
    let (release, mirror) = own.context("apt has no source for Debian's bookworm or trixie")?;
    Ok((release.into(), mirror.into()))
}

pub fn install(guest: &Guest, packages: &[&str]) -> Result<()> {
    show(guest, &packages.iter().copied().map(unpack).collect::<Result<Vec<_>>>()?)
}

/// Shows unpacked packages' programs and libraries in a guest's `/usr`. Call it once for a guest.
/// A program hides the machine's own, and a library does not.
pub fn show(guest: &Guest, folders: &[PathBuf]) -> Result<()> {
    const INSIDE: &str = "/var/lib/debian";
    let merged = format!(
        "mkdir -p {INSIDE} && cd {INSIDE} && \
         for d in bin sbin lib; do mkdir -p usr/$d && ln -s usr/$d $d; done"
    );
    guest.sh(&merged)?;
    for folder in folders {
        guest.copy_folder(folder, INSIDE)?;
    }
    for (folder, layers) in [
        ("/usr/bin", format!("{INSIDE}/usr/bin:/usr/bin")),
        ("/usr/sbin", format!("{INSIDE}/usr/sbin:/usr/sbin")),
        ("/usr/lib", format!("/usr/lib:{INSIDE}/usr/lib")),
    ] {
        let layers = format!("lowerdir={layers}");
        guest.run(&["mount", "-t", "overlay", "-o", &layers, "overlay", folder])?;
    }
    Ok(())
}
