//! Finds out what this kernel lets the daemon enforce, and makes jobs accordingly.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, OnceLock};

use hostler_core::{DeviceNumber, LeaseId};

use crate::borrowed::{BorrowGuard, BorrowedCgroups};
use crate::bpf::{Access, Filter, Role};
use crate::cgroup::{Cgroup, Hierarchy, Version, inescapable_ancestors};
use crate::error::{Error, Result};
use crate::exit::{ExitSources, ExitWatch};
use crate::feature::Feature;
use crate::job::{CgroupRecord, Containment};
use crate::process_table::{self, ProcessTable};
use crate::process_tree::ProcessTree;
use crate::{Job, JobRecord, Process, describe};

#[derive(Debug)]
pub struct Isolator {
    /// Tells this store's cgroups and programs from those of other daemons.
    token: String,
    disabled: Vec<Feature>,
    /// The error says why leases are advisory.
    pub(crate) hierarchy: std::result::Result<Hierarchy, String>,
    pub(crate) filter: Option<Arc<Filter>>,
    pub(crate) borrowed: BorrowedCgroups,
    exit_sources: OnceLock<Arc<ExitSources>>,
    processes: Arc<ProcessTable>,
}

/// A process that wants a lease, and the cgroup that it is in.
#[derive(Debug)]
pub struct Caller {
    process: Process,
    uid: u32,
    pub(crate) cgroup: Option<Cgroup>,
    /// Set if that cgroup is a container's own, and is to be the job's.
    pub(crate) borrow: Option<BorrowGuard>,
    /// The leases that it seems to run in, innermost first, each with the id of the cgroup that
    /// says so. Anybody can choose a name, so compare that id with the lease's own.
    pub enclosing: Vec<(LeaseId, Option<u64>)>,
}

impl Caller {
    pub fn process(&self) -> &Process {
        &self.process
    }

    /// The ids of its cgroup and of those above it.
    pub fn cgroups(&self) -> Vec<u64> {
        let paths = self.cgroup.iter().flat_map(|cgroup| cgroup.path.ancestors());
        let places = Vec::from_iter(paths.filter_map(|path| path.metadata().ok()));
        let inside = places.iter().take_while(|place| place.dev() == places[0].dev());
        inside.map(MetadataExt::ino).collect()
    }
}

impl Isolator {
    /// Checks that this cgroup version works, by making a cgroup and filtering its devices.
    pub fn probe(version: Version, token: &str, disabled: &[Feature]) -> Result<Self> {
        let mut isolator = Self::advisory(token, disabled, String::new());
        let hierarchy = Hierarchy::find(version)?;
        let own = hierarchy.cgroup_of(&Process::current()?)?;
        let name = format!("hostler-{token}-probe");
        if let Some(left_by_a_crash) = Cgroup::open(&own.path.join(&name))? {
            left_by_a_crash.remove(version)?;
        }
        let trial = own.create(&name)?;
        let tried = match version {
            Version::V1 => trial.write("devices.deny", "a"),
            Version::V2 => {
                Filter::open(token, isolator.uses(Feature::PinnedLinks)).and_then(|filter| {
                    let filter = isolator.filter.insert(Arc::new(filter));
                    filter.confine(&trial).and(filter.forget(trial.id))
                })
            }
        };
        trial.remove(version).and(tried)?;
        isolator.hierarchy = Ok(hierarchy);
        Ok(isolator)
    }

    /// Makes an isolator that enforces nothing. `reason` is shown to the operator.
    pub fn advisory(token: &str, disabled: &[Feature], reason: String) -> Self {
        Self {
            token: token.into(),
            disabled: disabled.into(),
            hierarchy: Err(reason),
            filter: None,
            borrowed: BorrowedCgroups::default(),
            exit_sources: OnceLock::new(),
            processes: Arc::default(),
        }
    }

    /// The cgroup version in use, or why leases are advisory.
    pub fn version(&self) -> std::result::Result<Version, &str> {
        self.hierarchy.as_ref().map(|hierarchy| hierarchy.version).map_err(String::as_str)
    }

    pub fn pins_links(&self) -> bool {
        self.filter.as_ref().is_some_and(|filter| filter.pins())
    }

    pub(crate) fn uses(&self, feature: Feature) -> bool {
        !self.disabled.contains(&feature)
    }

