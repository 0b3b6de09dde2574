//! The processes of one lease: keeping them to its devices, and seeing them gone.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use hostler_core::DeviceNumber;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::borrowed::BorrowGuard;
use crate::bpf::Filter;
use crate::cgroup::{Cgroup, Version, controllers};
use crate::description::{is_exiting, stat_of};
use crate::error::{Error, Result};
use crate::exit::{ExitStatus, ExitWatch};
use crate::process_tree::ProcessTree;
use crate::rules::{self, Rules};
use crate::stderr::Origin;
use crate::{Process, ProcessId};

/// What is stored to find a job again after a restart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRecord {
    /// The process that asked for the lease, and became the command.
    pub process: ProcessId,
    /// That process's uid. If an admin asked, it need not be that of the lease's user.
    pub uid: u32,
    pub cgroup: Option<CgroupRecord>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CgroupRecord {
    pub version: Version,
    pub path: PathBuf,
    /// `None` in the record that is stored before the cgroup is made.
    pub id: Option<u64>,
    /// A container's runtime made it, and will remove it.
    #[serde(default)]
    pub borrowed: bool,
}

/// How a job's processes are held together.
#[derive(Debug)]
pub(crate) enum Containment {
    /// The filter is missing if a daemon without the privilege has found the job again.
    V2 {
        cgroup: Cgroup,
        filter: Option<Arc<Filter>>,
    },
    V1 {
        cgroup: Cgroup,
        rules: Mutex<Rules>,
    },
    /// Without a cgroup, the processes are found by a mark in their environment and by descent.
    ProcessTree(ProcessTree),
    /// The cgroup was removed while the daemon was down, so nothing was left in it.
    Removed,
}

/// Its methods may block, except `allow`, those for its exit status, and the accessors.
#[derive(Debug)]
pub struct Job {
    pub(crate) record: JobRecord,
    /// `None` if it ended while the daemon was down.
    pub(crate) process: Option<Process>,
    pub(crate) exit: ExitWatch,
    pub(crate) containment: Containment,
    /// The ids of the cgroups above it that its user cannot leave.
    pub(crate) inescapable: Vec<u64>,
    pub(crate) use_cgroup_kill: bool,
    pub(crate) stderr: Option<Origin>,
    pub(crate) _borrow: Option<BorrowGuard>,
}

impl Job {
    pub fn record(&self) -> &JobRecord {
        &self.record
    }

    /// The process whose end ends the lease.
    pub fn process(&self) -> Option<&Process> {
        self.process.as_ref()
    }

    /// Where the first process's standard error went, for when that process is gone.
    pub fn stderr(&self) -> Option<&Origin> {
        self.stderr.as_ref()
    }

    pub fn has_ended(&self) -> bool {
        self.process().is_none_or(Process::has_ended)
    }

    /// Call it before the command starts. Older kernels tell only those who were listening.
    pub fn listen_for_exit(&self) {
        self.exit.listen();
    }

    /// How the first process ended. It stays pending for at most a moment after that.
    pub fn exit_status(&self) -> ExitStatus {
        self.exit.status(self.process())
    }

    pub fn cgroup_id(&self) -> Option<u64> {
        self.record.cgroup.as_ref()?.id
    }

    pub fn borrows_cgroup(&self) -> bool {
        self.record.cgroup.as_ref().is_some_and(|cgroup| cgroup.borrowed)
    }

    /// The value of [`MARK`](crate::MARK) that the job must run with, if it has no cgroup.
    pub fn mark(&self) -> Option<&str> {
        match &self.containment {
            Containment::ProcessTree(tree) => Some(&tree.mark),
            _ => None,
        }
    }

    pub(crate) fn cgroup_v2(&self) -> Option<&Cgroup> {
        if let Containment::V2 { cgroup, .. } = &self.containment { Some(cgroup) } else { None }
    }

    /// The job's cgroup and the BPF filter, if this daemon confines the job with one.
    pub(crate) fn filtered(&self) -> Option<(&Cgroup, &Filter)> {
        match &self.containment {
            Containment::V2 { cgroup, filter: Some(filter) } => Some((cgroup, filter)),
            _ => None,
        }
    }

    fn cgroup(&self) -> Option<(&Cgroup, Version)> {
        match &self.containment {
            Containment::V2 { cgroup, .. } => Some((cgroup, Version::V2)),
            Containment::V1 { cgroup, .. } => Some((cgroup, Version::V1)),
            Containment::ProcessTree(_) | Containment::Removed => None,
        }
    }

    /// Makes `allowed` the only guarded nodes that the job can open.
    pub fn allow(
        &self,
        guarded: &BTreeSet<DeviceNumber>,
        allowed: &BTreeSet<DeviceNumber>,
    ) -> Result<()> {
        match &self.containment {
            Containment::V2 { cgroup, filter: Some(filter) } => filter.grant(cgroup.id, allowed),
            Containment::V2 { filter: None, .. } => {
                let cause = "the job is under cgroup v2, which this daemon does not use";
                Err(Error::new("update the device filter", cause))
            }
            Containment::V1 { cgroup, rules } => {
                rules.lock().unwrap_or_else(PoisonError::into_inner).apply(cgroup, guarded, allowed)
            }
            Containment::ProcessTree(_) | Containment::Removed => Ok(()),
        }
    }

    /// Whether the kernel shows that it has been given devices, whatever a store says.
    pub fn was_granted(&self) -> bool {
        match &self.containment {
            Containment::V2 { cgroup, filter: Some(filter) } => filter.grants_any(cgroup.id),
            Containment::V1 { cgroup, .. } => rules::grant_any(cgroup),
            _ => false,
        }
    }

