//! Boots the installed systemd with the journal, a user's manager, and nothing else.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use hostler_test_support::workspace;

use crate::checks::{eventually, same};
use crate::guest::Guest;

const SYSTEMD: &str = "/lib/systemd/systemd";
const UNITS: &str = "/lib/systemd/system";

pub const NEEDS: &[(&str, &str)] = &[
    (SYSTEMD, "systemd"),
    ("/usr/sbin/useradd", "passwd"),
    ("/usr/bin/dpkg-shlibdeps", "dpkg-dev"),
];

/// Only these units exist, so udev, sysctl, tmpfiles, mounts and shutdown cannot start by mistake.
const HIDDEN: &[&str] = &[
    "/etc/systemd",
    "/usr/local/lib/systemd",
    UNITS,
    "/lib/systemd/system-generators",
    "/lib/systemd/user-generators",
    "/lib/systemd/user-environment-generators",
];

/// These units are used as the distribution ships them.
const BORROWED: &[&str] =
    &["systemd-journald.service", "systemd-journald.socket", "user.slice", "user@.service"];

const OWN: &[(&str, &str)] = &[
    ("sysinit.target", "[Unit]\nDefaultDependencies=no\nWants=systemd-journald.service\n"),
    ("basic.target", "[Unit]\nRequires=sysinit.target\nAfter=sysinit.target\n"),
    ("multi-user.target", "[Unit]\nRequires=basic.target\nAfter=basic.target\n"),
    // These two do what a user's manager would otherwise need logind and D-Bus for.
    (
        "user-runtime-dir@.service",
        "[Service]\nType=oneshot\nRemainAfterExit=yes\n\
         ExecStart=install -d -m 700 -o %i /run/user/%i\n",
    ),
    ("user@.service.d/runtime.conf", "[Service]\nEnvironment=XDG_RUNTIME_DIR=/run/user/%i\n"),
];

pub fn boot(hostler: &Path) -> Result<Guest> {
    boot_in(Guest::new(hostler)?)
}

pub fn boot_in(guest: Guest) -> Result<Guest> {
    guest.hide(HIDDEN)?;
    for name in BORROWED {
        guest.write(&format!("{UNITS}/{name}"), &read(&Path::new(UNITS).join(name))?)?;
    }
    for (name, text) in OWN {
        guest.write(&format!("{UNITS}/{name}"), text)?;
    }
    // The kernel's log and its audit settings belong to the machine.
    guest.write("/etc/systemd/journald.conf", "[Journal]\nReadKMsg=no\nAudit=\n")?;

    guest.boot(&[SYSTEMD, "--system", "--unit=multi-user.target", "--log-target=journal"])?;
    let running =
        eventually(|| same("systemd", guest.run(&["systemctl", "is-system-running"])?, "running"));
    running.inspect_err(|_| eprintln!("{}", journal(&guest)))?;
    Ok(guest)
}

/// Installs the unit as the comment at its top describes.
pub fn install_unit(guest: &Guest) -> Result<()> {
    let unit = read(&workspace().join("packaging/hostler.service"))?;
    guest.write("/etc/systemd/system/hostler.service", &unit)?;
    simulate(guest, "/usr/local/bin/hostler")
}

/// Gives the unit a simulated node from its next start.
pub fn simulate(guest: &Guest, program: &str) -> Result<()> {
    guest.write(
        "/etc/systemd/system/hostler.service.d/simulate.conf",
        &format!("[Service]\nExecStart=\nExecStart={program} daemon --simulate dgx1-v100\n"),
    )?;
    guest.run(&["systemctl", "daemon-reload"]).map(drop)
}

/// Returns the journal's latest lines, to explain a failure.
pub fn journal(guest: &Guest) -> String {
    let lines = guest.run(&["journalctl", "--lines=60", "--no-hostname"]);
    lines.unwrap_or_else(|error| format!("{error:#}"))
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}