    /// Finds out now, and not for the first job, how this kernel can give a job's exit status.
    pub fn probe_exit_sources(&self) {
        self.exit_sources();
    }

    fn exit_sources(&self) -> &Arc<ExitSources> {
        self.exit_sources.get_or_init(|| Arc::new(ExitSources::probe(&self.disabled)))
    }

    /// Makes these the nodes that need a lease. On cgroup v1 each job must be told as well.
    pub fn guard(&self, nodes: &BTreeSet<DeviceNumber>) -> Result<()> {
        self.filter.as_ref().map_or(Ok(()), |filter| filter.guard(nodes))
    }

    /// Tells the fence which nodes are leased, and who may open them from outside a job. A job still
    /// opens only its own. It costs a map update for each difference.
    ///
    /// A fence that is installed later honours it too. It outlives the daemon as the fence does, so
    /// call this again at start, before the fence is installed.
    pub fn open_fence(&self, access: Access) -> Result<()> {
        self.filter.as_ref().map_or(Ok(()), |filter| filter.access.set_access(access))
    }

    /// The process at the other end of a socket.
    pub fn caller(&self, socket: BorrowedFd<'_>) -> Result<Caller> {
        let process = Process::peer(socket, self.uses(Feature::PeerPidfd))?;
        let uid = describe(process.id().pid).uid.unwrap_or(0);
        self.locate(process, uid)
    }

    pub(crate) fn locate(&self, process: Process, uid: u32) -> Result<Caller> {
        let Ok(hierarchy) = &self.hierarchy else {
            let marked =
                process_table::mark_of(process.id().pid).and_then(|mark| self.lease_named(&mark));
            let enclosing = marked.map(|lease| (lease, None)).into_iter().collect();
            return Ok(Caller { process, uid, cgroup: None, borrow: None, enclosing });
        };
        let cgroup = hierarchy.cgroup_of(&process)?;
        if cgroup.path.to_str().is_none() {
            let action = format!("record cgroup {}", cgroup.path.display());
            return Err(Error::new(action, "its name is not UTF-8"));
        }
        let ancestors = cgroup.path.ancestors().take_while(|it| it.starts_with(&hierarchy.mount));
        let enclosing = ancestors.filter_map(|path| {
            let id = path.metadata().ok()?.ino();
            let named = || self.lease_named(path.file_name()?.to_str()?);
            Some((self.borrowed.lease_of(id).or_else(named)?, Some(id)))
        });
        let enclosing = enclosing.collect();
        Ok(Caller { process, uid, enclosing, cgroup: Some(cgroup), borrow: None })
    }

    /// What [`confine`](Self::confine) will make, to be stored first.
    pub fn plan(&self, caller: &Caller, lease: LeaseId) -> JobRecord {
        let place = caller.cgroup.as_ref().zip(self.version().ok());
        let borrowed = caller.borrow.is_some();
        let cgroup = place.map(|(own, version)| CgroupRecord {
            version,
            path: if borrowed { own.path.clone() } else { own.path.join(self.job_name(lease)) },
            id: borrowed.then_some(own.id),
            borrowed,
        });
        JobRecord { process: caller.process.id(), uid: caller.uid, cgroup }
    }

    /// Moves the caller into a cgroup that can open no guarded node. That is made below the
    /// caller's own, so every limit that it was under still holds. Takes several milliseconds.
    /// A container with a cgroup of its own is confined where it is.
    pub fn confine(
        &self,
        caller: Caller,
        lease: LeaseId,
        guarded: &BTreeSet<DeviceNumber>,
    ) -> Result<Job> {
        let record = self.plan(&caller, lease);
        let parent = caller.cgroup.as_ref().map(|parent| parent.id);
        let cgroup = match caller.cgroup {
            Some(parent) if caller.borrow.is_none() => Some(parent.create(&self.job_name(lease))?),
            own => own,
        };
        let job = self.assemble(lease, record, Some(caller.process), cgroup, caller.borrow);
        let enclose = || match (&job.containment, job.process()) {
            _ if job.borrows_cgroup() => {
                if let Some((cgroup, filter)) = job.filtered() {
                    filter.attach_to_borrowed(cgroup)?;
                }
                job.allow(guarded, &BTreeSet::new())
            }
            (Containment::V2 { cgroup, .. } | Containment::V1 { cgroup, .. }, Some(process)) => {
                job.attach_filter()?;
                job.allow(guarded, &BTreeSet::new())?;
                // A process that was moved meanwhile may be under new limits, which this move
                // would lift. It stays where it is, and counts as having left the job's cgroup.
                let now =
                    self.hierarchy.as_ref().ok().map(|tree| tree.cgroup_of(process)).transpose()?;
                if now.map(|now| now.id) == parent { cgroup.admit(process) } else { Ok(()) }
            }
            _ => Ok(()),
        };
        if let Err(error) = enclose() {
            return job.unconfine().and(Err(error));
        }
        Ok(job)
    }

