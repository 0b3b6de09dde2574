//! The process that carries out one action. It answers with an error number or 0, followed by an
//! ioctl's argument.

use std::convert::Infallible;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use hostler_core::DeviceNumber;
use rustix::fs::makedev;
use rustix::io::Errno;

use super::{Action, Request, confined};

/// Reads the action from stdin, and answers on stdout.
pub fn serve() -> io::Result<()> {
    let Request { root, action } = serde_json::from_reader(io::stdin().lock())?;
    let outcome = match action {
        Action::Write { path, value } => write(&root.join(path.trim_start_matches('/')), &value),
        Action::Ioctl { node, device, number, argument } => {
            ioctl(&node, device, number, &argument).map(|never| match never {})
        }
    };
    let errno = outcome.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0);
    let mut stdout = io::stdout();
    stdout.write_all(&errno.to_ne_bytes())?;
    stdout.flush()
}

fn write(path: &Path, value: &str) -> io::Result<()> {
    let mut file = open(OpenOptions::new().write(true).truncate(true), path)?;
    // sysfs takes each write for a whole value, so the rest of a short one must not follow.
    file.write(format!("{value}\n").as_bytes()).map(drop)
}

fn ioctl(
    path: &Path,
    device: Option<DeviceNumber>,
    number: u32,
    argument: &[u8],
) -> io::Result<Infallible> {
    let node = open(OpenOptions::new().read(true).write(true), path)?;
    // A driver may have given the name to another device since the discovery.
    let (found, wanted) = (node.metadata()?, device.map(|it| makedev(it.major, it.minor)));
    if !found.file_type().is_char_device() || Some(found.rdev()) != wanted {
        return Err(Errno::NODEV.into());
    }
    confined::ioctl_and_exit(&node, number, argument)
}

fn open(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NOCTTY).open(path)
}
