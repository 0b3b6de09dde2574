//! The machine, real or simulated, as the sandbox reaches it.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cap_std::ambient_authority;
use cap_std::fs::{Dir, FileTypeExt, MetadataExt, OpenOptions, OpenOptionsExt};
use hostler_core::DeviceNumber;
use hostler_linux::nvml::{Snapshot, Unavailable};
use rustix::fs::{OFlags, major, minor};

use crate::limits::FILE_BYTES;

/// Makes the stand-in for a claimed node, like `/dev/nvidia3`, and returns its path and number.
pub type StandIn = dyn Fn(&Path) -> io::Result<(PathBuf, Option<DeviceNumber>)> + Send + Sync;

#[derive(Clone)]
pub struct Hardware {
    /// Holds `sys/`, `proc/` and `dev/`, any of which may be missing. It is `/` on a real node.
    pub root: PathBuf,
    /// The latest snapshot. It must return well within a call's deadline, whatever the driver does.
    pub nvml: Arc<dyn Fn() -> Result<Arc<Snapshot>, Unavailable> + Send + Sync>,
    /// Set in a simulation. It is asked only about claims that have passed the grant.
    pub stand_in: Option<Arc<StandIn>>,
}

/// A place under `/sys`, `/proc` or `/dev`, with every link on the way to it followed.
pub(crate) struct Place {
    /// The whole of that tree: links in sysfs cross between its folders.
    tree: Dir,
    within: PathBuf,
    /// As a plugin would name it.
    pub path: String,
}

impl Hardware {
    /// Follows links, but not out of the tree that the path starts in.
    pub(crate) fn locate(&self, path: &str) -> io::Result<Place> {
        let relative = path.trim_start_matches('/');
        let (top, rest) = relative.split_once('/').unwrap_or((relative, "."));
        if !matches!(top, "sys" | "proc" | "dev") {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let tree = Dir::open_ambient_dir(self.root.join(top), ambient_authority())?;
        let within = tree.canonicalize(rest)?;
        let path = match within.to_str().ok_or(io::ErrorKind::InvalidFilename)? {
            "." => format!("/{top}"),
            within => format!("/{top}/{within}"),
        };
        Ok(Place { tree, within, path })
    }
}

impl Place {
    pub fn read(&self) -> io::Result<Vec<u8>> {
        if !self.tree.metadata(&self.within)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed());
        let file = self.tree.open_with(&self.within, &options)?;
        let mut bytes = Vec::new();
        if file.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes)? > FILE_BYTES {
            return Err(too_large());
        }
        Ok(bytes)
    }

    /// Sorted.
    pub fn list(&self) -> io::Result<Vec<String>> {
        let (mut names, mut bytes) = (Vec::new(), 0);
        for entry in self.tree.read_dir(&self.within)? {
            let name = entry?.file_name();
            bytes += name.len();
            if bytes > FILE_BYTES {
                return Err(too_large());
            }
            names.extend(name.into_string());
        }
        names.sort_unstable();
        Ok(names)
    }

    /// Its number, if it is a character device. It is not opened.
    pub fn number(&self) -> io::Result<Option<DeviceNumber>> {
        let metadata = self.tree.metadata(&self.within)?;
        let number = DeviceNumber { major: major(metadata.rdev()), minor: minor(metadata.rdev()) };
        Ok(metadata.file_type().is_char_device().then_some(number))
    }
}

fn too_large() -> io::Error {
    io::Error::other(format!("it is larger than {} KiB", FILE_BYTES >> 10))
}

/// Whether cap-std, and not the kernel, refused a path: it leads out of its tree.
pub(crate) fn escapes(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none()
}
