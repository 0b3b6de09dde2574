//! Writes to a device's sysfs attributes, and makes ioctls on its nodes.
//!
//! A short-lived process does each, never the daemon. A failed driver can block either for good,
//! and a driver follows the pointers in an ioctl's argument into its caller's memory.

mod confined;
mod worker;

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use hostler_core::DeviceNumber;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};

use crate::parent_death::signal_on_parent_death;
pub use worker::serve;

/// The largest argument of an ioctl. The request and the answer each fit into an empty pipe, so
/// neither side waits to write.
pub const MAX_ARGUMENT: usize = 4096;

/// Its paths are as a plugin names them, and have no links in them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Write { path: String, value: String },
    Ioctl { node: PathBuf, device: Option<DeviceNumber>, number: u32, argument: Vec<u8> },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// The kernel's error number.
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    Refused(i32),
    #[error("the driver had not answered at the deadline")]
    TimedOut,
    #[error("{0}")]
    Other(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or_else(|| Self::Other(error.to_string()), Self::Refused)
    }
}

#[derive(Serialize, Deserialize)]
struct Request {
    root: PathBuf,
    action: Action,
}

/// Starts a process for each action.
pub struct Controller {
    /// It must call [`serve`].
    program: PathBuf,
    args: Vec<OsString>,
    /// The folder that holds `sys/`.
    root: PathBuf,
    /// The processes that were killed at their deadline and may still be in the kernel, each with
    /// its device.
    stuck: Mutex<Vec<(String, Child)>>,
}

impl Controller {
    pub fn new(program: PathBuf, args: Vec<OsString>, root: PathBuf) -> Self {
        Self { program, args, root, stuck: Mutex::default() }
    }

    /// Returns by the deadline, whatever the driver does, with an ioctl's argument as the driver
    /// has left it. While an action on a `device` is stuck, no other is tried on it.
    pub fn act(
        &self,
        device: &str,
        action: &Action,
        deadline: Instant,
    ) -> Result<Vec<u8>, Failure> {
        if let Some(pid) = self.stuck_on(device) {
            return Err(Failure::Other(format!(
                "an earlier action is stuck in its driver, as process {pid}; if that lasts, reboot"
            )));
        }
        let failed = |error| Failure::Other(format!("the process for the action failed: {error}"));
        let mut child = self.start().map_err(failed)?;
        let ended = self.send(&mut child, action).and_then(|()| ends_by(&child, deadline));
        if !matches!(ended, Ok(true)) {
            let _ = child.kill();
            self.stuck().push((device.into(), child));
            return Err(ended.map_or_else(failed, |_| Failure::TimedOut));
        }
        let mut answer = Vec::new();
        let read = child.stdout.take().map(|mut stdout| stdout.read_to_end(&mut answer));
        let status = child.wait().map_err(failed)?;
        read.transpose().map_err(failed)?;
        let size = match action {
            Action::Write { .. } => 0,
            Action::Ioctl { argument, .. } => argument.len(),
        };
        match answer.split_first_chunk().map(|(errno, rest)| (i32::from_ne_bytes(*errno), rest)) {
            Some((0, argument)) if argument.len() == size => Ok(argument.into()),
            Some((errno @ 1.., _)) => Err(Failure::Refused(errno)),
            _ => Err(failed(io::Error::other(format!("it gave no answer ({status})")))),
        }
    }

    /// The process of an action that was given up, and may still take effect.
    pub fn stuck_on(&self, device: &str) -> Option<u32> {
        self.stuck().iter().find(|(other, _)| other == device).map(|(_, child)| child.id())
    }

    fn stuck(&self) -> MutexGuard<'_, Vec<(String, Child)>> {
        let mut stuck = self.stuck.lock().unwrap_or_else(PoisonError::into_inner);
        stuck.retain_mut(|(_, child)| matches!(child.try_wait(), Ok(None)));
        stuck
    }

    fn start(&self) -> io::Result<Child> {
        let mut command = Command::new(&self.program);
        command.args(&self.args).env_clear();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        signal_on_parent_death(&mut command, Signal::KILL);
        command.spawn()
    }

    fn send(&self, child: &mut Child, action: &Action) -> io::Result<()> {
        let request = Request { root: self.root.clone(), action: action.clone() };
        let mut stdin = child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        stdin.write_all(&serde_json::to_vec(&request)?)
    }
}

fn ends_by(child: &Child, deadline: Instant) -> io::Result<bool> {
    let ended = process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let left = Timespec::try_from(left).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&ended, PollFlags::IN)], Some(&left)) {
            Err(Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// The size of the argument that an ioctl's number encodes.
pub fn encoded_size(number: u32) -> usize {
    // These architectures take one more bit for the direction.
    let is_narrow =
        cfg!(any(target_arch = "powerpc64", target_arch = "mips64", target_arch = "sparc64"));
    (number as usize >> 16) & if is_narrow { 0x1fff } else { 0x3fff }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn controller(script: &str) -> Controller {
        let script = format!("cat >/dev/null; {script}");
        Controller::new("/bin/sh".into(), vec!["-c".into(), script.into()], "/nowhere".into())
    }

    fn write(controller: &Controller, device: &str, ms: u64) -> Result<Vec<u8>, Failure> {
        let action = Action::Write { path: "/sys/reset".into(), value: "1".into() };
        controller.act(device, &action, Instant::now() + Duration::from_millis(ms))
    }

    #[test]
    fn action_that_hangs_is_given_up_at_its_deadline() {
        assert_eq!(write(&controller("exec sleep 600"), "card", 50), Err(Failure::TimedOut));
    }

    #[test]
    fn device_gets_no_second_action_until_a_stuck_one_has_ended() {
        let controller = controller(r"printf '\0\0\0\0'");
        let stuck = Command::new("sleep").arg("600").spawn().unwrap();
        controller.stuck().push(("card".into(), stuck));
        let refusal = write(&controller, "card", 60_000).unwrap_err().to_string();
        assert!(refusal.contains("is stuck in its driver"), "{refusal}");
        assert_eq!(write(&controller, "other", 60_000), Ok(Vec::new()));

        for (_, child) in controller.stuck().iter_mut() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
        assert_eq!(write(&controller, "card", 60_000), Ok(Vec::new()));
    }

    #[test]
    fn process_that_dies_or_answers_at_the_wrong_length_is_a_failure() {
        for script in ["kill -KILL $$", r"printf '\0\0\0\0more'"] {
            let failure = write(&controller(script), "card", 60_000).unwrap_err().to_string();
            assert!(failure.contains("it gave no answer"), "{failure}");
        }
    }
}
