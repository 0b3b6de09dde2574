//! Runs a receiving program, or curl, with its input and for a limited time.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

/// How much of the end of the output is kept.
const KEPT_BYTES: usize = 500;
/// The default size of a pipe, so that one read empties it.
const READ_BYTES: usize = 64 << 10;

pub struct Ended {
    /// `None` if it was killed at the time limit.
    pub status: Option<ExitStatus>,
    /// The end of what it wrote to stdout and stderr.
    pub output: String,
}

/// Blocks until the command has ended, and ends whatever it has left in its process group.
pub fn run(mut command: Command, input: &str, limit: Duration) -> io::Result<Ended> {
    // Unlike a pipe, a file takes all the input even if the program reads none of it.
    let mut stdin = File::from(memfd_create("notification", MemfdFlags::CLOEXEC)?);
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;
    let (pipe, writer) = io::pipe()?;
    command.stdin(stdin).stdout(writer.try_clone()?).stderr(writer).process_group(0);
    hostler_linux::end_with_parent(&mut command);
    // `command` keeps the pipe's other end open, so the pipe never reports an end of file.
    let (mut child, mut output) = (command.spawn()?, Vec::new());
    let in_time = await_end(&child, pipe, Instant::now() + limit, &mut output);
    // Until the child is reaped, the group's number cannot be anybody else's. Either may be gone.
    let _ = (kill_process_group(Pid::from_child(&child), Signal::KILL), child.kill());
    let status = child.wait()?;
    let output = String::from_utf8_lossy(&output).trim().into();
    Ok(Ended { status: in_time?.then_some(status), output })
}

/// Returns whether the child ended before the deadline.
fn await_end(
    child: &Child,
    mut pipe: PipeReader,
    deadline: Instant,
    output: &mut Vec<u8>,
) -> io::Result<bool> {
    let ended = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    rustix::io::ioctl_fionbio(&pipe, true)?;
    let mut buffer = vec![0; READ_BYTES];
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let mut watched = [PollFd::new(&ended, PollFlags::IN), PollFd::new(&pipe, PollFlags::IN)];
        match poll(&mut watched, Some(&Timespec::try_from(left).map_err(io::Error::other)?)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let has_ended = !watched[0].revents().is_empty();
        match pipe.read(&mut buffer) {
            Ok(count) => output.extend(&buffer[count.saturating_sub(KEPT_BYTES)..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        output.drain(..output.len().saturating_sub(KEPT_BYTES));
        if has_ended {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, input: &str, limit: Duration) -> Ended {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        run(command, input, limit).unwrap()
    }

    #[test]
    fn only_the_end_of_a_long_output_is_kept() {
        let input = "x".repeat(1 << 20);
        let ended = shell("cat; echo end >&2; exit 3", &input, Duration::from_secs(60));
        assert_eq!(ended.status.unwrap().code(), Some(3));
        assert!(ended.output.len() <= KEPT_BYTES && ended.output.ends_with("xend"));
    }

    #[test]
    fn program_that_never_ends_is_killed_whether_or_not_it_prints() {
        for script in ["sleep 600", "yes"] {
            assert_eq!(shell(script, "", Duration::from_millis(50)).status, None);
        }
    }
}
