//! The machine, real or simulated, as the sandbox reaches it.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cap_std::ambient_authority;
use cap_std::fs::{Dir, FileTypeExt, MetadataExt, OpenOptions, OpenOptionsExt};
use hostler_core::{Device, DeviceNumber, PciAddress};
use hostler_linux::control::{Action, Failure};
use hostler_linux::nvml::{Snapshot, Unavailable, mig};
use hostler_linux::program::{NoOutput, Output, Programs};
use rustix::fs::{OFlags, major, minor};

use crate::limits::FILE_BYTES;
use crate::{privilege, shortage};

const PAGE_BYTES: usize = 4096;

/// Makes the stand-in for a claimed node, like `/dev/nvidia3`, and returns its path and number.
pub type StandIn = dyn Fn(&Path) -> io::Result<(PathBuf, Option<DeviceNumber>)> + Send + Sync;

/// Carries out an action by a deadline, and returns an ioctl's argument as the driver has left it.
pub type Control = dyn Fn(&Device, &Action, Instant) -> Result<Vec<u8>, Failure> + Send + Sync;

/// Reads or changes the MIG layout of the GPU with a UUID, and waits so long for the driver.
pub type Mig = dyn Fn(&str, mig::Action, Duration) -> mig::Answer + Send + Sync;

/// Answers for the vendors' programs that the simulator imitates. It is given the executable's file
/// name, and its arguments.
pub type Tools = dyn Fn(&[String]) -> Option<Output> + Send + Sync;

/// Is given a file's path and contents, and changes the contents as the hardware would have.
pub type Animator = dyn Fn(&str, &mut Vec<u8>) + Send + Sync;

/// A callback for all that plugins, and the checks on their answers, learn of the hardware.
pub type Observer = dyn Fn(Observation<'_>) + Send + Sync;

/// A path has every link in it followed, except in [`Observation::Path`].
#[derive(Debug)]
pub enum Observation<'a> {
    /// It was looked up, and may not exist.
    Path(&'a str),
    File {
        path: &'a str,
        contents: &'a io::Result<Vec<u8>>,
    },
    Folder {
        path: &'a str,
        names: &'a io::Result<Vec<String>>,
    },
    /// A character device, by the path that was asked for.
    Node {
        path: &'a str,
        number: DeviceNumber,
    },
    /// `command` is the executable's file name, and its arguments.
    Program {
        command: Vec<String>,
        answer: &'a Result<Output, NoOutput>,
    },
    /// A write or an ioctl that was tried, with its name in the manifest.
    Action {
        device: &'a Device,
        name: &'a str,
        action: &'a Action,
    },
}

#[derive(Clone)]
pub struct Hardware {
    /// Holds `sys/`, `proc/` and `dev/`, any of which may be missing. It is `/` on a real node.
    pub root: PathBuf,
    /// The latest snapshot. It must return well within a call's deadline, whatever the driver does.
    pub nvml: Arc<dyn Fn() -> Result<Arc<Snapshot>, Unavailable> + Send + Sync>,
    /// Set in a simulation. It is asked only about claims that have passed the grant.
    pub stand_in: Option<Arc<StandIn>>,
    pub programs: Programs,
    /// Set in a simulation. It is asked about the programs that the simulated node lacks.
    pub tools: Option<Arc<Tools>>,
    /// The file names of the programs that `tools` answers for.
    pub imitated: &'static [&'static str],
    /// Without it, no plugin can write to an attribute or make an ioctl.
    pub control: Option<Arc<Control>>,
    /// Without it, no plugin can use `mig`.
    pub mig: Option<Arc<Mig>>,
    /// Set in the replay of a recording: the nodes that there were, which hide those in `dev/`.
    pub recorded_nodes: Option<Arc<BTreeMap<String, Option<DeviceNumber>>>>,
    /// Set in a simulation, whose files do not change by themselves.
    pub animator: Option<Arc<Animator>>,
    /// Set while a node is being recorded.
    pub observer: Option<Arc<Observer>>,
}

/// A path under `/sys`, `/proc` or `/dev`, with every link on the way to it followed.
pub(crate) struct ResolvedPath<'a> {
    hardware: &'a Hardware,
    /// The whole of that tree: links in sysfs cross between its folders.
    tree: Dir,
    within: PathBuf,
    /// The absolute path, as a plugin would name it.
    pub path: String,
    /// Whether it is read with the daemon's capabilities.
    pub privileged: bool,
}

