//! Tells a job's user something, where that is safe for root.

use std::os::fd::AsRawFd;

use rustix::fs::{FileType, Mode, OFlags, fstat, major, open};

use crate::Process;

/// The majors of `/dev/pts/N`.
const TERMINALS: std::ops::RangeInclusive<u32> = 136..=143;

/// Writes a line to a process's standard error, if that is a pseudo-terminal which `uid` owns.
/// Anything else could be a file that the process may only read, and root must not write there
/// for it. A terminal that is full loses the line. True if it was written.
pub fn tell(process: &Process, uid: u32, line: &str) -> bool {
    let write = || {
        let stderr = format!("/proc/{}/fd/2", process.id().pid);
        // This opens no device, and pins what is checked.
        let handle = open(stderr, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let stat = fstat(&handle).ok()?;
        let is_terminal = FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice
            && TERMINALS.contains(&major(stat.st_rdev));
        (is_terminal && stat.st_uid == uid && !process.has_ended()).then_some(())?;
        let flags = OFlags::WRONLY | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let terminal = open(format!("/proc/self/fd/{}", handle.as_raw_fd()), flags, Mode::empty());
        rustix::io::write(terminal.ok()?, format!("\r\n{line}\r\n").as_bytes()).ok()
    };
    write().is_some()
}
