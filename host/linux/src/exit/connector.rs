//! A socket of the kernel's process events connector (`linux/cn_proc.h`).

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::{BPF_ABS, BPF_JA, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::sockopt::{set_socket_recv_buffer_size, set_socket_recv_buffer_size_force};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// Offsets in a message, which is a `nlmsghdr`, a `cn_msg` and a `proc_event`.
const ACK: usize = 28;
const WHAT: usize = 36;
const ERROR: usize = 52;
const THREAD: usize = 52;
const PROCESS: usize = 56;
const STATUS: usize = 60;
const NEW_THREAD: usize = 60;
const NEW_PROCESS: usize = 64;

const ANSWER: u32 = libc::PROC_EVENT_NONE;
const FORK: u32 = libc::PROC_EVENT_FORK;
const EXEC: u32 = libc::PROC_EVENT_EXEC;
const EXIT: u32 = libc::PROC_EVENT_EXIT;

/// Room for some thousands of events. The kernel charges only for those that wait.
const BUFFER: usize = 4 << 20;

/// What happened in a process. The numbers are those of the machine's own PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Started { thread: i32 },
    Exec,
    Ended { thread: i32, status: i32 },
}

#[derive(Debug)]
pub struct Connector(OwnedFd);

impl Connector {
    /// It hears of no process until [`select`](Self::select) names some.
    pub fn open() -> io::Result<Self> {
        let (flags, protocol) =
            (SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, Some(netlink::CONNECTOR));
        let socket =
            rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol)?;
        set_socket_recv_buffer_size_force(&socket, BUFFER)
            .or_else(|_| set_socket_recv_buffer_size(&socket, BUFFER))?;
        let connector = Self(socket);
        connector.select(&[])?;
        rustix::net::bind(&connector, &SocketAddrNetlink::new(0, libc::CN_IDX_PROC))?;
        connector.subscribe()?;
        Ok(connector)
    }

    fn subscribe(&self) -> io::Result<()> {
        // Every listener hears every answer, so the request needs a number of its own.
        let number = rustix::thread::gettid().as_raw_pid().cast_unsigned();
        let halves = |a: u16, b: u16| [a.to_ne_bytes(), b.to_ne_bytes()].concat();
        let mut request = Vec::from(40_u32.to_ne_bytes());
        request.extend(halves(libc::NLMSG_DONE as u16, 0));
        request.extend([0; 8]);
        let header = [libc::CN_IDX_PROC, libc::CN_VAL_PROC, 0, number];
        request.extend(header.into_iter().flat_map(u32::to_ne_bytes));
        request.extend(halves(4, 0));
        request.extend(libc::PROC_CN_MCAST_LISTEN.to_ne_bytes());
        rustix::net::send(self, &request, SendFlags::empty())?;
        // The kernel has answered by now, unless the request came from another namespace.
        while let Some(message) = self.read()? {
            if word(&message, WHAT) == ANSWER && word(&message, ACK) == number + 1 {
                return match word(&message, ERROR) {
                    0 => Ok(()),
                    errno => Err(io::Error::from_raw_os_error(errno.cast_signed())),
                };
            }
        }
        Err(io::Error::other("the kernel sends none into a PID or user namespace"))
    }

    /// Has the kernel drop the events of other processes, so that a machine that forks a lot does
    /// not wake the daemon. With more pids than a filter can hold, it lets all processes through.
    pub fn select(&self, pids: &[i32]) -> io::Result<()> {
        self.attach(filter(Some(pids))).or_else(|_| self.attach(filter(None)))
    }

    #[allow(unsafe_code)]
    fn attach(&self, mut code: Vec<sock_filter>) -> io::Result<()> {
        let len = code.len().try_into().map_err(|_| Errno::TOOBIG)?;
        let program = libc::sock_fprog { len, filter: code.as_mut_ptr() };
        let (value, size) = ((&raw const program).cast(), size_of_val(&program) as libc::socklen_t);
        let fd = self.0.as_raw_fd();
        // SAFETY: `program` and its `len` instructions outlive the call, which only reads them.
        match unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, size) }
        {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The next event that waits, with the pid of its process. An error means that some were lost.
    pub fn receive(&self) -> io::Result<Option<(i32, Event)>> {
        while let Some(message) = self.read()? {
            let at = |offset| word(&message, offset).cast_signed();
            return Ok(Some(match word(&message, WHAT) {
                FORK => (at(NEW_PROCESS), Event::Started { thread: at(NEW_THREAD) }),
                EXEC => (at(PROCESS), Event::Exec),
                EXIT => (at(PROCESS), Event::Ended { thread: at(THREAD), status: at(STATUS) }),
                _ => continue,
            }));
        }
        Ok(None)
    }

    /// The next message from the kernel, as far as it is needed.
    fn read(&self) -> io::Result<Option<Message>> {
        let mut message = [0; size_of::<Message>()];
        loop {
            let (length, _, sender) =
                match rustix::net::recvfrom(self, &mut message[..], RecvFlags::empty()) {
                    Err(Errno::AGAIN) => return Ok(None),
                    received => received?,
                };
            let sender = sender.and_then(|sender| SocketAddrNetlink::try_from(sender).ok());
            if length == message.len() && sender.is_some_and(|sender| sender.pid() == 0) {
                return Ok(Some(message));
            }
        }
    }
}