impl Hardware {
    /// A real machine.
    pub fn new(
        root: PathBuf,
        nvml: impl Fn() -> Result<Arc<Snapshot>, Unavailable> + Send + Sync + 'static,
    ) -> Self {
        let (nvml, programs) = (Arc::new(nvml), Programs::Installed);
        Self {
            root,
            nvml,
            stand_in: None,
            tools: None,
            imitated: &[],
            control: None,
            mig: None,
            programs,
            recorded_nodes: None,
            animator: None,
            observer: None,
        }
    }

    pub(crate) fn report<'a>(&self, seen: impl FnOnce() -> Observation<'a>) {
        if let Some(observer) = &self.observer {
            observer(seen());
        }
    }

    pub(crate) fn recorded_number(&self, path: &str) -> Option<DeviceNumber> {
        let number = (*self.recorded_nodes.as_ref()?.get(path)?)?;
        self.report(|| Observation::Node { path, number });
        Some(number)
    }

    /// Follows links, but not out of the tree that the path starts in.
    pub(crate) fn locate(&self, path: &str) -> io::Result<ResolvedPath<'_>> {
        self.follow(path).inspect_err(shortage::note)
    }

    /// The nearest PCI function above an entry. A bridge does not own what lies behind it.
    pub(crate) fn owner(&self, entry: &str) -> Option<String> {
        [entry.to_owned(), format!("{entry}/device")].iter().find_map(|path| {
            let place = self.locate(path).ok()?;
            place.path.rsplit('/').find(|name| PciAddress::is_canonical(name)).map(String::from)
        })
    }

    /// Whether anything is at this path, in whose last name one `*` stands for any part.
    pub(crate) fn has(&self, pattern: &str) -> io::Result<bool> {
        match pattern.rsplit_once('/').filter(|(_, name)| name.contains('*')) {
            Some((folder, name)) => {
                Ok(self.locate(folder)?.list()?.iter().any(|it| crate::grant::matches(name, it)))
            }
            None => self.locate(pattern).map(|_| true),
        }
    }

    /// Whether a PCI function is of the vendor with this number, like `1da3`.
    pub(crate) fn has_vendor(&self, vendor: &str) -> io::Result<bool> {
        const DEVICES: &str = "/sys/bus/pci/devices";
        // A recording needs only the function that is found.
        let unobserved = Self { observer: None, ..self.clone() };
        let read = |hardware: &Self, name: &str| {
            hardware.locate(&format!("{DEVICES}/{name}/vendor")).and_then(|file| file.read())
        };
        for name in unobserved.locate(DEVICES)?.list()? {
            match read(&unobserved, &name) {
                Ok(number)
                    if number.trim_ascii().strip_prefix(b"0x") == Some(vendor.as_bytes()) =>
                {
                    return read(self, &name).map(|_| true);
                }
                Err(error) if crate::is_transient(&error) => return Err(error),
                _ => {}
            }
        }
        Ok(false)
    }

    fn follow(&self, path: &str) -> io::Result<ResolvedPath<'_>> {
        let relative = path.trim_start_matches('/');
        let (top, rest) = relative.split_once('/').unwrap_or((relative, "."));
        if !matches!(top, "sys" | "proc" | "dev") {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        self.report(|| Observation::Path(path));
        let folder = self.root.join(top);
        let tree = Dir::open_ambient_dir(&folder, ambient_authority())?;
        let within = resolve(&tree, &folder, rest)?;
        let path = match within.to_str().ok_or(io::ErrorKind::InvalidFilename)? {
            "." => format!("/{top}"),
            within => format!("/{top}/{within}"),
        };
        Ok(ResolvedPath { hardware: self, tree, within, path, privileged: true })
    }
}

