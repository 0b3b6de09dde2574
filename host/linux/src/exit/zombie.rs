//! The exit status that `/proc` shows until the parent reaps a process.

use std::io::ErrorKind;

use hostler_core::Exit;

use crate::ProcessId;
use crate::description::stat_of;

pub fn exit_of(id: ProcessId) -> Option<Exit> {
    // A reader without ptrace access is shown 0. That reader gets EACCES for this link, and any
    // other gets ENOENT. It is asked first, since a reaped process gives ENOENT to everybody.
    let link = std::fs::read_link(format!("/proc/{}/exe", id.pid));
    let has_access = link.is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let stat = stat_of(id.pid).ok()?;
    // A main thread is a zombie while the other threads run on, too.
    if stat.starttime != id.started || stat.state != 'Z' || stat.num_threads != 1 {
        return None;
    }
    let exit = super::decode(stat.exit_code?);
    let release = || rustix::system::uname().release().to_string_lossy().into_owned();
    (exit != Exit::SUCCESS || has_access && shows_whole_process(&release())).then_some(exit)
}

/// Before Linux 5.17 the status is the main thread's, which may have left with 0 before another
/// thread failed.
fn shows_whole_process(release: &str) -> bool {
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(str::parse::<u32>);
    matches!((numbers.next(), numbers.next()), (Some(Ok(a)), Some(Ok(b))) if (a, b) >= (5, 17))
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

    use super::*;
    use crate::Process;

    #[test]
    fn only_the_same_process_answers_and_only_between_its_end_and_its_reaping() {
        let mut shell = Command::new("sh");
        let mut child = shell.args(["-c", "read _; exit 3"]).stdin(Stdio::piped()).spawn().unwrap();
        let id = Process::open(child.id() as i32).unwrap().unwrap().id();
        assert_eq!(exit_of(id), None);
        drop(child.stdin.take());
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&child)), options).unwrap();
        assert_eq!(exit_of(id), Some(Exit::Code(3)));
        assert_eq!(exit_of(ProcessId { started: id.started - 1, ..id }), None);
        child.wait().unwrap();
        assert_eq!(exit_of(id), None);
    }

    #[test]
    fn zero_is_not_believed_before_5_17() {
        let releases = ["5.14.0-503.el9", "5.15.0-91-generic", "", "5.17-rc1", "6.1.0-18-amd64"];
        assert_eq!(releases.map(shows_whole_process), [false, false, false, true, true]);
    }
}
