//! The exit status that a pidfd keeps once its process has been reaped, from Linux 6.15.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use hostler_core::Exit;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, pidfd_open};

#[allow(unsafe_code)]
pub fn exit_of(pidfd: BorrowedFd<'_>) -> Option<Exit> {
    // SAFETY: it holds only integers.
    let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
    info.mask = libc::PIDFD_INFO_EXIT.into();
    // SAFETY: the request's number includes the size of `info`, and the kernel writes no more.
    let result = unsafe { libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) };
    let has_exit = result == 0 && info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0;
    has_exit.then(|| super::decode(info.exit_code))
}

/// Tries it on a thread. Linux 6.13 and 6.14 take the request too, but never give an exit status.
pub fn is_supported() -> bool {
    let flags = PidfdFlags::from_bits_retain(libc::PIDFD_THREAD);
    let thread =
        std::thread::Builder::new().spawn(move || pidfd_open(rustix::thread::gettid(), flags));
    let Ok(Ok(Ok(pidfd))) = thread.map(std::thread::JoinHandle::join) else { return false };
    // The kernel reaps a thread a moment after it can be joined, and then reports POLLHUP.
    let (mut fds, limit) =
        ([PollFd::new(&pidfd, PollFlags::HUP)], Timespec { tv_sec: 1, tv_nsec: 0 });
    let _ = rustix::io::retry_on_intr(|| poll(&mut fds, Some(&limit)));
    exit_of(pidfd.as_fd()).is_some()
}
