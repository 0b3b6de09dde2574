//! What a job inherits from the `hostler submit` that queued it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::Mode;
use rustix::process::{self, Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

const LIMITS: [(&str, Resource); 16] = [
    ("as", Resource::As),
    ("core", Resource::Core),
    ("cpu", Resource::Cpu),
    ("data", Resource::Data),
    ("fsize", Resource::Fsize),
    ("locks", Resource::Locks),
    ("memlock", Resource::Memlock),
    ("msgqueue", Resource::Msgqueue),
    ("nice", Resource::Nice),
    ("nofile", Resource::Nofile),
    ("nproc", Resource::Nproc),
    ("rss", Resource::Rss),
    ("rtprio", Resource::Rtprio),
    ("rttime", Resource::Rttime),
    ("sigpending", Resource::Sigpending),
    ("stack", Resource::Stack),
];
/// These describe the job that submits, if one does, and not the new job.
const OWN_VARIABLES: [&str; 4] =
    [hostler_linux::MARK, "HOSTLER_LEASE", "HOSTLER_ARRAY_ID", "HOSTLER_ARRAY_INDEX"];

/// The field names are a stored format.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub folder: OsString,
    environment: Vec<(OsString, OsString)>,
    umask: u32,
    /// The soft and the hard limit. `None` is no limit.
    limits: BTreeMap<String, [Option<u64>; 2]>,
    nice: i32,
    cpus: Vec<usize>,
    pub gid: u32,
    groups: Vec<u32>,
    /// Whether the submitter was in a sandbox, or under limits of a cgroup of its own.
    pub confined: bool,
}

/// What a process without privilege cannot change or take back. A job therefore needs a runner that
/// has the same.
#[derive(Hash)]
pub struct Fixed {
    gid: u32,
    groups: Vec<u32>,
    hard_limits: [Option<u64>; 16],
    nice: i32,
}

impl Fixed {
    pub fn of_this_process() -> Self {
        let mut groups =
            Vec::from_iter(process::getgroups().into_iter().flatten().map(|it| it.as_raw()));
        groups.sort_unstable();
        Self {
            gid: process::getegid().as_raw(),
            groups,
            hard_limits: LIMITS.map(|(_, resource)| getrlimit(resource).maximum),
            nice: process::getpriority_process(None).unwrap_or(0),
        }
    }
}

/// Keeps the soft limits of the submitter that started the runner from binding the runner itself.
pub fn lift_soft_limits() {
    for resource in [Resource::As, Resource::Cpu, Resource::Data, Resource::Fsize, Resource::Nofile]
    {
        let maximum = getrlimit(resource).maximum;
        // The runner can work without.
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}

impl Settings {
    pub fn of_this_process(folder: PathBuf, socket: &Path) -> Self {
        // The mask can be read only by setting it.
        let umask = process::umask(Mode::from_raw_mode(0o077));
        process::umask(umask);
        let limit = |(name, resource): (&str, _)| {
            let Rlimit { current, maximum } = getrlimit(resource);
            (name.to_owned(), [current, maximum])
        };
        let cpus = sched_getaffinity(None).unwrap_or_default();
        let Fixed { gid, groups, nice, .. } = Fixed::of_this_process();
        let is_inherited = |(name, _): &(OsString, _)| OWN_VARIABLES.iter().all(|own| name != own);
        Self {
            folder: folder.into(),
            environment: std::env::vars_os().filter(is_inherited).collect(),
            umask: umask.as_raw_mode(),
            limits: LIMITS.map(limit).into(),
            cpus: (0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)).collect(),
            nice,
            gid,
            groups,
            confined: super::sandbox::is_confined(socket),
        }
    }

    pub fn variable(&self, name: &str) -> Option<&OsString> {
        self.environment.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    pub fn give_environment(&self, command: &mut Command) {
        command.env_clear().envs(self.environment.iter().map(|(name, value)| (name, value)));
    }

    pub fn set_umask(&self) {
        process::umask(Mode::from_raw_mode(self.umask));
    }

    /// Gives this process the submitter's CPUs and priority, and lists what differs even so. Only a
    /// runner that was started again from elsewhere, as after a reboot, can differ.
    pub fn set_scheduling(&self) -> Vec<String> {
        let mut cpus = CpuSet::new();
        self.cpus.iter().for_each(|&cpu| cpus.set(cpu));
        let now = Fixed::of_this_process();
        let lost = self.groups.iter().filter(|it| !now.groups.contains(it) && **it != now.gid);
        let mut differences =
            Vec::from_iter(lost.map(|group| format!("membership of group {group}")));
        if now.gid != self.gid {
            differences.push(format!("primary group {}", self.gid));
        }
        if sched_setaffinity(None, &cpus).is_err() {
            differences.push("CPUs".into());
        }
        if process::setpriority_process(None, self.nice).is_err() {
            differences.push(format!("nice value of {}", self.nice));
        }
        let soft_limits =
            LIMITS.iter().filter_map(|&(name, it)| Some((name, it, self.limits.get(name)?[0])));
        let beyond =
            soft_limits.filter(|&(_, it, soft)| lower(soft, getrlimit(it).maximum) != soft);
        differences.extend(beyond.map(|(name, ..)| format!("limit {name}")));
        differences
    }

    /// This comes last before the command, since the limits may leave this program too little.
    pub fn set_limits(&self) -> io::Result<()> {
        for (name, resource) in LIMITS {
            let Some(&[soft, hard]) = self.limits.get(name) else { continue };
            let maximum = lower(hard, getrlimit(resource).maximum);
            setrlimit(resource, Rlimit { current: lower(soft, maximum), maximum })?;
        }
        Ok(())
    }
}

fn lower(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    one.into_iter().chain(other).min()
}
