//! Reads what a binary needs of a system, and refuses one that Ubuntu 22.04 or RHEL 9 cannot run.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use hostler_test_support::programs::output;

use super::arch::Arch;

/// RHEL 9 has this one, and Ubuntu 22.04 has 2.35.
pub const OLDEST_GLIBC: Version = Version(2, 34);
/// RHEL 9 has the libgcc of GCC 11.
const OLDEST_GCC: Version = Version(11, 0);
const LIBGCC: &str = "libgcc_s.so.1";
const GLIBC: [&str; 8] = [
    "libc.so.6",
    "libm.so.6",
    "libdl.so.2",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
    "ld-linux-x86-64.so.2",
    "ld-linux-aarch64.so.1",
];

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Version(u32, u32);

impl Version {
    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split('.').map(str::parse);
        Some(Self(numbers.next()?.ok()?, numbers.next()?.ok()?))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}.{}", self.0, self.1)
    }
}

pub struct Elf {
    pub path: PathBuf,
    pub arch: Arch,
    /// A build with Zig has its own unwinder, and an ordinary build uses libgcc's.
    pub needs_libgcc: bool,
}

impl Elf {
    pub fn read(path: &Path) -> Result<Self> {
        let (arch, path) = (Arch::of(path)?, path.canonicalize()?);
        let mut readelf = Command::new("readelf");
        readelf.args(["--wide", "--segments", "--dynamic", "--version-info"]);
        let report = output(readelf.arg(&path).env("LC_ALL", "C"))?;
        Self::from_report(path, arch, &report)
    }

    fn from_report(path: PathBuf, arch: Arch, report: &str) -> Result<Self> {
        let lines = || report.lines().map(str::trim);
        let libraries = lines().filter_map(|line| line.split_once("Shared library: ["));
        let libraries = Vec::from_iter(libraries.map(|(_, name)| name.trim_end_matches(']')));
        ensure!(libraries.contains(&GLIBC[0]), "it does not use glibc, so it cannot load NVML");
        for library in &libraries {
            ensure!(GLIBC.contains(library) || *library == LIBGCC, "it needs {library}");
        }

        // The loader refuses a binary for a version that it lacks, even if only weak symbols use it.
        for (_, rest) in lines().filter_map(|line| line.split_once(" Name: ")) {
            let name = rest.split(' ').next().unwrap_or(rest);
            let is_old_enough = |prefix, limit| {
                name.strip_prefix(prefix).and_then(Version::parse).is_some_and(|it| it <= limit)
            };
            ensure!(
                is_old_enough("GLIBC_", OLDEST_GLIBC) || is_old_enough("GCC_", OLDEST_GCC),
                "it needs the symbol version {name}, which RHEL 9 lacks\n  \
                 help: leave out --binary, and it is built for glibc {OLDEST_GLIBC}"
            );
        }

        for segment in lines().filter(|line| line.starts_with("LOAD ")) {
            let alignment = segment.rsplit("0x").next().unwrap_or_default();
            let page = arch.largest_page();
            ensure!(
                u64::from_str_radix(alignment, 16)? >= page,
                "it is not aligned for pages of {} KiB",
                page >> 10
            );
        }
        Ok(Self { path, arch, needs_libgcc: libraries.contains(&LIBGCC) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPORT: &str = "
  LOAD           0x000000 0x0000000000000000 0x0000000000000000 0x3b1f44 0x3b1f44 R E 0x10000
 0x0000000000000001 (NEEDED)             Shared library: [libm.so.6]
 0x0000000000000001 (NEEDED)             Shared library: [libc.so.6]
  0x0010:   Name: GLIBC_2.9  Flags: none  Version: 3
  0x0020:   Name: GLIBC_2.34  Flags: none  Version: 2
";

    fn read(report: &str) -> Result<Elf> {
        Elf::from_report(PathBuf::new(), Arch::Aarch64, report)
    }

    #[test]
    fn binary_for_the_oldest_glibc_is_accepted() {
        assert!(!read(REPORT).unwrap().needs_libgcc);
        assert!(read(&REPORT.replace("libm.so.6", LIBGCC)).unwrap().needs_libgcc);
    }

    #[test]
    fn binary_that_a_supported_system_cannot_load_is_refused() {
        for (good, bad, complaint) in [
            ("GLIBC_2.34", "GLIBC_2.35", "needs the symbol version GLIBC_2.35"),
            ("GLIBC_2.34", "GLIBC_ABI_DT_RELR", "needs the symbol version GLIBC_ABI_DT_RELR"),
            ("GLIBC_2.34", "GCC_12.0.0", "needs the symbol version GCC_12.0.0"),
            ("libm.so.6", "libssl.so.3", "needs libssl.so.3"),
            ("libc.so.6", "libm.so.6", "does not use glibc"),
            ("0x10000", "0x1000", "pages of 64 KiB"),
        ] {
            let error = read(&REPORT.replace(good, bad)).err().expect(bad).to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
