//! Another user's processes, which have nothing to do with the daemon.

use std::fs::File;
use std::io::PipeWriter;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// A user who need not exist.
const STRANGER: u32 = 61002;

/// Its processes end when it is dropped, because their input closes.
pub struct Crowd {
    input: Option<PipeWriter>,
    members: Vec<Child>,
}

impl Crowd {
    /// Processes that sleep, each with this many descriptors of `/dev/null`.
    pub fn asleep(processes: usize, descriptors: usize) -> Result<Self> {
        Self::start(Command::new("cat"), processes, descriptors)
    }

    /// The same, but they wake every 2 ms.
    pub fn awake(processes: usize, descriptors: usize) -> Result<Self> {
        let mut shell = Command::new("bash");
        shell.args(["-c", "while read -t 0.002; (($? > 128)); do :; done"]);
        Self::start(shell, processes, descriptors)
    }

    fn start(mut command: Command, processes: usize, descriptors: usize) -> Result<Self> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let ((reader, writer), null) = (std::io::pipe()?, File::open("/dev/null")?);
        // Unlike the standard library's, these copies are inherited.
        let _copies: Vec<_> =
            (0..descriptors).map(|_| rustix::io::dup(&null)).collect::<Result<_, _>>()?;
        command.uid(STRANGER).gid(STRANGER).current_dir("/").stdin(reader).stdout(Stdio::null());
        let mut crowd = Self { input: Some(writer), members: Vec::new() };
        for _ in 0..processes {
            crowd.members.push(command.spawn()?);
        }
        Ok(crowd)
    }

    /// Counts the descriptors, and fails if a process has ended.
    pub fn descriptors(&mut self) -> Result<usize> {
        let count = |member: &mut Child| {
            ensure!(member.try_wait()?.is_none(), "a process of the crowd has ended");
            Ok(procfs::process::Process::new(member.id().cast_signed())?.fd_count()?)
        };
        self.members.iter_mut().map(count).sum()
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        self.input = None;
        self.members.iter_mut().for_each(|member| drop(member.wait()));
    }
}
