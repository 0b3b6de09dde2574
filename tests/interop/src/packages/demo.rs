//! Runs the demo in a qemu guest that has only a kernel, busybox and the glibc of Enterprise Linux 9.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hostler_test_support::programs::output;
use hostler_test_support::workspace;

use crate::checks::Checks;
use crate::debian;

/// With `-icount`, the guest's clock counts instructions, so that a slow or busy machine cannot make
/// a plugin miss its time limit.
const QEMU: &str = "-accel tcg -smp 1 -icount shift=0 -m 2048 -nodefaults -nic none -display none \
                    -no-reboot -serial file:console";
const TIME_LIMIT: &str = "30m";

pub struct Machine {
    pub arch: &'static str,
    pub debian: &'static str,
    /// The name of its platform at conda-forge.
    conda: &'static str,
    /// A metapackage of Debian's.
    kernel: &'static str,
    page_kib: u32,
    qemu: &'static str,
    console: &'static str,
}

pub const MACHINES: [Machine; 2] = [
    Machine {
        arch: "x86_64",
        debian: "amd64",
        conda: "linux-64",
        kernel: "linux-image-amd64",
        page_kib: 4,
        // The oldest CPU that RHEL 9 supports.
        qemu: "-machine q35 -cpu Nehalem",
        console: "ttyS0",
    },
    Machine {
        arch: "aarch64",
        debian: "arm64",
        conda: "linux-aarch64",
        // Grace runs with pages of 64 KiB, and these are the largest that Debian has a kernel for.
        kernel: "linux-image-arm64-16k",
        page_kib: 16,
        qemu: "-machine virt -cpu neoverse-n1",
        console: "ttyAMA0",
    },
];

impl Machine {
    pub fn run(&self, hostler: &Path, checks: &mut Checks) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let initramfs = self.initramfs(hostler, scratch.path())?;
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "TERM", "timeout", TIME_LIMIT]);
        qemu.arg(format!("qemu-system-{}", self.arch));
        qemu.args(QEMU.split_whitespace()).args(self.qemu.split(' '));
        qemu.arg("-kernel").arg(self.kernel_image()?).arg("-initrd").arg(initramfs);
        qemu.args(["-append", &format!("console={} quiet panic=-1 mitigations=off", self.console)]);
        let ran = qemu.current_dir(&scratch).output().context("cannot run qemu")?;
        let console = [fs::read(scratch.path().join("console")).unwrap_or_default(), ran.stderr];
        let console = String::from_utf8_lossy(&console.concat()).replace('\r', "");

        // Runs of spaces only align columns.
        let words = Vec::from_iter(console.split_whitespace()).join(" ");
        let shows = |texts: &[&str]| {
            texts.iter().try_for_each(|text| {
                ensure!(words.contains(text), "the console lacks {text:?}");
                Ok(())
            })
        };
        let (failed, page) = (checks.failed(), self.page_kib);
        checks.check(&format!("the guest has glibc 2.34, and pages of {page} KiB"), || {
            shows(&["release version 2.34", &format!("KernelPageSize: {page} kB")])
        });
        checks.check("the kernel keeps a job to its GPUs", || {
            shows(&["Leases here are confined", "denied by the kernel"])
        });
        checks.check("the demo runs to its end", || {
            shows(&["19 succeeded and 1 failed", "been removed", "the demo exited with 0"])
        });
        if checks.failed() > failed {
            checks.print(&console);
        }
        Ok(())
    }

    fn kernel_image(&self) -> Result<PathBuf> {
        let package = |name: &str| format!("{name}:{}/trixie", self.debian);
        let name = debian::first_dependency(&package(self.kernel))?;
        let release = name.trim_start_matches("linux-image-");
        Ok(debian::unpack(&package(&name))?.join(format!("boot/vmlinuz-{release}")))
    }

    fn initramfs(&self, hostler: &Path, folder: &Path) -> Result<PathBuf> {
        let root = folder.join("root");
        fs::create_dir_all(root.join("bin"))?;
        fs::create_dir_all(root.join("lib64"))?;
        symlink("lib64", root.join("lib"))?;
        let libraries = self.glibc()?;
        for entry in fs::read_dir(&libraries)? {
            let name = entry?.file_name();
            // The others are for the linker.
            if name.to_string_lossy().contains(".so.") && libraries.join(&name).is_file() {
                fs::copy(libraries.join(&name), root.join("lib64").join(name))?;
            }
        }
        let busybox = debian::unpack(&format!("busybox-static:{}/bookworm", self.debian))?;
        fs::copy(busybox.join("bin/busybox"), root.join("bin/busybox"))?;
        fs::copy(hostler, root.join("bin/hostler"))?;
        fs::copy(workspace().join("tests/interop/src/packages/init"), root.join("init"))?;

        let initramfs = folder.join("initramfs.cpio");
        let mut pack = Command::new("sh");
        pack.args(["-c", "find . | cpio --create --format=newc"]).current_dir(root);
        output(pack.stdout(File::create(&initramfs)?))?;
        Ok(initramfs)
    }

    /// conda-forge's sysroot is that distribution's own build of glibc. It is downloaded only once.
    fn glibc(&self) -> Result<PathBuf> {
        let package = format!("sysroot_{}=2.34", self.conda);
        let prefix = workspace().join(format!("target/conda/sysroot-{}", self.arch));
        let folder = prefix.join(format!("{}-conda-linux-gnu/sysroot/lib64", self.arch));
        if !folder.exists() {
            eprintln!("fetching {package}");
            let create = ["create", "--yes", "--override-channels", "--channel=conda-forge"];
            output(
                Command::new("micromamba").args(create).arg(package).arg("--prefix").arg(prefix),
            )?;
        }
        Ok(folder)
    }
}