impl ResolvedPath<'_> {
    /// Whether every user has `access` to it, also by the path that was `asked` for.
    pub fn is_public(&self, asked: &str, access: u32) -> io::Result<bool> {
        let root = &self.hardware.root;
        Ok(privilege::is_public(root, &self.path, access)?
            && (asked == self.path || privilege::is_public(root, asked, access)?))
    }

    pub fn is_folder(&self) -> bool {
        self.hardware.root.join(self.path.trim_start_matches('/')).is_dir()
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut contents = self.perform(Self::contents);
        if let (Some(animate), Ok(bytes)) = (&self.hardware.animator, &mut contents) {
            animate(&self.path, bytes);
        }
        self.hardware.report(|| Observation::File { path: &self.path, contents: &contents });
        contents
    }

    /// Returns the `texts` that the file contains, one on each line. A recording holds only these too.
    pub fn search(&self, texts: &[String]) -> io::Result<Vec<u8>> {
        let found = self.perform(Self::contents).map(|bytes| {
            let contents = String::from_utf8_lossy(&bytes);
            let found = texts.iter().filter(|text| contents.contains(text.as_str()));
            found.flat_map(|text| text.bytes().chain([b'\n'])).collect()
        });
        self.hardware.report(|| Observation::File { path: &self.path, contents: &found });
        found
    }

    /// The names in the folder, sorted.
    pub fn list(&self) -> io::Result<Vec<String>> {
        let names = self.perform(Self::names);
        self.hardware.report(|| Observation::Folder { path: &self.path, names: &names });
        names
    }

    /// Its number, if it is a character device, which was `asked` for by that path. It is not opened.
    pub fn number(&self, asked: &str) -> io::Result<DeviceNumber> {
        let metadata = self.tree.metadata(&self.within).inspect_err(shortage::note)?;
        if !metadata.file_type().is_char_device() {
            return Err(io::Error::other("it is not a character device"));
        }
        let number = DeviceNumber { major: major(metadata.rdev()), minor: minor(metadata.rdev()) };
        self.hardware.report(|| Observation::Node { path: asked, number });
        Ok(number)
    }

    fn perform<T>(&self, read: fn(&Self) -> io::Result<T>) -> io::Result<T> {
        let outcome = match self.privileged {
            true => read(self),
            false => privilege::without_capabilities(|| read(self)),
        };
        outcome.inspect_err(shortage::note)
    }

    fn contents(&self) -> io::Result<Vec<u8>> {
        if !self.tree.metadata(&self.within)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed());
        read_in_pages(self.tree.open_with(&self.within, &options)?)
    }

    fn names(&self) -> io::Result<Vec<String>> {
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
}

/// Where `path` leads within `tree`, which is `folder` held open.
///
/// `Dir::canonicalize` opens the file wherever `openat2` is refused, as it is under the packaged
/// unit. Opening a device node wakes its hardware, and can block for good in a failed driver.
fn resolve(tree: &Dir, folder: &Path, path: &str) -> io::Result<PathBuf> {
    // This refuses a path that leaves the tree on its way.
    tree.metadata(path)?;
    let target = folder.join(path).canonicalize()?;
    match target.strip_prefix(folder.canonicalize()?) {
        Ok(within) if within.as_os_str().is_empty() => Ok(".".into()),
        Ok(within) => Ok(within.into()),
        // A link has changed meanwhile.
        Err(_) => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

/// Some files in sysfs give only whole records, and answer a request that is too small for one with
/// nothing. `read_to_end` makes such requests, and would take that answer for the end of the file.
fn read_in_pages(mut file: impl Read) -> io::Result<Vec<u8>> {
    let (mut bytes, mut page) = (Vec::new(), [0; PAGE_BYTES]);
    while bytes.len() <= FILE_BYTES {
        match file.read(&mut page) {
            Ok(0) => return Ok(bytes),
            Ok(count) => bytes.extend_from_slice(&page[..count]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Err(too_large())
}

fn too_large() -> io::Error {
    io::Error::other(format!("it is larger than {} KiB", FILE_BYTES >> 10))
}

/// Whether cap-std, and not the kernel, refused a path: it leads out of its tree.
pub(crate) fn escapes(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORD: usize = 28;

    /// Answers as amdgpu does for its list of bad pages: with the records that start at or after
    /// the position, and end before the last byte of the request.
    struct Records<'a> {
        all: &'a [u8],
        position: usize,
    }

    impl Read for Records<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let start = self.position.next_multiple_of(RECORD);
            let end = (self.position + buffer.len().min(PAGE_BYTES) - 1) / RECORD * RECORD;
            let records = self.all.get(start..end.min(self.all.len())).unwrap_or_default();
            buffer[..records.len()].copy_from_slice(records);
            self.position += records.len();
            Ok(records.len())
        }
    }

    #[test]
    fn file_that_gives_only_whole_records_is_read_to_its_end() {
        for count in [0, 1, 3, 146, 147, 1000] {
            let all =
                String::from_iter((0..count).map(|n| format!("{n:#010x} : 0x00001000 : R\n")));
            assert_eq!(all.len(), count * RECORD);
            let read = read_in_pages(Records { all: all.as_bytes(), position: 0 }).unwrap();
            assert_eq!(read, all.as_bytes(), "{count} records");
        }
    }

    #[test]
    fn file_may_be_as_large_as_the_limit_and_no_larger() {
        let of_size = |size: usize| read_in_pages(io::repeat(0).take(size as u64));
        assert_eq!(of_size(FILE_BYTES).unwrap().len(), FILE_BYTES);
        assert_eq!(of_size(FILE_BYTES + 1).unwrap_err().to_string(), too_large().to_string());
    }
}