    /// The processes that are left. The first counts even if it has left the cgroup.
    pub fn pids(&self) -> Result<BTreeSet<i32>> {
        let mut pids = BTreeSet::new();
        if let Some((cgroup, _)) = self.cgroup() {
            pids.extend(cgroup.pids()?);
        }
        if let Containment::ProcessTree(tree) = &self.containment {
            pids.extend(tree.members()?.iter().map(|member| member.pid));
        }
        pids.extend((!self.has_ended()).then_some(self.record.process.pid));
        Ok(pids)
    }

    /// Notes the new processes of the jobs that have no cgroup. Call it often, because a child is
    /// known by its descent only while its parent lives.
    pub fn follow_descendants<'a>(jobs: impl Iterator<Item = &'a Self>) -> Result<()> {
        let trees = jobs.filter_map(|job| match &job.containment {
            Containment::ProcessTree(tree) => Some(tree),
            _ => None,
        });
        ProcessTree::follow(&Vec::from_iter(trees))
    }

    /// Whether the first process lives on outside the job's cgroup, where nothing confines it.
    pub fn has_left_cgroup(&self) -> Result<bool> {
        let inside = match (self.cgroup(), &self.containment) {
            (Some((cgroup, _)), _) => cgroup.pids()?.contains(&self.record.process.pid),
            (None, containment) => !matches!(containment, Containment::Removed),
        };
        // An exiting process leaves its cgroup a moment before it has ended.
        let is_running = || stat_of(self.record.process.pid).is_ok_and(|stat| !is_exiting(&stat));
        Ok(!inside && is_running() && !self.has_ended())
    }

    /// Calls `act` for each process, but never for one that has reused a member's pid.
    pub(crate) fn for_each(&self, act: impl Fn(&Process) -> Result<()>) -> Result<()> {
        /// A job may have more processes than the daemon may have descriptors.
        const AT_ONCE: usize = 256;
        let mut result = Ok(());
        for pids in Vec::from_iter(self.pids()?).chunks(AT_ONCE) {
            let opened: Vec<_> =
                pids.iter().map(|&pid| Process::open(pid)).collect::<Result<_>>()?;
            let still = self.pids()?;
            for process in opened.iter().flatten().filter(|p| still.contains(&p.id().pid)) {
                result = result.and(act(process));
            }
        }
        result
    }

    pub fn terminate(&self) -> Result<()> {
        self.for_each(Process::terminate)
    }

    /// Sends SIGKILL. Without `cgroup.kill` a fork can slip past, so call it until none is left.
    pub fn kill(&self) -> Result<()> {
        if self.use_cgroup_kill
            && let Some(cgroup) = self.cgroup_v2()
        {
            match cgroup.write("cgroup.kill", "1") {
                Err(error) if error.is(Errno::NOENT) || error.is(Errno::NODEV) => {}
                killed => return killed.and(self.process().map_or(Ok(()), Process::kill)),
            }
        }
        self.for_each(Process::kill)
    }

    /// Removes every trace of the job if its last process is gone, and says whether it is.
    pub fn clear(&self) -> Result<bool> {
        match self.containment {
            _ if !self.has_ended() => Ok(false),
            Containment::ProcessTree(_) => Ok(self.pids()?.is_empty()),
            _ if !self.borrows_cgroup() => self.remove_cgroup(),
            _ => match self.cgroup() {
                Some((cgroup, version)) if cgroup.is_populated(version)? => Ok(false),
                _ => self.release_borrowed_cgroup().map(|()| true),
            },
        }
    }

    /// Puts the processes back where they came from, for a job that never had a device. False if
    /// one is still on its way out.
    pub fn unconfine(&self) -> Result<bool> {
        if self.borrows_cgroup() {
            return self.release_borrowed_cgroup().map(|()| true);
        }
        if self.remove_cgroup()? {
            return Ok(true);
        }
        if let Some((cgroup, _)) = self.cgroup()
            && let Some(parent) = cgroup.parent()?
        {
            // The first process may have moved on to a cgroup with limits of its own.
            self.for_each(|process| match cgroup.pids()?.contains(&process.id().pid) {
                true => parent
                    .admit(process)
                    .or_else(|e| if process.has_ended() { Ok(()) } else { Err(e) }),
                false => Ok(()),
            })?;
        }
        self.remove_cgroup()
    }

    /// Attaches the lease's program, unless the cgroup has it already.
    pub(crate) fn attach_filter(&self) -> Result<()> {
        self.filtered().map_or(Ok(()), |(cgroup, filter)| filter.confine(cgroup))
    }

    fn release_borrowed_cgroup(&self) -> Result<()> {
        self.filtered().map_or(Ok(()), |(cgroup, filter)| filter.detach_from_borrowed(cgroup))
    }

    fn remove_cgroup(&self) -> Result<bool> {
        if let Some((cgroup, version)) = self.cgroup()
            && !cgroup.remove(version)?
        {
            return Ok(false);
        }
        if let Some((cgroup, filter)) = self.filtered() {
            filter.forget(cgroup.id)?;
        }
        // An earlier daemon may have died just after it removed the cgroup.
        if let (Containment::Removed, Some(record)) = (&self.containment, &self.record.cgroup)
            && let Some(Ok(Some(parent))) = record.path.parent().map(Cgroup::open)
        {
            controllers::try_to_restore(&parent);
        }
        Ok(true)
    }
}