    /// Finds a job again after a restart.
    pub fn adopt(&self, lease: LeaseId, record: JobRecord) -> Result<Job> {
        let mut cgroup = None;
        if let Some(CgroupRecord { path, id, version, .. }) = &record.cgroup {
            // If the hierarchy were mounted elsewhere, the job would seem to have ended.
            if !path.starts_with(Hierarchy::find(*version)?.mount) {
                let action = format!("find cgroup {}", path.display());
                return Err(Error::new(action, format!("{version} is now mounted elsewhere")));
            }
            let same = |found: &Cgroup| id.map_or_else(|| found.is_ours(), |id| id == found.id);
            cgroup = Cgroup::open(path)?.filter(same);
        }
        let process = Process::reopen(record.process)?;
        let borrowed = record.cgroup.as_ref().filter(|it| it.borrowed).and(cgroup.as_ref());
        let borrow = borrowed.and_then(|cgroup| self.borrowed.take(cgroup.id));
        let job = self.assemble(lease, record, process, cgroup, borrow);
        match job.attach_filter() {
            // A runtime may remove its cgroup at any moment.
            Err(error) if !job.borrows_cgroup() || !job.pids()?.is_empty() => Err(error),
            _ => Ok(job),
        }
    }

    /// Drops what the kernel still has of jobs other than these.
    pub fn retain<'a>(&self, jobs: impl Iterator<Item = &'a Job>) -> Result<()> {
        let Some(filter) = &self.filter else { return Ok(()) };
        let live = jobs.filter_map(|job| Some(job.cgroup_v2()?.id)).collect();
        filter.retain_grants(&live).and(filter.retain_pins(Role::Lease, &live))
    }

    fn assemble(
        &self,
        lease: LeaseId,
        mut record: JobRecord,
        process: Option<Process>,
        cgroup: Option<Cgroup>,
        borrow: Option<BorrowGuard>,
    ) -> Job {
        borrow.iter().for_each(|borrow| borrow.assign(lease));
        let inescapable = record
            .cgroup
            .as_ref()
            .map(|made| inescapable_ancestors(&made.path))
            .unwrap_or_default();
        let containment = match (&mut record.cgroup, cgroup) {
            (None, _) => {
                let (mark, table) = (self.job_name(lease), self.processes.clone());
                Containment::ProcessTree(ProcessTree::new(record.process, mark, table))
            }
            (Some(_), None) => Containment::Removed,
            (Some(planned), Some(cgroup)) => {
                planned.id = Some(cgroup.id);
                match planned.version {
                    Version::V2 => Containment::V2 { cgroup, filter: self.filter.clone() },
                    Version::V1 => Containment::V1 { cgroup, rules: Mutex::default() },
                }
            }
        };
        let use_cgroup_kill = self.uses(Feature::CgroupKill);
        let stderr = process.as_ref().and_then(crate::stderr::Origin::of);
        let exit = ExitWatch::new(self.exit_sources().clone(), record.process);
        Job {
            record,
            process,
            exit,
            containment,
            inescapable,
            use_cgroup_kill,
            stderr,
            _borrow: borrow,
        }
    }

    fn job_name(&self, lease: LeaseId) -> String {
        format!("hostler-{}-{lease}", self.token)
    }

    pub(crate) fn lease_named(&self, name: &str) -> Option<LeaseId> {
        lease_named(&self.token, name)
    }
}

pub(crate) fn lease_named(token: &str, name: &str) -> Option<LeaseId> {
    let number = name.strip_prefix("hostler-")?.strip_prefix(token)?.strip_prefix('-')?;
    number.parse().ok().map(LeaseId)
}