impl AsFd for Connector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

type Message = [u8; NEW_PROCESS + 4];

fn word(message: &Message, offset: usize) -> u32 {
    u32::from_ne_bytes(std::array::from_fn(|at| message[offset + at]))
}

/// A classic BPF program that accepts answers, and the three kinds of event for these processes or
/// for all.
fn filter(pids: Option<&[i32]>) -> Vec<sock_filter> {
    let instruction = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    // A load reads in the network's byte order, and the message is in the machine's.
    let skip_if = |value: u32, equal, other| {
        instruction(BPF_JMP | BPF_JEQ | BPF_K, value.to_be(), equal, other)
    };
    let [accept, reject] = [u32::MAX, 0].map(|bytes| instruction(BPF_RET | BPF_K, bytes, 0, 0));
    let mut code = vec![
        load(WHAT),
        skip_if(ANSWER, 0, 1),
        accept,
        skip_if(FORK, 0, 2),
        load(NEW_PROCESS),
        instruction(BPF_JMP | BPF_JA, 4, 0, 0),
        skip_if(EXIT, 2, 0),
        skip_if(EXEC, 1, 0),
        reject,
        load(PROCESS),
    ];
    for pid in pids.into_iter().flatten() {
        code.extend([skip_if(pid.cast_unsigned(), 0, 1), accept]);
    }
    code.push(if pids.is_some() { reject } else { accept });
    code
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    /// Runs the filter in the kernel, on a kind of socket that needs no privilege.
    fn passes(pids: &[i32], what: u32, offset: usize, pid: i32) -> bool {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        let connector = Connector(receiver.into());
        connector.select(pids).unwrap();
        let mut message: Message = [0; _];
        message[WHAT..][..4].copy_from_slice(&what.to_ne_bytes());
        message[offset..][..4].copy_from_slice(&pid.to_ne_bytes());
        sender.send(&message).unwrap();
        rustix::net::recv(&connector, &mut message[..], RecvFlags::DONTWAIT).is_ok()
    }

    #[test]
    fn kernel_drops_the_events_of_other_processes_unless_too_many_are_selected() {
        let many = Vec::from_iter(1..5000);
        for (what, offset) in [(FORK, NEW_PROCESS), (EXEC, PROCESS), (EXIT, PROCESS)] {
            let heard = [7, 70_000, 8].map(|pid| passes(&[7, 70_000], what, offset, pid));
            assert_eq!(heard, [true, true, false]);
            assert!(passes(&many, what, offset, 4999));
        }
        assert!(!passes(&[7], FORK, PROCESS, 7), "a child is another process");
        assert!(!passes(&many, libc::PROC_EVENT_COMM, PROCESS, 7));
    }
}
