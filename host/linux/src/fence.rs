//! The fence: a program on the operator's cgroups that denies processes without a lease.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::bpf::{self, Filter, Role};
use crate::cgroup::{Cgroup, Hierarchy, Version, descends};
use crate::error::{Error, Result};
use crate::{Feature, Isolator, Job};

#[derive(Debug)]
pub struct Fence {
    filter: Arc<Filter>,
    mount: PathBuf,
    ancestors: bool,
    exempt: BTreeSet<u32>,
    /// By name: the id of the cgroup that has the fence, or why it has none.
    cgroups: BTreeMap<String, std::result::Result<u64, String>>,
}

impl Fence {
    /// `names` are paths below the root of cgroup v2. Nothing is fenced until [`mend`](Self::mend).
    pub fn new(isolator: &Isolator, names: &[String], exempt: &BTreeSet<u32>) -> Result<Self> {
        let (Some(filter), Ok(hierarchy)) = (&isolator.filter, &isolator.hierarchy) else {
            let instead =
                isolator.version().map_or_else(str::to_owned, |v| format!("{v} is in use"));
            return Err(Error::new(
                "put up the fence",
                format!("it needs cgroup v2, but {instead}"),
            ));
        };
        // Root could lift the fence anyway, and the daemon's own workers must see the devices.
        let mut exempt = exempt.clone();
        exempt.extend([0, rustix::process::getuid().as_raw()]);
        filter.exempt(&exempt)?;
        let wanted = !names.is_empty() && isolator.uses(Feature::AncestorCgroupId);
        Ok(Self {
            filter: filter.clone(),
            mount: hierarchy.mount.clone(),
            ancestors: wanted && filter.sees_ancestors(),
            exempt,
            cgroups: names.iter().map(|name| (name.clone(), Err(String::new()))).collect(),
        })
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
                Ok(Some(cgroup)) => self.filter.fence(&cgroup, self.ancestors).map(|()| cgroup.id),
                Ok(None) => return (name.clone(), Err("it does not exist".to_owned())),
                Err(error) => Err(error),
            };
            (name.clone(), fenced.map_err(|error| error.to_string()))
        };
        let cgroups = self.cgroups.keys().map(mend).collect();
        std::mem::replace(&mut self.cgroups, cgroups) != self.cgroups
    }

    /// Lifts it from those of `earlier` that it no longer names.
    pub fn lift_others(&self, earlier: &[String]) -> Result<()> {
        let kept: BTreeSet<u64> = self.cgroups.values().flatten().copied().collect();
        for name in earlier.iter().filter(|name| !self.cgroups.contains_key(*name)) {
            if let Some(cgroup) = self.open(name)?.filter(|cgroup| !kept.contains(&cgroup.id)) {
                bpf::lift_fence(&cgroup, self.filter.token())?;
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
        bpf::lift_fence(&cgroup.ok_or_else(missing)?, "")
    }

    /// Whether it stops a process of this job wherever that process may move itself.
    pub fn covers(&self, job: &Job) -> bool {
        !self.exempt.contains(&job.record.uid)
            && self.cgroups.values().flatten().any(|id| job.bounds.contains(id))
    }

    /// Whether cgroups that a job makes inside its own can use its devices.
    pub fn admits_inner_cgroups(&self) -> bool {
        self.ancestors
    }

    /// Each cgroup, and why it is not fenced if it is not.
    pub fn cgroups(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.cgroups.iter().map(|(name, id)| (name.as_str(), id.as_ref().err().map(String::as_str)))
    }

    fn open(&self, name: &str) -> Result<Option<Cgroup>> {
        Cgroup::open(&self.mount.join(name.trim_start_matches('/')))
    }
}
