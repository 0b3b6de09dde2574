//! The image's lower layer: the few packages of Debian's that the daemon needs, only unpacked.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hostler_test_support::programs::output;
use hostler_test_support::workspace;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const SOURCES: [&str; 2] = [
    "http://deb.debian.org/debian trixie main",
    "http://deb.debian.org/debian-security trixie-security main",
];
const PACKAGES: [&str; 8] = [
    // The links at the top of the tree, os-release, and the licences that other packages refer to.
    "base-files",
    // For the daemon, and for the vendors' libraries and programs, which come from the node.
    "libc6",
    "libgcc-s1",
    "libstdc++6",
    // For webhooks and registries.
    "curl",
    "ca-certificates",
    // For site rules that go by the local time.
    "tzdata",
    // For scripts and `kubectl exec`.
    "busybox-static",
];
/// Busybox's shell finds every applet by itself. These are also started without a shell.
const APPLETS: [&str; 6] = ["cat", "env", "ls", "sh", "tar", "true"];
/// Each package's licence is in `usr/share/doc`, which stays.
const UNUSED: [&str; 4] = ["info", "lintian", "locale", "man"];

/// Fills `root` with the current packages for an architecture, such as `arm64`.
pub fn unpack(arch: &str, root: &Path) -> Result<()> {
    let downloads = tempfile::tempdir()?;
    // Scanners of vulnerabilities look here in an image without dpkg.
    let records = root.join("var/lib/dpkg/status.d");
    fs::create_dir_all(&records)?;
    for package in download(arch, downloads.path())? {
        let control = output(Command::new("dpkg-deb").arg("--field").arg(&package))?;
        let name = control.lines().find_map(|line| line.strip_prefix("Package: "));
        let name = name.with_context(|| format!("{} has no name", package.display()))?;
        // It serves only the packages' scripts, which are not run.
        if name != "debconf" {
            output(Command::new("dpkg-deb").arg("--extract").arg(&package).arg(root))?;
            fs::write(records.join(name), &control)?;
        }
    }
    for folder in UNUSED.map(|name| root.join("usr/share").join(name)) {
        if folder.exists() {
            fs::remove_dir_all(folder)?;
        }
    }
    configure(root)
}

/// Makes the files that the packages' scripts would.
fn configure(root: &Path) -> Result<()> {
    let mut bundle = String::new();
    for file in files_in(&root.join("usr/share/ca-certificates/mozilla"), "crt")? {
        bundle.extend([fs::read_to_string(file)?.trim_end(), "\n"]);
    }
    fs::write(root.join("etc/ssl/certs/ca-certificates.crt"), bundle)?;
    fs::write(root.join("etc/passwd"), "root:x:0:0:root:/root:/bin/sh\n")?;
    fs::write(root.join("etc/group"), "root:x:0:\n")?;
    symlink("/usr/share/zoneinfo/Etc/UTC", root.join("etc/localtime"))?;
    APPLETS.iter().try_for_each(|name| Ok(symlink("busybox", root.join("usr/bin").join(name))?))
}

/// Runs apt with its own sources and lists, as if nothing were installed, and returns the files.
fn download(arch: &str, folder: &Path) -> Result<Vec<PathBuf>> {
    ensure!(fs::exists(KEYRING)?, "cannot find {KEYRING}; install debian-archive-keyring");
    let state = workspace().join("target/image").join(arch);
    fs::create_dir_all(state.join("lists/partial"))?;
    fs::create_dir(folder.join("partial"))?;
    let sources = SOURCES.map(|source| format!("deb [signed-by={KEYRING}] {source}\n"));
    fs::write(state.join("sources.list"), sources.concat())?;
    let state = state.display();
    let options = [
        format!("APT::Architecture={arch}"),
        format!("APT::Architectures={arch}"),
        format!("Dir::Etc::SourceList={state}/sources.list"),
        "Dir::Etc::SourceParts=-".into(),
        format!("Dir::State={state}"),
        "Dir::State::Status=/dev/null".into(),
        format!("Dir::Cache={state}"),
        format!("Dir::Cache::Archives={}", folder.display()),
        "Acquire::Languages=none".into(),
        // The lock is beside the status file.
        "Debug::NoLocking=true".into(),
    ];
    let apt = |arguments: &[&str]| {
        let options = options.iter().flat_map(|option| ["--option", option]);
        output(Command::new("apt-get").args(options).args(arguments))
    };
    apt(&["update", "--error-on=any"])?;
    let install = ["install", "--yes", "--download-only", "--no-install-recommends"];
    apt(&[&install[..], &PACKAGES].concat())?;
    files_in(folder, "deb")
}

fn files_in(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        files.push(entry?.path());
    }
    files.retain(|file| file.extension().is_some_and(|it| it == extension));
    files.sort();
    ensure!(!files.is_empty(), "{} has no .{extension} file", folder.display());
    Ok(files)
}
