//! The kinds of kernel that a test runs on, and the cgroups that it makes.
//!
//! Each run has a mount namespace of its own, in which the other cgroup version is unmounted. So
//! the daemon finds out by itself what it has, and its pins go with the namespace.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount_change};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::{Rig, until};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    V2,
    /// With every fallback for older kernels forced.
    OldV2,
    V1,
    /// Needs no privilege.
    Advisory,
}

/// For a test that needs root, but nothing that differs between kernels.
pub const NEW_V2: &[Kernel] = &[Kernel::V2];
pub const V2: &[Kernel] = &[Kernel::V2, Kernel::OldV2];
pub const ENFORCING: &[Kernel] = &[Kernel::V2, Kernel::OldV2, Kernel::V1];
pub const EVERY: &[Kernel] = &[Kernel::V2, Kernel::OldV2, Kernel::V1, Kernel::Advisory];
/// For a test that is not about isolation.
pub const ANY: &[Kernel] = &[Kernel::Advisory];

const OLD: &str = "isolation.disable = ['ancestor-cgroup-id', 'cgroup-kill', 'current-process', 'peer-pidfd', 'pidfd-exit', 'pinned-links']\n";

pub fn skip(why: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    assert!(std::env::var_os("HOSTLER_NO_SKIP").is_none(), "cannot run {test}: {why}");
    // The test runner would capture and hide what `eprintln!` writes.
    std::io::stderr().write_all(format!("skipped {test}: {why}\n").as_bytes()).unwrap();
}

/// Reports the test as skipped if the user is not root.
pub fn has_root() -> bool {
    let root = rustix::process::geteuid().is_root();
    if !root {
        skip("it needs root");
    }
    root
}

/// Runs a test on each of these kernels that this machine and user can provide.
pub fn on(kernels: &[Kernel], test: impl Fn(&mut Rig) + Sync) {
    fill_compile_cache();
    for &kernel in kernels {
        let name = format!("{} on {kernel:?}", std::thread::current().name().unwrap_or_default());
        let run = || match prepare(kernel) {
            Ok(mut rig) => test(&mut rig),
            Err(why) => skip(&why),
        };
        // A thread of its own, because the namespace is that thread's.
        std::thread::scope(|scope| {
            drop(std::thread::Builder::new().name(name).spawn_scoped(scope, run).unwrap())
        });
    }
}

/// On an empty cache, each of the first tests would otherwise compile the same plugins.
fn fill_compile_cache() {
    static FILLED: OnceLock<()> = OnceLock::new();
    FILLED.get_or_init(|| _ = prepare(Kernel::Advisory).unwrap().start());
}

fn prepare(kernel: Kernel) -> Result<Rig, String> {
    if kernel == Kernel::Advisory {
        return Ok(Rig::new(kernel, None, "isolation.mode = 'advisory'\n"));
    }
    // SAFETY: this leaves the descriptor table shared, which is what other threads rely on.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.map_err(|e| format!("it needs root ({e})"))?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    let (wanted, other) = if kernel == Kernel::V1 { ("devices", "") } else { ("", "devices") };
    let own = Cgroup::below_own(wanted)?;
    mount_point(other).iter().for_each(|point| unmount(point));
    if kernel == Kernel::V2 {
        mount("bpf", "/sys/fs/bpf".as_ref(), c"");
    }
    let client_cgroup = if kernel == Kernel::V1 { own.clone() } else { own.child("clients") };
    let mut rig =
        Rig::new(kernel, Some(client_cgroup), if kernel == Kernel::OldV2 { OLD } else { "" });
    rig.root = (kernel != Kernel::V1).then_some(Root { cgroup: own, covered: None });
    Ok(rig)
}

/// The cgroup above the client cgroup, which can stand in for the root of cgroup v2.
pub(super) struct Root {
    pub cgroup: Cgroup,
    /// The machine's mount point, once a tmpfs covers it.
    covered: Option<PathBuf>,
}

impl Root {
    pub fn is_in_place(&self) -> bool {
        self.covered.is_some()
    }

    /// Leaves this cgroup as the only mount of cgroup v2, at the path that it had.
    pub fn put_in_place(&mut self) {
        let (point, folder) = (mount_point("").unwrap(), File::open(&self.cgroup.path).unwrap());
        mount("tmpfs", &point, c"mode=755");
        fs::create_dir_all(&self.cgroup.path).unwrap();
        let source = format!("/proc/thread-self/fd/{}", folder.as_raw_fd());
        rustix::mount::mount_bind(source, &self.cgroup.path).unwrap();
        self.covered = Some(point);
    }

