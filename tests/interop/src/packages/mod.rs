//! The files that `cargo xtask dist` has built, as an operator would install and run them.

mod demo;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use hostler_test_support::programs::{output, sibling};
use hostler_test_support::workspace;

use crate::checks::{Checks, same};
use crate::deb::VERSION;
use crate::systemd::package::{self, Format};
use crate::{debian, systemd};
use demo::{MACHINES, Machine};

const NEEDS: &[(&str, &str)] = &[
    ("/usr/bin/rpm", "rpm"),
    ("/usr/bin/cpio", "cpio"),
    ("/usr/bin/qemu-system-x86_64", "qemu-system-x86"),
    ("/usr/bin/qemu-system-aarch64", "qemu-system-arm"),
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The checksums, and what each package holds and needs
    Contents,
    /// Installing, upgrading and removing each format under systemd
    Lifecycle,
    /// The demo in a qemu guest with the C library of Enterprise Linux 9
    Demo,
}

#[derive(clap::Args)]
pub struct Flags {
    /// The folder that `cargo xtask dist` has filled [default: target/dist]
    #[arg(long, value_name = "FOLDER")]
    dist: Option<PathBuf>,
    /// The architectures to test
    #[arg(long = "arch", value_name = "NAME", value_delimiter = ',')]
    #[arg(default_value = "x86_64,aarch64", value_parser = MACHINES.map(|it| it.arch))]
    architectures: Vec<String>,
    /// The parts to run
    #[arg(long = "part", value_name = "NAME", value_delimiter = ',')]
    #[arg(default_value = "contents,lifecycle,demo")]
    parts: Vec<Part>,
}

pub fn run(flags: &Flags) -> Result<()> {
    super::require(&[debian::NEEDS, systemd::NEEDS, NEEDS].concat())?;
    let dist = flags.dist.clone().unwrap_or_else(|| workspace().join("target/dist"));
    ensure!(
        dist.join("SHA256SUMS").exists(),
        "{} holds no release\n  help: cargo xtask dist",
        dist.display()
    );
    let dist = dist.canonicalize()?;
    let wants = |part| flags.parts.contains(&part);

    let mut checks = Checks::default();
    for machine in MACHINES.iter().filter(|it| flags.architectures.iter().any(|a| a == it.arch)) {
        let arch = machine.arch;
        let scratch = tempfile::tempdir()?;
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--strip-components=1", "--file"]);
        output(tar.arg(dist.join(name(Format::Tar, machine, VERSION))).current_dir(&scratch))?;
        let unpacked = scratch.path().join("usr/local");
        let hostler = unpacked.join("bin/hostler");

        if wants(Part::Contents) {
            checks.group(&format!("{arch}: contents"), |checks| {
                contents(&dist, machine, &unpacked, checks)
            });
        }
        if wants(Part::Lifecycle) && arch == std::env::consts::ARCH {
            lifecycles(&dist, machine, &hostler, &mut checks)?;
        }
        if wants(Part::Demo) {
            checks.group(&format!("{arch}: the demo"), |checks| machine.run(&hostler, checks));
        }
    }
    checks.finish()
}

fn name(format: Format, machine: &Machine, version: &str) -> String {
    match format {
        Format::Deb => format!("hostler_{version}_{}.deb", machine.debian),
        Format::Rpm => format!("hostler-{version}-1.{}.rpm", machine.arch),
        Format::Tar => format!("hostler-{version}-{}-linux.tar.gz", machine.arch),
    }
}

/// Compares the packages with the tarball's files, which are in `unpacked`.
fn contents(dist: &Path, machine: &Machine, unpacked: &Path, checks: &mut Checks) -> Result<()> {
    let [deb, rpm, tar] = Format::ALL.map(|format| name(format, machine, VERSION));
    let sh = |script: &str| {
        output(Command::new("sh").args(["-ec", script]).arg(unpacked).current_dir(dist))
    };
    checks.check("every file has its checksum", || {
        let report = sh("LC_ALL=C sha256sum --check --strict SHA256SUMS")?;
        for file in [&deb, &rpm, &tar, "THIRD-PARTY-LICENSES.txt"] {
            ensure!(report.contains(&format!("{file}: OK")), "{file} is not listed");
        }
        Ok(())
    });
    // The paths in the rpm are absolute, and cpio would otherwise write to this machine's own.
    let cpio = "cpio --extract --make-directories --no-absolute-filenames";
    for (format, unpack) in [
        ("deb", format!("dpkg-deb --extract {deb} \"$root\"")),
        ("rpm", format!("rpm2cpio {rpm} | (cd \"$root\" && {cpio})")),
    ] {
        checks.check(&format!("the {format} has the tarball's binary, manual and licences"), || {
            sh(&format!(
                "root=$(mktemp --directory \"$0/../XXXXXX\"); {unpack}
                for path in bin share/doc/hostler share/man; do diff -r \"$0/$path\" \"$root/usr/$path\" >&2; done
                cmp THIRD-PARTY-LICENSES.txt \"$0/share/doc/hostler/THIRD-PARTY-LICENSES.txt\" >&2"
            ))
            .map(drop)
        });
    }
    checks.check("the packages name their architecture, and need glibc 2.34", || {
        let field = |name| anyhow::Ok(sh(&format!("dpkg-deb --field {deb} {name}"))?);
        same("architecture", field("Architecture")?.trim(), machine.debian)?;
        ensure!(field("Depends")?.contains("libc6 (>= 2.34)"), "the deb needs no glibc");
        let query =
            |what| sh(&format!("rpm --dbpath \"$0/../rpm\" --query {what} --package {rpm}"));
        same("architecture", query("--queryformat %{ARCH}")?, machine.arch)?;
        ensure!(query("--requires")?.contains("(GLIBC_2.34)"), "the rpm needs no glibc");
        Ok(())
    });
    Ok(())
}

/// Each file is upgraded to a later version with the same binary.
fn lifecycles(dist: &Path, machine: &Machine, hostler: &Path, checks: &mut Checks) -> Result<()> {
    let (later, version) = (tempfile::tempdir()?, format!("{VERSION}+1"));
    let mut xtask = Command::new(sibling("xtask")?);
    xtask.args(["dist", "--format=deb,rpm,tar", "--version", &version, "--binary"]).arg(hostler);
    output(xtask.arg("--output").arg(later.path()))?;
    for format in Format::ALL {
        let first = dist.join(name(format, machine, VERSION));
        let next = later.path().join(name(format, machine, &version));
        checks.group(&name(format, machine, VERSION), |checks| {
            package::lifecycle(format, &first, &next, checks)
        });
    }
    Ok(())
}
