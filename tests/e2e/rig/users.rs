//! What the daemon's users type.

use std::os::unix::process::CommandExt;
use std::process::Command;

use super::{Cgroup, Job, Ran, Rig};

/// Users that need not exist.
pub const ALICE: u32 = 61001;
pub const BOB: u32 = 61002;

impl Rig {
    /// A shell command that starts in the client cgroup. Without a `user`, it has the test's uid.
    pub fn shell(&self, user: Option<u32>, line: &str) -> Command {
        let mut command = self.command("sh".as_ref());
        command.arg("-c").arg(format!("exec {line}"));
        // A runner keeps its files here, and must leave the machine's systemd alone.
        let state = self.path(&format!("homes/{}", user.unwrap_or(0)));
        command.env("XDG_STATE_HOME", state).env("HOSTLER_LINGER", "no");
        if let Some(uid) = user {
            command.uid(uid).gid(uid);
        }
        if let Some(client_cgroup) = &self.client_cgroup {
            client_cgroup.start_in(&mut command);
        }
        command
    }

    /// The same, but it starts in this cgroup.
    pub fn shell_in(&self, cgroup: &Cgroup, user: Option<u32>, line: &str) -> Command {
        let mut command = self.shell(user, line);
        cgroup.start_in(&mut command);
        command
    }

    /// Runs a command in this cgroup, and returns once the shell that it ends in is running.
    #[track_caller]
    pub fn start_shell_in(&self, cgroup: &Cgroup, user: Option<u32>, line: &str) -> Job {
        Job::spawn(self.shell_in(cgroup, user, line)).started()
    }

    /// A running shell that has no lease.
    pub fn login(&self, user: Option<u32>) -> Job {
        Job::spawn(self.shell(user, "sh")).started()
    }

    /// Runs `hostler` to its end.
    pub fn hostler(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.shell(None, &format!("hostler {arguments}")))
    }

    pub fn hostler_as(&self, uid: u32, arguments: &str) -> Ran {
        Ran::of(&mut self.shell(Some(uid), &format!("hostler {arguments}")))
    }

    /// Runs a command that needs no daemon, with the configuration so far and these lines.
    pub fn offline(&self, arguments: &str, lines: &str) -> Ran {
        self.put("alone.toml", format!("{}{lines}\n", self.config), 0o644);
        let mut command = self.shell(None, &format!("hostler {arguments} --config alone.toml"));
        Ran::of(command.env("FAKE_NVML", self.path("fake-nvml")))
    }

    /// What `hostler status` prints, with each sentence on one line.
    pub fn status_text(&self) -> String {
        self.hostler("status").succeeded().stdout.replace("\n    ", " ")
    }

    /// `hostler run FLAGS -- sh`, once its lease is listed.
    pub fn submit(&self, flags: &str) -> Job {
        self.submit_as(None, flags)
    }

    pub fn submit_as(&self, user: Option<u32>, flags: &str) -> Job {
        let job = Job::spawn(self.shell(user, &format!("hostler run {flags} -- sh")));
        self.until("the job's lease is listed", |s| {
            s.leases.iter().any(|l| l.pid == Some(job.pid()))
        });
        job
    }

    /// The same, once it runs.
    pub fn run(&self, flags: &str) -> Job {
        self.submit(flags).started()
    }

    pub fn run_as(&self, uid: u32, flags: &str) -> Job {
        self.submit_as(Some(uid), flags).started()
    }

    /// Makes a process compute on a simulated GPU.
    #[track_caller]
    pub fn compute(&self, device: u32, pid: i32, flags: &str) {
        self.hostler(&format!("sim use {device} --pid {pid} {flags}")).succeeded();
    }
}
