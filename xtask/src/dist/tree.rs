//! Lays out the files that every package and tarball installs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use hostler_test_support::programs::output;
use hostler_test_support::workspace;

use super::{licences, manual};

pub const CONFIG: &str = "etc/hostler/hostler.toml";
const DROP_IN: &str = "user@.service.d/hostler.conf";

pub struct Contents<'a> {
    pub binary: &'a Path,
    /// A `hostler` that runs on this machine, which writes the man pages and the completions.
    pub native: &'a Path,
    pub licences: &'a str,
}

impl Contents<'_> {
    /// Writes the configuration below `root/etc`, and all else below `prefix`, which is `usr` or
    /// `usr/local`.
    pub fn write(&self, root: &Path, prefix: &str) -> Result<()> {
        let top = root.join(prefix);
        let program = fs::read(self.binary);
        let program = program.with_context(|| format!("cannot read {}", self.binary.display()))?;
        put(&top.join("bin/hostler"), 0o755, program)?;

        let units = top.join("lib/systemd/system");
        let unit = source("packaging/hostler.service")?;
        let unit = unit.replace("/usr/local/bin/", &format!("/{prefix}/bin/"));
        let unit = &unit[unit.find("[Unit]").context("the unit has no [Unit]")?..];
        put(&units.join("hostler.service"), 0o644, unit)?;
        put(&units.join(DROP_IN), 0o644, source(&format!("packaging/{DROP_IN}"))?)?;

        let config = source("packaging/hostler.toml")?;
        put(
            &root.join(CONFIG),
            0o644,
            config.replace("/usr/share/", &format!("/{prefix}/share/")),
        )?;
        fs::create_dir(root.join("etc/hostler/conf.d"))?;
        fs::create_dir(root.join("etc/hostler/plugins"))?;

        // Debian's zsh looks in `site-functions` only below /usr/local.
        let zsh = if prefix == "usr" { "vendor-completions" } else { "site-functions" };
        for (shell, path) in [
            ("bash", "bash-completion/completions/hostler"),
            ("fish", "fish/vendor_completions.d/hostler.fish"),
            ("zsh", &format!("zsh/{zsh}/_hostler")),
        ] {
            let script = output(Command::new(self.native).args(["completions", shell]))?;
            put(&top.join("share").join(path), 0o644, script)?;
        }
        let pages = top.join("share/man/man1");
        fs::create_dir_all(&pages)?;
        output(Command::new(self.native).arg("man").arg(&pages))?;
        output(Command::new("gzip").args(["--best", "--no-name", "--recursive"]).arg(pages))?;

        let documents = top.join("share/doc/hostler");
        put(&documents.join("copyright"), 0o644, source("LICENSE")?)?;
        put(&documents.join(licences::FILE), 0o644, self.licences)?;
        manual::copy(workspace(), &documents)?;
        // The modes must not depend on the umask.
        output(Command::new("chmod").args(["--recursive", "a+rX,go-w"]).arg(root)).map(drop)
    }
}

/// Reads a file of the checkout.
pub fn source(path: &str) -> Result<String> {
    fs::read_to_string(workspace().join(path)).with_context(|| format!("cannot read {path}"))
}

pub fn put(file: &Path, mode: u32, content: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all(file.parent().context("the file has no folder")?)?;
    fs::write(file, content)?;
    Ok(fs::set_permissions(file, Permissions::from_mode(mode))?)
}
