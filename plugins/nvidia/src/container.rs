//! The parts of the driver that a container needs to compute, and to encode and decode video.
//!
//! They must be of the kernel module's version, so no image can bring them.

use hostler_sdk::discovery::FileKind::{Firmware, Library, Program};
use hostler_sdk::discovery::{DriverFile, Mount};
use hostler_sdk::{Attributes, Device};

const LIBRARIES: [&str; 10] = [
    "libnvidia-ptxjitcompiler.so.1",
    "libnvidia-nvvm.so.4",
    "libnvidia-nvvm70.so.4",
    "libnvidia-allocator.so.1",
    "libnvidia-opencl.so.1",
    "libnvidia-cfg.so.1",
    "libnvidia-nscq.so.2",
    "libcudadebugger.so.1",
    "libnvidia-encode.so.1",
    "libnvcuvid.so.1",
];

/// The driver's other libraries load these by a name that ends in its version.
const VERSIONED: [&str; 6] =
    ["gpucomp", "compiler", "fatbinaryloader", "tileiras", "pkcs11", "pkcs11-openssl3"];

const PROGRAMS: [&str; 4] =
    ["nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"];

pub fn driver_files(device: &Device) -> Vec<DriverFile> {
    // Many programs open the first and the last by the name without a number.
    let mut files = vec![
        DriverFile::new(Library, "libcuda.so.1").alias("libcuda.so").required(),
        DriverFile::new(Library, "libnvidia-ml.so.1").required(),
        DriverFile::new(Library, "libnvidia-opticalflow.so.1").alias("libnvidia-opticalflow.so"),
    ];
    files.extend(LIBRARIES.map(|name| DriverFile::new(Library, name)));
    files.extend(PROGRAMS.map(|name| DriverFile::new(Program, name)));
    let is_version = |text: &&str| text.split('.').all(|part| part.parse::<u32>().is_ok());
    if let Some(version) = device.attributes.text("driver-version").filter(is_version) {
        let library = |name| DriverFile::new(Library, format!("libnvidia-{name}.so.{version}"));
        files.extend(VERSIONED.map(library));
        files.push(DriverFile::new(Firmware, format!("nvidia/{version}")));
    }
    files
}

/// By which the libraries reach the driver's services, where those run.
pub fn sockets() -> Vec<Mount> {
    let socket = |service| {
        let path = format!("/run/nvidia-{service}/socket");
        Mount { host_path: path.clone(), container_path: path, read_only: true, required: false }
    };
    ["persistenced", "fabricmanager"].map(socket).into()
}