    pub fn destroy(&self) {
        self.covered.iter().for_each(|point| unmount(point));
        self.cgroup.destroy();
    }
}

/// Only in a test's own namespace.
pub fn mount(kind: &str, point: &Path, options: &std::ffi::CStr) {
    rustix::mount::mount(kind, point, kind, MountFlags::empty(), options).unwrap();
}

pub(super) fn unmount(point: &Path) {
    let _ = rustix::mount::unmount(point, UnmountFlags::DETACH);
}

/// Where a v1 controller is mounted, or cgroup v2 for "".
fn mount_point(controller: &str) -> Option<PathBuf> {
    let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
    mounts.lines().find_map(|line| match Vec::from_iter(line.split(' '))[..] {
        [_, point, "cgroup2", ..] if controller.is_empty() => Some(point.into()),
        [_, point, "cgroup", options, ..] if options.split(',').any(|o| o == controller) => {
            Some(point.into())
        }
        _ => None,
    })
}

/// A cgroup that a test made.
#[derive(Clone, Debug)]
pub struct Cgroup {
    pub path: PathBuf,
    /// Its path from the root, as the configuration names it.
    pub name: String,
}

impl Cgroup {
    fn below_own(controller: &str) -> Result<Self, String> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let what = if controller.is_empty() {
            "cgroup v2".into()
        } else {
            format!("cgroup v1's {controller}")
        };
        let point = mount_point(controller).ok_or(format!("{what} is not mounted"))?;
        let table = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own =
            table.lines().find_map(|line| line.split_once(&format!(":{controller}:/"))).unwrap().1;
        let leaf =
            format!("hostler-test-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        let name = Path::new(own).join(leaf).to_str().unwrap().to_owned();
        fs::create_dir(point.join(&name))
            .map_err(|e| format!("it needs to write to {what} ({e})"))?;
        Ok(Self { path: point.join(&name), name })
    }

    pub fn child(&self, name: &str) -> Self {
        fs::create_dir(self.path.join(name)).unwrap();
        Self { path: self.path.join(name), name: format!("{}/{name}", self.name) }
    }

    pub fn write(&self, file: &str, text: impl ToString) {
        fs::write(self.path.join(file), text.to_string()).unwrap();
    }

    /// The cgroups directly below it.
    pub fn children(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
    }

    /// Lets a user make cgroups in it and move their processes about, as systemd does.
    pub fn delegate(&self, uid: u32) {
        for path in [self.path.clone(), self.path.join("cgroup.procs")] {
            std::os::unix::fs::chown(path, Some(uid), Some(uid)).unwrap();
        }
    }

    /// Where a daemon has vacated it, the command starts beside its other processes.
    pub fn start_in(&self, command: &mut Command) {
        let open = |file| File::options().write(true).open(self.path.join(file));
        let procs = open("hostler-0/cgroup.procs").or_else(|_| open("cgroup.procs")).unwrap();
        // SAFETY: between fork and exec it makes one `write` call, and allocates nothing.
        unsafe { command.pre_exec(move || (&procs).write_all(b"0")) };
    }

    pub fn destroy(&self) {
        until("the test's cgroups are removed", || {
            self.children()
                .into_iter()
                .for_each(|path| Self { path, name: String::new() }.destroy());
            for pid in
                fs::read_to_string(self.path.join("cgroup.procs")).unwrap_or_default().lines()
            {
                let _ = kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL);
            }
            fs::remove_dir(&self.path).is_ok() || !self.path.exists()
        });
    }
}

/// Holds a process as a stuck driver does: not even SIGKILL ends it until this is dropped.
pub struct Freezer(Cgroup);

impl Freezer {
    /// Reports the test as skipped if there is no freezer cgroup.
    pub fn hold(pid: i32) -> Option<Self> {
        let cgroup = Cgroup::below_own("freezer").inspect_err(|why| skip(why)).ok()?;
        cgroup.write("cgroup.procs", pid);
        cgroup.write("freezer.state", "FROZEN");
        let state = || fs::read_to_string(cgroup.path.join("freezer.state")).unwrap();
        until("the process is frozen", || state() == "FROZEN\n");
        Some(Self(cgroup))
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        self.0.write("freezer.state", "THAWED");
        self.0.destroy();
    }
}
