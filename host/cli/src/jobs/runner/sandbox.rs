//! What confines a process beyond its user's own limits, such as a container. A runner passes its
//! confinement on to its jobs, so it must have just that of their submitter.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use hostler_linux::Process;

use super::systemd::own_cgroups;

const NAMESPACES: [&str; 7] = ["cgroup", "ipc", "mnt", "net", "pid", "user", "uts"];

/// Tells two sandboxes apart, until the next boot.
#[derive(Hash)]
pub struct Sandbox {
    namespaces: [Option<PathBuf>; 7],
    /// The device and the inode of the root folder.
    root: Option<(u64, u64)>,
    /// The lines of `/proc/self/status` about privileges and system calls.
    restrictions: Vec<String>,
}

impl Sandbox {
    pub fn of_this_process() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let restricts = |line: &&str| line.starts_with("NoNewPrivs") || line.starts_with("Seccomp");
        Self {
            namespaces: NAMESPACES.map(|kind| fs::read_link(format!("/proc/self/ns/{kind}")).ok()),
            root: fs::metadata("/").ok().map(|root| (root.dev(), root.ino())),
            restrictions: status.lines().filter(restricts).map(Into::into).collect(),
        }
    }
}

/// Whether this process is confined in a way that an ordinary login is not. Unlike [`Sandbox`],
/// this means the same after a reboot.
pub fn is_confined(socket: &Path) -> bool {
    // In a container with its own pids, the kernel gives no pid for a daemon that is outside it.
    let daemon = UnixStream::connect(socket);
    if daemon.is_ok_and(|daemon| Process::peer_pid(daemon.as_fd()).is_none()) {
        return true;
    }
    // A mount's id belongs to one namespace, and every user may read those of the first process.
    let first_mount = |process| {
        let mounts = fs::read_to_string(format!("/proc/{process}/mountinfo")).ok()?;
        Some(mounts.split_once(' ')?.0.to_owned())
    };
    let cgroups = own_cgroups();
    let cgroup =
        Path::new(cgroups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/"));
    // Every process of the user's is under the limits of these.
    let is_shared = |name: &str| name.ends_with(".slice") || name.starts_with("user@");
    let is_own = |it: &&Path| it.file_name().is_some_and(|it| !is_shared(&it.to_string_lossy()));
    rustix::thread::no_new_privs().unwrap_or(false)
        || first_mount("1").is_some_and(|first| Some(first) != first_mount("self"))
        || cgroup.ancestors().filter(is_own).any(is_limited)
}

/// Whether a cgroup, which is named by its path in the hierarchy, limits memory or CPU time.
pub fn is_limited(cgroup: &Path) -> bool {
    let folder = Path::new("/sys/fs/cgroup").join(cgroup.strip_prefix("/").unwrap_or(cgroup));
    let limits = ["memory.max", "memory.high", "memory.swap.max", "cpu.max"]
        .map(|it| fs::read_to_string(folder.join(it)));
    limits.iter().flatten().any(|limit| !limit.starts_with("max"))
}
