//! The fence: a program on the operator's cgroups that records, and denies, processes without a lease.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hostler_core::Uptime;
use rustix::io::Errno;

use crate::bpf::{self, Denial, Denials, Filter, Role, Sight};
use crate::cgroup::{Cgroup, Hierarchy, Version, descends};
use crate::error::{Error, Result};
use crate::{Feature, Isolator, Job};

#[derive(Clone, Debug)]
pub struct Fence {
    filter: Arc<Filter>,
    mount: PathBuf,
    denials: Arc<Denials>,
    sight: Sight,
    enforces: bool,
    exempt: BTreeSet<u32>,
    /// By name: the id of the cgroup that has the fence, or why it has none.
    cgroups: BTreeMap<String, std::result::Result<u64, String>>,
}

impl Fence {
    /// Finds out whether it can go up, and changes nothing. `names` are paths below the root of
    /// cgroup v2. Unless it `enforces`, it only records.
    pub fn plan(isolator: &Isolator, names: &[String], enforces: bool) -> Result<Self> {
        let (filter, hierarchy) = Self::means(isolator)?;
        let denials = Denials::open(filter.token())?;
        let has = |feature, sight| {
            !names.is_empty() && isolator.uses(feature) && filter.try_fence(&denials, sight).is_ok()
        };
        let sight = Sight {
            ancestors: has(Feature::AncestorCgroupId, Sight { ancestors: true, process: false }),
            process: has(Feature::CurrentProcess, Sight { ancestors: false, process: true }),
        };
        let fence = Self {
            filter: filter.clone(),
            mount: hierarchy.mount.clone(),
            denials: Arc::new(denials),
            sight,
            enforces,
            exempt: BTreeSet::new(),
            cgroups: names.iter().map(|name| (name.clone(), Err(String::new()))).collect(),
        };
        if !names.is_empty() {
            filter.try_fence(&fence.denials, sight)?;
        }
        for name in names {
            fence.open(name)?.iter().try_for_each(|cgroup| filter.try_cgroup(cgroup))?;
        }
        Ok(fence)
    }

    /// Why there can be no fence under this isolation.
    pub fn obstacle(isolator: &Isolator) -> Option<Error> {
        Self::means(isolator).err()
    }

    fn means(isolator: &Isolator) -> Result<(&Arc<Filter>, &Hierarchy)> {
        isolator.filter.as_ref().zip(isolator.hierarchy.as_ref().ok()).ok_or_else(|| {
            let instead = match isolator.version() {
                Ok(version) => format!("{version} is in use"),
                Err(why) => format!("leases are advisory ({why})"),
            };
            Error::new("put up the fence", format!("it needs cgroup v2, but {instead}"))
        })
    }

    /// Takes the place of the fence on the `earlier` cgroups. It goes up before that comes down, so
    /// a process that both would deny finds no gap.
    pub fn put_up(&mut self, exempt: &BTreeSet<u32>, earlier: &[String]) -> Result<()> {
        if !self.enforces {
            self.filter.audit(true)?;
        }
        self.exempt(exempt)?;
        self.mend();
        self.lift_others(earlier)?;
        self.filter.audit(!self.enforces)?;
        if self.cgroups.is_empty() {
            self.denials.clear()?;
        }
        Ok(())
    }

    /// Makes these the users that pass.
    pub fn exempt(&mut self, uids: &BTreeSet<u32>) -> Result<()> {
        // Root could lift the fence anyway, and the daemon's own workers must see the devices.
        self.exempt = uids | &[0, rustix::process::getuid().as_raw()].into();
        self.filter.exempt(&self.exempt)
    }

    pub fn exempt_users(&self) -> &BTreeSet<u32> {
        &self.exempt
    }

    pub fn enforces(&self) -> bool {
        self.enforces
    }

    /// Latest first. Those from before `since` are forgotten.
    pub fn denials(&self, since: Uptime) -> Result<Vec<Denial>> {
        self.denials.since(since)
    }

    /// Whether a name stands for a cgroup below the root.
    pub fn is_valid_name(name: &str) -> bool {
        let below = name.trim_start_matches('/');
        !below.is_empty() && descends(Path::new(below))
    }

