//! A container as a job. Its runtime names the process, and has mostly made it a cgroup already.
//!
//! That cgroup is borrowed: whatever the engine starts in the container later joins it, and would
//! miss one of ours below it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hostler_core::LeaseId;

use crate::cgroup::{Cgroup, Version};
use crate::error::{Error, Result};
use crate::{Caller, Feature, Isolator, Process};

impl Isolator {
    /// The first process of the container `id`, as the user `uid` at the other end of a socket
    /// names it. The error's kind is `PermissionDenied` or `NotFound` if the naming is at fault.
    pub fn container(
        &self,
        socket: BorrowedFd<'_>,
        uid: u32,
        id: &str,
        pid: i32,
    ) -> Result<Caller> {
        let refuse = |kind, cause: &str| Error {
            action: format!("lease devices to process {pid}"),
            cause: io::Error::new(kind, cause),
        };
        let hook = Process::peer(socket, self.uses(Feature::PeerPidfd))?;
        let numbers = status(&hook).and_then(|status| status.nspid);
        if numbers.is_none_or(|numbers| numbers.len() > 1) {
            let cause = "the runtime numbers it in another PID namespace than the daemon's";
            return Err(refuse(ErrorKind::PermissionDenied, cause));
        }
        if pid.cast_unsigned() == std::process::id() {
            return Err(refuse(ErrorKind::PermissionDenied, "it is the daemon"));
        }
        let process = Process::open(pid)?;
        let process = process.ok_or_else(|| refuse(ErrorKind::NotFound, "it does not run"))?;
        // Not even an admin: the lease's end kills the process.
        if uid != 0 && !belongs_to(&process, uid) {
            return Err(refuse(ErrorKind::PermissionDenied, "it is another user's"));
        }
        let mut caller = self.locate(process, uid)?;
        if let Some(cgroup) = &caller.cgroup
            && self.is_own(cgroup, uid, id)
            && cgroup.pids()? == [pid]
        {
            caller.loan = self.loans.take(cgroup.id);
        }
        Ok(caller)
    }

    /// Whether a cgroup was made for this container, so that nobody else will be put in it.
    fn is_own(&self, cgroup: &Cgroup, uid: u32, id: &str) -> bool {
        // Under systemd, crun puts the process one level below the container's scope.
        let mut places = cgroup.path.ancestors().take(2);
        let names = Vec::from_iter(places.clone().filter_map(|it| it.file_name()?.to_str()));
        let named = names.iter().any(|name| name.contains(id));
        let a_jobs = names.first().is_some_and(|name| self.lease_named(name).is_some());
        // A user chooses the id, so the name proves nothing. And on cgroup v1 our rules would
        // replace those that root has put there.
        let delegated = self.version() == Ok(Version::V2)
            && places.any(|path| path.metadata().is_ok_and(|it| it.uid() == uid));
        named && !a_jobs && (uid == 0 || delegated)
    }
}

/// `None` unless the process outlives the reading, which is what makes its number its own.
fn status(process: &Process) -> Option<procfs::process::Status> {
    let status = procfs::process::Process::new(process.id().pid).and_then(|it| it.status());
    status.ok().filter(|_| !process.has_ended())
}

/// It runs as the user, or in a user namespace where the kernel lets them do anything to it.
fn belongs_to(process: &Process, uid: u32) -> bool {
    status(process).is_some_and(|it| [it.ruid, it.euid, it.suid] == [uid; 3])
        || (namespace_owner(process).is_ok_and(|owner| owner == uid) && !process.has_ended())
}

/// Who made the outermost user namespace that a process is in, below the daemon's own.
#[allow(unsafe_code)]
fn namespace_owner(process: &Process) -> io::Result<u32> {
    let own = std::fs::metadata("/proc/self/ns/user")?.ino();
    let mut namespace = File::open(format!("/proc/{}/ns/user", process.id().pid))?;
    loop {
        // SAFETY: it takes no argument. It fails for the daemon's own namespace, which ends the walk.
        let parent = match unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_PARENT) } {
            ..0 => return Err(io::Error::last_os_error()),
            // SAFETY: the kernel has just made this descriptor for us, so nothing else owns it.
            parent => unsafe { File::from_raw_fd(parent) },
        };
        if parent.metadata()?.ino() == own {
            break;
        }
        namespace = parent;
    }
    let mut owner: libc::uid_t = 0;
    // SAFETY: the kernel writes one `uid_t` there.
    match unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_OWNER_UID, &raw mut owner) } {
        0 => Ok(owner),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The borrowed cgroups by id, each with its lease once it has one. Their names do not tell.
#[derive(Clone, Debug, Default)]
pub(crate) struct Loans(Arc<Mutex<BTreeMap<u64, Option<LeaseId>>>>);

/// While this lasts, no other job borrows the cgroup.
#[derive(Debug)]
pub(crate) struct Loan {
    loans: Loans,
    cgroup: u64,
}

impl Loans {
    pub fn take(&self, cgroup: u64) -> Option<Loan> {
        let mut all = self.all();
        let Entry::Vacant(place) = all.entry(cgroup) else { return None };
        place.insert(None);
        Some(Loan { loans: self.clone(), cgroup })
    }

    pub fn lease_of(&self, cgroup: u64) -> Option<LeaseId> {
        *self.all().get(&cgroup)?
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<u64, Option<LeaseId>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Loan {
    pub fn assign(&self, lease: LeaseId) {
        self.loans.all().insert(self.cgroup, Some(lease));
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.loans.all().remove(&self.cgroup);
    }
}
