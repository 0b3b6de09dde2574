//! The architectures of a release, and their names in each tool.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Arch {
    #[value(name = "x86_64", alias = "amd64")]
    X86_64,
    #[value(alias = "arm64")]
    Aarch64,
}

impl Arch {
    /// Reads it from a program's ELF header.
    pub fn of(program: &Path) -> Result<Self> {
        let mut header = Vec::new();
        let read = File::open(program).and_then(|file| file.take(20).read_to_end(&mut header));
        read.with_context(|| format!("cannot read {}", program.display()))?;
        // Both are 64-bit and little-endian, and `e_machine` is at offset 18.
        match header.strip_prefix(b"\x7fELF\x02\x01").and_then(|rest| rest.get(12..)) {
            Some([62, 0]) => Ok(Self::X86_64),
            Some([183, 0]) => Ok(Self::Aarch64),
            _ => bail!("{} is not a program for x86_64 or aarch64", program.display()),
        }
    }

    /// As `uname -m` and rpm have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    pub fn debian(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Aarch64 => "arm64",
        }
    }

    pub fn rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.name())
    }

    /// In bytes. Kernels for Grace have pages of 64 KiB.
    pub fn largest_page(self) -> u64 {
        match self {
            Self::X86_64 => 4 << 10,
            Self::Aarch64 => 64 << 10,
        }
    }

    pub fn is_native(self) -> bool {
        self.name() == std::env::consts::ARCH
    }
}