    /// Fences those of its cgroups that are new, or were made anew. True if anything changed.
    pub fn mend(&mut self) -> bool {
        let mend = |name: &String| {
            let fenced = match self.open(name) {
                Ok(Some(cgroup)) => {
                    self.filter.fence(&cgroup, &self.denials, self.sight).map(|()| cgroup.id)
                }
                Ok(None) => return (name.clone(), Err("it does not exist".to_owned())),
                Err(error) => Err(error),
            };
            (name.clone(), fenced.map_err(|error| error.to_string()))
        };
        let cgroups = self.cgroups.keys().map(mend).collect();
        std::mem::replace(&mut self.cgroups, cgroups) != self.cgroups
    }

    /// Lifts it from those of `earlier` that it no longer names.
    fn lift_others(&self, earlier: &[String]) -> Result<()> {
        let kept: BTreeSet<u64> = self.cgroups.values().flatten().copied().collect();
        for name in earlier.iter().filter(|name| !self.cgroups.contains_key(*name)) {
            if let Some(cgroup) = self.open(name)?.filter(|cgroup| !kept.contains(&cgroup.id)) {
                bpf::fence_lifter(self.filter.token())(&cgroup)?;
            }
        }
        self.filter.retain_pins(Role::Fence, &kept)
    }

    /// Lifts the fence of whichever daemon from a cgroup, and says whether it had one.
    pub fn lift_any(name: &str) -> Result<bool> {
        let mount = Hierarchy::find(Version::V2)?.mount;
        let cgroup = Cgroup::open(&mount.join(name.trim_start_matches('/')))?
            .filter(|_| Self::is_valid_name(name));
        let missing = || {
            Error::new(
                format!("find cgroup {name}"),
                format!("it is not below {}", mount.display()),
            )
        };
        bpf::fence_lifter("")(&cgroup.ok_or_else(missing)?)
    }

    /// Lifts every daemon's fence from every cgroup, and names those that had one.
    pub fn lift_all() -> Result<Vec<String>> {
        let mut lifted = Vec::new();
        let Ok(Hierarchy { mount, .. }) = Hierarchy::find(Version::V2) else { return Ok(lifted) };
        let lift_from = bpf::fence_lifter("");
        let lift = |cgroup: &Cgroup| {
            match lift_from(cgroup) {
                Ok(false) => {}
                Ok(true) => {
                    let name = cgroup.path.strip_prefix(&mount).unwrap_or(&cgroup.path);
                    lifted.push(name.to_string_lossy().into());
                }
                // It has been removed meanwhile.
                Err(error) if error.is(Errno::NOENT) => {}
                Err(error) => return Err(error),
            }
            Ok(())
        };
        Cgroup::open(&mount)?.map_or(Ok(()), |root| root.walk(lift))?;
        Ok(lifted)
    }

    /// Whether it stops a process of this job wherever that process may move itself.
    pub fn covers(&self, job: &Job) -> bool {
        self.enforces
            && !self.exempt.contains(&job.record.uid)
            && self.cgroups.values().flatten().any(|id| job.bounds.contains(id))
    }

    /// Whether it denies this user's processes anywhere.
    pub fn stops(&self, uid: u32) -> bool {
        self.enforces && !self.exempt.contains(&uid) && self.cgroups.values().any(|id| id.is_ok())
    }

    /// Whether it is on one of the cgroups with these ids.
    pub fn is_on(&self, cgroups: &[u64]) -> bool {
        self.cgroups.values().flatten().any(|id| cgroups.contains(id))
    }

    /// Whether cgroups that a job makes inside its own can use its devices.
    pub fn admits_inner_cgroups(&self) -> bool {
        self.sight.ancestors
    }

    /// Each cgroup, and why it is not fenced if it is not.
    pub fn cgroups(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.cgroups.iter().map(|(name, id)| (name.as_str(), id.as_ref().err().map(String::as_str)))
    }

    fn open(&self, name: &str) -> Result<Option<Cgroup>> {
        Cgroup::open(&self.mount.join(name.trim_start_matches('/')))
    }
}
