//! A process, held by a descriptor so that a reused number is never mistaken for it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::description::{describe, is_exiting, stat_of};
use crate::error::{Context, Error, Result};

/// Identifies a process until the next boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    /// In clock ticks since boot.
    pub started: u64,
}

/// Its descriptor becomes readable when the process has ended.
#[derive(Debug)]
pub struct Process {
    pidfd: OwnedFd,
    id: ProcessId,
}

impl Process {
    /// Whichever process has this number now, or `None` if none has.
    pub fn open(pid: i32) -> Result<Option<Self>> {
        let Some(raw) = Pid::from_raw(pid.max(0)) else { return Ok(None) };
        match pidfd_open(raw, PidfdFlags::empty()) {
            // The last two mean that the number has gone to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => Ok(None),
            pidfd => Self::identify(pidfd.context(|| format!("open process {pid}"))?, pid),
        }
    }

    pub(crate) fn current() -> Result<Self> {
        let process = Self::open(std::process::id().cast_signed())?;
        process.ok_or_else(|| Error::new("find the daemon", "/proc is not its own"))
    }

    /// The same process again, or `None` if it has ended.
    pub fn reopen(id: ProcessId) -> Result<Option<Self>> {
        Ok(Self::open(id.pid)?.filter(|process| process.id == id))
    }

    /// The process at the other end of a Unix socket.
    ///
    /// Before Linux 6.5 the kernel gives only its number, which another process may have taken
    /// since. So that one must at least be the same user's.
    pub fn peer(socket: BorrowedFd<'_>, by_pidfd: bool) -> Result<Self> {
        let action = || "identify the caller".to_owned();
        let credentials = peer_option::<libc::ucred>(socket, libc::SO_PEERCRED).context(action)?;
        let (pid, uid) = (credentials.pid, credentials.uid);
        if pid == 0 {
            return Err(Error::new(action(), "it is outside the daemon's PID namespace"));
        }
        let process = match by_pidfd.then(|| peer_pidfd(socket)) {
            Some(Err(error)) if error.raw_os_error() != Some(libc::ENOPROTOOPT) => {
                return Err(error).context(action);
            }
            Some(Ok(pidfd)) => Self::identify(pidfd, pid)?,
            _ => Self::open(pid)?.filter(|p| describe(pid).uid == Some(uid) && !p.has_ended()),
        };
        process.ok_or_else(|| Error::new(action(), "it has ended"))
    }

    /// The pid of [`peer`](Self::peer), unless it is outside this PID namespace.
    pub fn peer_pid(socket: BorrowedFd<'_>) -> Option<i32> {
        Some(peer_option::<libc::ucred>(socket, libc::SO_PEERCRED).ok()?.pid)
            .filter(|&pid| pid != 0)
    }

    fn identify(pidfd: OwnedFd, pid: i32) -> Result<Option<Self>> {
        let stat = stat_of(pid);
        // If the process still lives after the read, the pid cannot have been reused.
        if ended(&pidfd) {
            return Ok(None);
        }
        let stat = stat.map_err(io::Error::other).context(|| format!("read /proc/{pid}/stat"))?;
        Ok(Some(Self { pidfd, id: ProcessId { pid, started: stat.starttime } }))
    }

    pub fn id(&self) -> ProcessId {
        self.id
    }

    pub fn has_ended(&self) -> bool {
        ended(&self.pidfd)
    }

    /// Returns `None` if the process ended during the read, since its pid may then be another's.
    pub(crate) fn status(&self) -> Option<procfs::process::Status> {
        let status = procfs::process::Process::new(self.id.pid).and_then(|it| it.status());
        if self.has_ended() { None } else { status.ok() }
    }

    /// Sends SIGTERM, and SIGCONT so that a stopped process can act on it.
    pub fn terminate(&self) -> Result<()> {
        self.wake_with(Signal::TERM)
    }

    pub(crate) fn wake_with(&self, signal: Signal) -> Result<()> {
        self.signal(signal).and(self.signal(Signal::CONT))
    }

    pub fn kill(&self) -> Result<()> {
        self.signal(Signal::KILL)
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        match pidfd_send_signal(&self.pidfd, signal) {
            Err(Errno::SRCH) => Ok(()),
            sent => sent.context(|| format!("signal process {}", self.id.pid)),
        }
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessState {
    Running,
    /// All its threads are exiting. A driver may take seconds to let it go.
    Ending,
    /// It has ended, or cannot be seen from here.
    Gone,
}

pub fn process_state(pid: i32) -> ProcessState {
    let Ok(Some(_process)) = Process::open(pid) else { return ProcessState::Gone };
    let tasks = procfs::process::Process::new(pid).and_then(|process| process.tasks());
    let Ok(tasks) = tasks else { return ProcessState::Gone };
    let is_running = tasks.flatten().any(|task| task.stat().is_ok_and(|stat| !is_exiting(&stat)));
    if is_running { ProcessState::Running } else { ProcessState::Ending }
}

/// `None` if the process has ended, or cannot be seen from here.
pub fn process_group(pid: i32) -> Option<u32> {
    procfs::process::Process::new(pid).ok()?.stat().ok()?.pgrp.try_into().ok()
}

fn ended(pidfd: &OwnedFd) -> bool {
    let mut fds = [PollFd::new(pidfd, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default()))).is_ok_and(|n| n > 0)
}

#[allow(unsafe_code)]
fn peer_pidfd(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let pidfd = peer_option::<libc::c_int>(socket, libc::SO_PEERPIDFD)?;
    // SAFETY: the kernel has just made this descriptor for us, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(pidfd) })
}

/// `T` must be the option's own type, which holds only integers. rustix has no `SO_PEERPIDFD`,
/// and its `SO_PEERCRED` cannot hold the pid 0 that stands for a caller in another namespace.
#[allow(unsafe_code)]
fn peer_option<T: Copy>(socket: BorrowedFd<'_>, option: libc::c_int) -> io::Result<T> {
    let mut value = std::mem::MaybeUninit::<T>::zeroed();
    let mut size = size_of::<T>() as libc::socklen_t;
    let (fd, buffer) = (socket.as_raw_fd(), value.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `size` bytes to the buffer, which has that many.
    if unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, option, buffer, &mut size) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it started zeroed, and any bytes are valid integers.
    Ok(unsafe { value.assume_init() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_that_another_process_has_taken_is_not_reopened() {
        let id = Process::current().unwrap().id();
        assert!(Process::reopen(id).unwrap().is_some());
        assert!(Process::reopen(ProcessId { started: id.started - 1, ..id }).unwrap().is_none());
    }

    #[test]
    fn peer_is_found_with_and_without_its_pidfd() {
        let (socket, _other) = std::os::unix::net::UnixStream::pair().unwrap();
        for by_pidfd in [true, false] {
            let peer = Process::peer(socket.as_fd(), by_pidfd).unwrap();
            assert_eq!(peer.id().pid as u32, std::process::id());
        }
    }
}
