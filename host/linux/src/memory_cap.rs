//! Caps how much of a device's memory a job can take, and finds out how far that cap holds.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr};

use crate::cgroup::controllers::{self, DMEM};
use crate::cgroup::{Cgroup, Hierarchy, Version};
use crate::pod_filter::pod_cgroup;
use crate::{Isolator, Job};

const LATE: &str = "the job has run without the cap, and what it took then may not be counted";
const DELEGATED: &str = "the job's cgroup is in a tree that is delegated to a user, who can lift \
                         the cap";
const LEFT: &str = "the job's first process has left the cgroup that has the cap";
const ENCLOSED: &str = "the job is under a larger cap already, which a cap of its own would lift";

/// The limits on one device's memory, which the kernel or the device's driver keeps by cgroup.
/// The methods may block, and their errors are for the job's user.
pub trait MemoryLimits {
    /// The controller that a cgroup must have, or else its limit applies to nothing. Only the limits
    /// of `dmem` nest: with any other controller, the nearest limit replaces those above it.
    fn controller(&self) -> &'static str;
    /// A cgroup without a limit of its own may give the nearest one above it.
    fn get(&self, cgroup: &Path) -> Result<Option<u64>, String>;
    fn set(&self, cgroup: &Path, bytes: Option<u64>) -> Result<(), String>;
}

/// What holds a job to its share of one device's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryCap {
    /// The limit that is in place, in bytes.
    pub limit: Option<u64>,
    /// Why the share is only watched. `None` if it is enforced.
    pub gap: Option<String>,
}

impl MemoryCap {
    pub fn none(why: impl Into<String>) -> Self {
        Self { limit: None, gap: Some(why.into()) }
    }
}

/// The cap that a job should have on one device.
pub struct WantedCap<'a> {
    pub device: &'a str,
    pub bytes: u64,
    pub limits: &'a dyn MemoryLimits,
}

impl Isolator {
    /// Puts a cap in place, unless it is there. It may block.
    pub fn cap_memory(&self, job: &Job, wanted: &WantedCap, has_started: bool) -> MemoryCap {
        let (Ok(hierarchy), Some(cgroup)) = (&self.hierarchy, job.cgroup_v2()) else {
            return MemoryCap::none("a cap needs a job that is confined with cgroup v2");
        };
        match wanted.apply(&hierarchy.mount, cgroup, has_started) {
            Ok(_) if job.has_left_cgroup().unwrap_or(false) => MemoryCap::none(LEFT),
            cap => cap.unwrap_or_else(MemoryCap::none),
        }
    }
}

/// Puts a cap on all containers of the pod with this uid, unless it is there. It goes with the
/// pod's cgroup. It may block.
pub fn cap_pod_memory(uid: &str, wanted: &WantedCap) -> Result<MemoryCap, String> {
    let hierarchy = Hierarchy::find(Version::V2).map_err(|_| "a cap needs cgroup v2")?;
    let cgroup = pod_cgroup(&hierarchy, uid).map_err(|error| error.to_string())?;
    let cgroup = cgroup.ok_or("kubelet has made no cgroup v2 for the pod")?;
    let has_started = cgroup.is_populated(Version::V2).map_err(|error| error.to_string())?;
    wanted.apply(&hierarchy.mount, &cgroup, has_started)
}

impl Job {
    /// Takes the cap off a job that has no process left. It may block.
    pub fn lift_memory_cap(&self, wanted: &WantedCap) -> Result<(), String> {
        self.cgroup_v2().map_or(Ok(()), |cgroup| wanted.lift(cgroup))
    }
}

/// A driver takes a path, which may lead to another cgroup by now.
fn is_in_place(cgroup: &Cgroup) -> bool {
    cgroup.path.metadata().is_ok_and(|it| it.ino() == cgroup.id)
}

/// Whether somebody other than root can leave the cgroup, take its controller away, or set its limit.
fn is_delegated(root: &Path, cgroup: &Cgroup) -> bool {
    let levels = cgroup.path.ancestors().take_while(|it| it.starts_with(root));
    let files = levels.flat_map(|level| {
        ["cgroup.procs", "cgroup.subtree_control", "dmem.max"].map(|file| level.join(file))
    });
    files.filter_map(|it| it.metadata().ok()).any(|it| it.uid() != 0 || it.mode() & 0o022 != 0)
}

