//! The guest's disk: a small Debian with Hostler's package installed. Every kernel boots the same.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use hostler_test_support::programs::output;
use hostler_test_support::workspace;
use sha2::{Digest, Sha256};

use crate::deb;
use crate::debian;

const PACKAGES: &str = "systemd-sysv,udev,dbus,libpam-systemd,polkitd,login,passwd,kmod,iproute2,\
                        pciutils,ibverbs-utils,ibverbs-providers,sqlite3";

/// The folder of the files that go into the guest.
pub fn setup() -> PathBuf {
    workspace().join("tests/interop/src/vm/setup")
}

/// Returns a raw image in `folder`. It also holds the `released` package, which is not installed.
pub fn build(hostler: &Path, released: Option<&Path>, folder: &Path) -> Result<PathBuf> {
    let root = folder.join("root");
    output(Command::new("cp").arg("--archive").arg(base()?).arg(&root))?;
    output(Command::new("cp").arg("--recursive").arg(setup()).arg(root.join("setup")))?;
    let mut compile = Command::new("cc");
    output(
        compile.args(["vfio-register.c", "-o", "vfio-register"]).current_dir(root.join("setup")),
    )?;
    fs::rename(deb::pack(hostler, deb::VERSION, &root)?, root.join("setup/hostler.deb"))?;
    if let Some(package) = released {
        fs::copy(package, root.join("setup/released.deb"))?;
    }
    let mut install = contained();
    install.arg("--root").arg(&root).args(["--mount-proc", "/bin/sh", "/setup/install.sh"]);
    output(install.env_clear().env("PATH", "/usr/sbin:/usr/bin"))?;

    let image = folder.join("disk.raw");
    let mut format = Command::new("/sbin/mke2fs");
    format.args(["-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d"]).arg(&root);
    output(format.arg(&image).arg("2G"))?;
    fs::remove_dir_all(root)?;
    Ok(image)
}

/// Debian without Hostler, which is kept under `target/`. It is this machine's own release, so that
/// it has the C library that the binary was linked against.
fn base() -> Result<PathBuf> {
    let (release, archive) = debian::own_source()?;
    let digest = Sha256::digest(PACKAGES);
    let home = workspace().join("target/vm");
    let folder = home.join(format!("{release}-{digest:.8x}"));
    if !folder.exists() {
        eprintln!("installing Debian {release} for the guest");
        fs::create_dir_all(&home)?;
        let scratch = tempfile::tempdir_in(&home)?;
        let root = scratch.path().join("root");
        let mut bootstrap = contained();
        bootstrap.args(["mmdebstrap", "--quiet", "--mode=root", "--variant=essential"]);
        bootstrap.args(["--dpkgopt=force-unsafe-io", "--include", PACKAGES, &release]);
        output(bootstrap.arg(&root).arg(archive)).context("cannot install the guest's Debian")?;
        fs::rename(root, &folder)?;
    }
    Ok(folder)
}

/// Runs a command whose mounts and processes end with it.
fn contained() -> Command {
    let mut unshare = Command::new("/usr/bin/unshare");
    unshare.args(["--mount", "--pid", "--kill-child"]);
    unshare
}
