//! Makes one ioctl in a process that can do nothing else afterwards.
//!
//! A plugin chooses the argument's bytes, and a driver may take some of them for pointers and write
//! there. The process must therefore be harmless even if the plugin gains control of it.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::AsRawFd;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};

use super::MAX_ARGUMENT;

/// `AUDIT_ARCH_*` in `linux/audit.h`. All are little-endian, as the filter assumes.
const ARCHITECTURE: Option<u32> = if cfg!(target_endian = "big") {
    None
} else if cfg!(target_arch = "x86_64") {
    Some(0xc000_003e)
} else if cfg!(target_arch = "aarch64") {
    Some(0xc000_00b7)
} else if cfg!(target_arch = "powerpc64") {
    Some(0xc000_0015)
} else if cfg!(target_arch = "riscv64") {
    Some(0xc000_00f3)
} else {
    None
};

/// As it is written to stdout.
#[repr(C)]
struct Answer {
    errno: i32,
    argument: [u8; MAX_ARGUMENT],
}

/// Returns only if the process cannot be confined.
pub fn ioctl_and_exit(node: &File, number: u32, argument: &[u8]) -> io::Result<Infallible> {
    let mut answer = Answer { errno: 0, argument: [0; MAX_ARGUMENT] };
    let room = answer.argument.get_mut(..argument.len()).ok_or(io::ErrorKind::InvalidInput)?;
    room.copy_from_slice(argument);
    // Without a size, a driver takes the argument for a plain number.
    let address = if argument.is_empty() { std::ptr::null_mut() } else { room.as_mut_ptr() };
    let length = offset_of!(Answer, argument) + argument.len();
    let node = node.as_raw_fd();
    confine(node.cast_unsigned(), number)?;
    // SAFETY: `answer` outlives the calls, and has `length` bytes. A driver that writes elsewhere
    // can corrupt only this process, which holds nothing and may make no other call.
    unsafe {
        let (node, number) = (libc::c_long::from(node), libc::c_ulong::from(number));
        if libc::syscall(libc::SYS_ioctl, node, number, address) < 0 {
            answer.errno = io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO);
        }
        libc::write(libc::STDOUT_FILENO, (&raw const answer).cast(), length);
        libc::_exit(0)
    }
}

/// From now on, any call but this ioctl on this node, a write to stdout and exiting kills the process.
fn confine(node: u32, number: u32) -> io::Result<()> {
    let architecture = ARCHITECTURE.ok_or(io::Error::from_raw_os_error(libc::ENOSYS))?;
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    // It skips the first number of steps if the value is equal, and the second if not.
    let skip = |value, equal, other| step(BPF_JMP | BPF_JEQ, value, equal, other);
    // The kernel uses only the low halves of these arguments.
    let argument = |position: usize| load(offset_of!(seccomp_data, args) + 8 * position);
    let mut filter = [
        load(offset_of!(seccomp_data, arch)),
        skip(architecture, 0, 10),
        load(offset_of!(seccomp_data, nr)),
        skip(libc::SYS_exit_group as u32, 9, 0),
        skip(libc::SYS_write as u32, 0, 2),
        argument(0),
        skip(libc::STDOUT_FILENO.cast_unsigned(), 6, 5),
        skip(libc::SYS_ioctl as u32, 0, 4),
        argument(0),
        skip(node, 0, 2),
        argument(1),
        skip(number, 1, 0),
        step(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel only reads `program`, which outlives the call.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::{Command, Stdio};

    use super::*;

    const NUMBER: u32 = 0x6101;

    /// Whether a confined process is killed for this call. Its node is its stdin, `/dev/null`.
    fn is_killed(call: libc::c_long, first: libc::c_long, second: u32) -> bool {
        let mut command = Command::new("/bin/true");
        command.stdin(Stdio::null()).stdout(Stdio::null());
        // SAFETY: between fork and exec this only makes system calls, on no memory.
        unsafe {
            command.pre_exec(move || {
                libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
                confine(0, NUMBER)?;
                libc::syscall(call, first, libc::c_ulong::from(second), 0_usize);
                libc::_exit(0)
            })
        };
        command.status().unwrap().signal() == Some(libc::SIGSYS)
    }

    #[test]
    fn confined_process_may_only_make_its_ioctl_and_answer() {
        assert!(!is_killed(libc::SYS_ioctl, 0, NUMBER));
        assert!(!is_killed(libc::SYS_write, 1, 0));
        assert!(is_killed(libc::SYS_ioctl, 0, NUMBER + 1));
        assert!(is_killed(libc::SYS_ioctl, 1, NUMBER));
        assert!(is_killed(libc::SYS_write, 0, 0));
        assert!(is_killed(libc::SYS_getpid, 0, NUMBER));
    }
}