impl WantedCap<'_> {
    /// An attribute of the cgroup, which says that the cap has been there since before the command
    /// started. It outlasts the daemon, and goes with the cgroup.
    fn mark(&self) -> String {
        format!("user.hostler.capped.{}", self.device)
    }

    /// Whether `found` is a limit above the cgroup, which one on the cgroup itself would replace.
    fn is_inherited(&self, cgroup: &Cgroup, found: Option<u64>) -> Result<bool, String> {
        match cgroup.path.parent() {
            Some(parent) if found.is_some() && self.limits.controller() != DMEM => {
                Ok(self.limits.get(parent)? == found)
            }
            _ => Ok(false),
        }
    }

    fn apply(&self, root: &Path, cgroup: &Cgroup, has_started: bool) -> Result<MemoryCap, String> {
        let Self { bytes, limits, .. } = *self;
        if !is_in_place(cgroup) {
            return Err("the job's cgroup is gone".into());
        }
        let is_enough = |limit: Option<u64>| limit.is_some_and(|limit| limit <= bytes);
        // This comes first, so that no cgroup is changed for a driver that has no limits.
        let mut limit = limits.get(&cgroup.path)?;
        if !is_enough(limit) && self.is_inherited(cgroup, limit)? {
            return Err(ENCLOSED.into());
        }
        controllers::pass_down(root, cgroup, limits.controller())
            .map_err(|error| format!("the daemon {error}"))?;
        // With `dmem`, the limit that a driver gave may have been one above the cgroup.
        if !has_started {
            limit = limits.get(&cgroup.path)?;
        }
        if !is_enough(limit) {
            _ = fremovexattr(cgroup, self.mark());
            limits.set(&cgroup.path, Some(bytes))?;
            // The kernel may ignore a limit that is below what is in use, and report success.
            limit = limits.get(&cgroup.path)?;
            if !is_enough(limit) {
                return Err("the limit was accepted, but did not take effect".into());
            }
        }
        if !has_started
            && let Err(error) = fsetxattr(cgroup, self.mark(), b"1", XattrFlags::empty())
        {
            let gap = format!("the daemon cannot record the cap on the job's cgroup: {error}");
            return Ok(MemoryCap { limit, gap: Some(gap) });
        }
        let gap = if fgetxattr(cgroup, self.mark(), &mut [0; 1]).is_err() {
            Some(LATE.into())
        } else {
            is_delegated(root, cgroup).then(|| DELEGATED.into())
        };
        Ok(MemoryCap { limit, gap })
    }

    fn lift(&self, cgroup: &Cgroup) -> Result<(), String> {
        if !is_in_place(cgroup) {
            return Ok(());
        }
        let found = self.limits.get(&cgroup.path)?;
        if found.is_none() || self.is_inherited(cgroup, found)? {
            return Ok(());
        }
        self.limits.set(&cgroup.path, None)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::HashMap;
    use std::path::PathBuf;

    use super::*;
    use crate::cgroup::controllers::MISC;

    /// Like the kernel, it ignores a limit that is below what is in use.
    struct Table {
        controller: &'static str,
        used: u64,
        limits: RefCell<HashMap<PathBuf, u64>>,
    }

    impl MemoryLimits for Table {
        fn controller(&self) -> &'static str {
            self.controller
        }

        fn get(&self, cgroup: &Path) -> Result<Option<u64>, String> {
            Ok(cgroup.ancestors().find_map(|it| self.limits.borrow().get(it).copied()))
        }

        fn set(&self, cgroup: &Path, bytes: Option<u64>) -> Result<(), String> {
            let bytes = bytes.filter(|&bytes| bytes >= self.used);
            self.limits.borrow_mut().extend(bytes.map(|bytes| (cgroup.into(), bytes)));
            Ok(())
        }
    }

    /// Asks for a cap of 4 on a job whose parent has a limit of 8.
    fn cap_below_a_larger_one(controller: &'static str, used: u64) -> Result<MemoryCap, String> {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("job");
        std::fs::create_dir(&path).unwrap();
        std::fs::write(path.join("cgroup.controllers"), controller).unwrap();
        let limits =
            &Table { controller, used, limits: RefCell::new([(root.path().into(), 8)].into()) };
        let job = Cgroup::open(&path).unwrap().unwrap();
        WantedCap { device: "card", bytes: 4, limits }.apply(root.path(), &job, false)
    }

    #[test]
    fn inner_cap_is_set_only_where_limits_nest() {
        assert_eq!(cap_below_a_larger_one(DMEM, 0).unwrap().limit, Some(4));
        assert_eq!(cap_below_a_larger_one(MISC, 0), Err(ENCLOSED.into()));
    }

    #[test]
    fn limit_that_is_silently_ignored_is_no_cap() {
        assert!(cap_below_a_larger_one(DMEM, 5).unwrap_err().contains("did not take effect"));
    }
}
