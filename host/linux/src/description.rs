//! Reads `/proc` by pid, so each answer is about whichever process has that pid now.

use std::fs::DirEntry;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use procfs::ProcResult;
use procfs::process::{Process, Stat, StatFlags};
use rustix::fs::OFlags;

/// What a message to a user says about a process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub pid: i32,
    /// Chosen by the process itself. Empty if it cannot be seen from here.
    pub name: String,
    pub uid: Option<u32>,
    /// It is stopped by a signal, such as that of Ctrl-Z.
    pub stopped: bool,
    /// It has been sent SIGKILL, and has not ended yet.
    pub killed: bool,
}

/// Reads nothing that needs the process's memory, so one that is stuck cannot block it.
pub fn describe(pid: i32) -> Description {
    let status = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    let uid = field("Uid:").split_whitespace().nth(1).and_then(|effective| effective.parse().ok());
    let pending = u64::from_str_radix(field("ShdPnd:").trim(), 16).unwrap_or(0);
    Description {
        pid,
        killed: pending >> (libc::SIGKILL - 1) & 1 == 1,
        name: field("Name:").trim().to_owned(),
        uid,
        stopped: field("State:").trim().starts_with('T'),
    }
}

/// Whether a process has a handler for a signal from 1 to 31.
pub(crate) fn handles(pid: i32, signal: u8) -> bool {
    stat_of(pid).is_ok_and(|stat| stat.sigcatch >> (signal - 1) & 1 == 1)
}

pub fn parent_of(pid: i32) -> Option<i32> {
    Some(stat_of(pid).ok()?.ppid)
}

/// The processes that run as a user.
pub fn processes_of(uid: u32) -> std::io::Result<Vec<u32>> {
    let own = |entry: DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        (entry.metadata().ok()?.uid() == uid).then_some(pid)
    };
    Ok(std::fs::read_dir("/proc")?.flatten().filter_map(own).collect())
}

/// Returns an empty list if the arguments cannot be read. It may block.
pub fn arguments_of(pid: i32) -> Vec<String> {
    Process::new(pid).and_then(|process| process.cmdline()).unwrap_or_default()
}

/// A variable that a process started with. It may block.
pub fn variable_of(pid: i32, name: &str) -> Option<String> {
    let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    let mut variables = environment.split(|&byte| byte == 0);
    let value =
        variables.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
    String::from_utf8(value.to_vec()).ok()
}

pub(crate) fn is_exiting(stat: &Stat) -> bool {
    stat.flags & StatFlags::PF_EXITING.bits() != 0
}

pub(crate) fn stat_of(pid: i32) -> ProcResult<Stat> {
    Process::new(pid)?.stat()
}

/// The flags of a descriptor of the task that has this folder in `/proc`, with `O_CLOEXEC`.
pub(crate) fn flags_of(task: &Path, fd: &str) -> Option<OFlags> {
    flags_in(&std::fs::read_to_string(task.join("fdinfo").join(fd)).ok()?)
}

pub(crate) fn flags_in(fdinfo: &str) -> Option<OFlags> {
    let octal = fdinfo.lines().find_map(|line| line.strip_prefix("flags:"))?;
    u32::from_str_radix(octal.trim(), 8).ok().map(OFlags::from_bits_retain)
}
