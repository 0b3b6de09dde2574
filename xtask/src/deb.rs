//! Packs a binary for Debian, with its unit, configuration, manual, examples and completions.

mod manual;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use hostler_test_support::programs::{output, release};
use hostler_test_support::workspace;

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/hostler"),
    ("fish", "usr/share/fish/vendor_completions.d/hostler.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_hostler"),
];
const DROP_IN: &str = "user@.service.d/hostler.conf";
const CONFIG: &str = "etc/hostler/hostler.toml";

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
    let source = |path: &str| workspace().join(path);
    let read = |path: &str| fs::read_to_string(source(path)).with_context(|| format!("no {path}"));
    let put = |path: &str, mode: u32, content: &[u8]| {
        let file = root.join(path);
        fs::create_dir_all(file.parent().unwrap_or(&root))?;
        fs::write(&file, content)?;
        fs::set_permissions(file, Permissions::from_mode(mode))
    };

    put("usr/bin/hostler", 0o755, &fs::read(binary)?)?;
    let unit = read("packaging/hostler.service")?.replace("/usr/local/bin/", "/usr/bin/");
    let unit = &unit[unit.find("[Unit]").context("the unit has no [Unit]")?..];
    put("usr/lib/systemd/system/hostler.service", 0o644, unit.as_bytes())?;
    put(
        &format!("usr/lib/systemd/system/{DROP_IN}"),
        0o644,
        &fs::read(source("packaging").join(DROP_IN))?,
    )?;
    put(CONFIG, 0o644, read("packaging/hostler.toml")?.as_bytes())?;
    fs::create_dir(root.join("etc/hostler/conf.d"))?;
    fs::create_dir(root.join("etc/hostler/plugins"))?;
    for (shell, path) in COMPLETIONS {
        put(path, 0o644, output(Command::new(binary).args(["completions", shell]))?.as_bytes())?;
    }
    let pages = root.join("usr/share/man/man1");
    fs::create_dir_all(&pages)?;
    output(Command::new(binary).arg("man").arg(&pages))?;
    output(Command::new("gzip").args(["--best", "--no-name", "--recursive"]).arg(pages))?;
    put("usr/share/doc/hostler/copyright", 0o644, read("LICENSE")?.as_bytes())?;
    manual::copy(workspace(), &root.join("usr/share/doc/hostler"))?;

    // dpkg-shlibdeps requires a source package's control file, but reads nothing from it.
    put("../debian/control", 0o644, b"")?;
    let mut libraries = Command::new("dpkg-shlibdeps");
    let libraries = output(libraries.arg("-O").arg(binary).current_dir(&scratch))?;
    let size = output(Command::new("du").args(["-sk", "."]).current_dir(&root))?;
    let control = read("packaging/debian/control")?
        .replace("@VERSION@", version)
        .replace("@ARCHITECTURE@", architecture()?.trim())
        .replace("@SIZE@", size.trim_end_matches(['\t', '.', '\n']))
        .replace("@DEPENDS@", libraries.trim().trim_start_matches("shlibs:Depends="));
    put("DEBIAN/control", 0o644, control.as_bytes())?;
    put("DEBIAN/conffiles", 0o644, format!("/{CONFIG}\n").as_bytes())?;
    for script in ["postinst", "prerm", "postrm"] {
        let text = read(&format!("packaging/debian/{script}"))?;
        put(&format!("DEBIAN/{script}"), 0o755, text.as_bytes())?;
    }
    // The modes must not depend on the umask.
    output(Command::new("chmod").args(["--recursive", "a+rX,go-w"]).arg(&root))?;

    let file = folder.join(format!("hostler_{version}_{}.deb", architecture()?.trim()));
    let mut build = Command::new("dpkg-deb");
    output(build.args(["--root-owner-group", "-Zzstd", "--build"]).arg(root).arg(&file))?;
    Ok(file)
}

fn architecture() -> Result<String> {
    output(Command::new("dpkg").arg("--print-architecture"))
}
