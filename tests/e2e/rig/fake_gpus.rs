//! Hardware for a daemon that is not simulating: a fake NVML library, and a folder for `/`.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Rig, make_node, mount, shared_library};

pub struct FakeGpu {
    pub uuid: String,
    pub bus: u8,
    pub minor: u32,
    /// More lines for the fake library.
    pub extra: String,
}

/// Its id is `GPU-<name>`.
pub fn gpu(name: &str, bus: u8, minor: u32) -> FakeGpu {
    FakeGpu { uuid: format!("GPU-{name}"), bus, minor, extra: String::new() }
}

impl FakeGpu {
    pub fn with(self, lines: &str) -> Self {
        Self { extra: lines.into(), ..self }
    }
}

/// For a GPU whose driver cannot say which processes compute on it.
pub const UNLISTED: &str = "gpu-fail nvmlDeviceGetComputeRunningProcesses_v2 3\n\
                            gpu-fail nvmlDeviceGetComputeRunningProcesses_v3 3";

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| shared_library("fake-nvml", "nvml.c"));

impl Rig {
    /// Gives the daemon the fake library, on a machine that has no device nodes yet.
    pub fn use_fake_nvml(&mut self) -> &mut Self {
        fs::create_dir_all(self.path("root/dev")).unwrap();
        self.flags.clear();
        self.configure(&format!("nvml.library = {:?}\ndiscovery.root = 'root'", *LIBRARY))
    }

    /// `/dev/nvidia<minor>` of that machine.
    pub fn nvidia(&self, minor: u32) -> PathBuf {
        self.path(&format!("root/dev/nvidia{minor}"))
    }

    /// Makes a driverless node for each GPU that has none, and tells the library and `/proc`.
    pub fn plug_in(&mut self, gpus: &[FakeGpu]) -> &mut Self {
        for gpu in gpus.iter().filter(|gpu| !self.nvidia(gpu.minor).exists()) {
            make_node(&self.nvidia(gpu.minor), 63, gpu.minor);
        }
        let mut lines = String::new();
        for FakeGpu { uuid, bus, minor, extra } in gpus {
            let pci = format!("0000:{bus:02x}:00.0");
            let folder = self.path("root/proc/driver/nvidia/gpus").join(&pci);
            fs::create_dir_all(&folder).unwrap();
            let information =
                format!("Model: \t Fake\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\n");
            fs::write(folder.join("information"), information).unwrap();
            lines += &format!("gpu {uuid} {pci} {minor} Fake\n{extra}\n");
        }
        self.tell_nvml(&lines)
    }

    /// Replaces the fake library's file.
    pub fn tell_nvml(&mut self, lines: &str) -> &mut Self {
        fs::write(self.path("fake-nvml.new"), lines).unwrap();
        fs::rename(self.path("fake-nvml.new"), self.path("fake-nvml")).unwrap();
        self
    }

    /// Makes `/dev/nvidia0` a node that can really be held open: a terminal of a private devpts.
    /// It exists for as long as the returned file is open.
    pub fn make_openable_node(&self) -> File {
        // The kernel knows terminals by number alone, so stay clear of real ones and other tests'.
        static NEXT: AtomicU32 = AtomicU32::new(300);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let pts = self.path("root/dev/pts");
        fs::create_dir(&pts).unwrap();
        mount("devpts", &pts, c"newinstance,ptmxmode=0666,mode=0666");
        let open = |_| File::options().read(true).write(true).open(pts.join("ptmx")).unwrap();
        let master = Vec::from_iter((0..=number).map(open)).pop().unwrap();
        // SAFETY: it takes a descriptor, which is open.
        assert_eq!(unsafe { libc::unlockpt(master.as_raw_fd()) }, 0);
        symlink(format!("pts/{number}"), self.nvidia(0)).unwrap();
        master
    }
}
