//! Makes the `.deb` and the `.rpm` with nfpm, as `packaging/nfpm.yaml` describes them.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use hostler_test_support::programs::output;
use hostler_test_support::workspace;
use tempfile::TempDir;

use super::elf::{Elf, OLDEST_GLIBC};
use super::tree::Contents;

const VERSION: &str = "2.47.0";

pub struct Nfpm {
    program: PathBuf,
}

impl Nfpm {
    /// It is built only once.
    pub fn find() -> Result<Self> {
        let folder = workspace().join(format!("target/tools/nfpm-{VERSION}"));
        let program = folder.join("nfpm");
        if !program.exists() {
            eprintln!("building nfpm {VERSION}");
            let module = format!("github.com/goreleaser/nfpm/v2/cmd/nfpm@v{VERSION}");
            output(Command::new("go").args(["install", &module]).env("GOBIN", &folder))
                .context("cannot build nfpm, which needs Go 1.26.4 or later")?;
        }
        Ok(Self { program })
    }

    pub fn stage<'a>(
        &'a self,
        contents: &Contents,
        binary: &'a Elf,
        version: &str,
    ) -> Result<Staged<'a>> {
        let scratch = tempfile::tempdir()?;
        contents.write(&scratch.path().join("root"), "usr")?;
        symlink(workspace().join("packaging"), scratch.path().join("packaging"))?;
        Ok(Staged { nfpm: self, binary, version: version.into(), scratch })
    }
}

/// The files for one architecture, from which both packages can be made.
pub struct Staged<'a> {
    nfpm: &'a Nfpm,
    binary: &'a Elf,
    version: String,
    scratch: TempDir,
}

impl Staged<'_> {
    pub fn deb(&self, folder: &Path) -> Result<PathBuf> {
        let file =
            folder.join(format!("hostler_{}_{}.deb", self.version, self.binary.arch.debian()));
        self.pack(&file, &format!("libc6 (>= {OLDEST_GLIBC})"), "libgcc-s1")?;
        Ok(file)
    }

    pub fn rpm(&self, folder: &Path) -> Result<PathBuf> {
        let file =
            folder.join(format!("hostler-{}-1.{}.rpm", self.version, self.binary.arch.name()));
        let glibc = format!("libc.so.6(GLIBC_{OLDEST_GLIBC})(64bit)");
        self.pack(&file, &glibc, "libgcc_s.so.1()(64bit)")?;
        Ok(file)
    }

    /// nfpm takes the format from the file's name.
    fn pack(&self, file: &Path, glibc: &str, libgcc: &str) -> Result<()> {
        let mut nfpm = Command::new(&self.nfpm.program);
        nfpm.args(["package", "--config", "packaging/nfpm.yaml", "--target"]).arg(file);
        nfpm.envs([
            ("ARCH", self.binary.arch.debian()),
            // With `~`, a pre-release sorts before its release in both formats.
            ("VERSION", &self.version.replace('-', "~")),
            ("GLIBC", glibc),
            ("LIBGCC", if self.binary.needs_libgcc { libgcc } else { "" }),
        ]);
        output(nfpm.current_dir(&self.scratch)).map(drop)
    }
}
