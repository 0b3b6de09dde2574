//! Eight GPUs for a daemon that is not simulating, so that its NVML worker runs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::programs::output;
use crate::workspace;

pub const GPUS: u32 = 8;

/// The folder that holds the library, the file that it reads, and the node's `/`.
#[derive(Clone, Copy)]
pub struct FakeNvml<'a>(pub &'a Path);

pub fn address(minor: u32) -> String {
    format!("0000:{:02x}:00.0", minor + 1)
}

impl FakeNvml<'_> {
    pub fn compile(self) -> Result<()> {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-O", "-o"]).arg(self.library());
        output(cc.arg(workspace().join("tests/fake-nvml/nvml.c"))).map(drop)
    }

    pub fn plug_in(self) -> Result<()> {
        self.make_nodes(GPUS)?;
        self.lose(None)
    }

    /// Makes the GPUs' driverless nodes, and an empty kernel log. It needs root.
    pub fn make_nodes(self, gpus: u32) -> Result<()> {
        fs::create_dir_all(self.0.join("root/dev"))?;
        fs::write(self.kernel_log(), "")?;
        for minor in 0..gpus {
            let (node, number) = (self.node(minor), makedev(63, minor));
            mknodat(CWD, &node, FileType::CharacterDevice, Mode::empty(), number)?;
            fs::set_permissions(node, Permissions::from_mode(0o666))?;
            let folder = self.0.join("root/proc/driver/nvidia/gpus").join(address(minor));
            fs::create_dir_all(&folder)?;
            let facts = format!("Model: Fake\nGPU UUID: GPU-{minor}\nDevice Minor: {minor}\n");
            fs::write(folder.join("information"), facts)?;
        }
        Ok(())
    }

    /// Makes this the one GPU that has fallen off the bus.
    pub fn lose(self, lost: Option<u32>) -> Result<()> {
        let gpu = |minor| {
            let error = if lost == Some(minor) { "error 15\n" } else { "" };
            let model = self.mig_lines(minor).unwrap_or("memory 16384\n".into());
            let readings = "utilisation 0\ntemperature 30\npower 50000";
            format!("gpu GPU-{minor} {} {minor} Fake\n{model}{readings}\n{error}", address(minor))
        };
        let (draft, (_, file)) = (self.0.join("nvml.new"), self.variable());
        fs::write(&draft, String::from_iter((0..GPUS).map(gpu)))?;
        Ok(fs::rename(draft, file)?)
    }

    /// The daemon's settings.
    pub fn config(self) -> String {
        format!("discovery.root = {:?}\nnvml.library = {:?}\n", self.0.join("root"), self.library())
    }

    /// The environment variable that the daemon needs.
    pub fn variable(self) -> (&'static str, PathBuf) {
        ("FAKE_NVML", self.0.join("nvml"))
    }

    pub fn node(self, minor: u32) -> PathBuf {
        self.0.join(format!("root/dev/nvidia{minor}"))
    }

    pub fn kernel_log(self) -> PathBuf {
        self.0.join("root/dev/kmsg")
    }

    pub fn library(self) -> PathBuf {
        self.0.join("libfake-nvml.so")
    }
}
