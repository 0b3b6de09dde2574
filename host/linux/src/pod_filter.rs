//! Keeps a pod from other pods' devices, which its runtime does not do for a privileged one.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hostler_core::DeviceNumber;

use crate::cgroup::{Cgroup, Hierarchy, Version, child_paths};
use crate::error::Result;

/// kubelet puts a pod two or three levels below its cgroup root, which may itself be nested.
const DEPTH: usize = 8;

/// Denies nodes to all containers of the pod with this uid, present and future, under cgroup v2.
/// False if kubelet has made no cgroup for it. It blocks.
pub fn deny_to_pod(uid: &str, nodes: &BTreeSet<DeviceNumber>) -> Result<bool> {
    let Some(cgroup) = pod_cgroup(&Hierarchy::find(Version::V2)?, uid)? else { return Ok(false) };
    crate::bpf::deny(&cgroup, nodes)?;
    Ok(true)
}

pub(crate) fn pod_cgroup(hierarchy: &Hierarchy, uid: &str) -> Result<Option<Cgroup>> {
    find(&hierarchy.mount, uid).map_or(Ok(None), |path| Cgroup::open(&path))
}

/// Finds the pod's cgroup that is nearest to the root. Only root's cgroups count, because in a
/// delegated tree a user can make one of any name.
fn find(root: &Path, uid: &str) -> Option<PathBuf> {
    let mut level = vec![root.to_owned()];
    for _ in 0..DEPTH {
        level = level.iter().flat_map(child_paths).collect();
        level.retain(|path| path.metadata().is_ok_and(|found| found.uid() == 0));
        let is_its = |path: &&PathBuf| {
            path.file_name().and_then(|name| name.to_str()).is_some_and(|name| is_pod(name, uid))
        };
        if let Some(path) = level.iter().find(is_its) {
            return Some(path.clone());
        }
    }
    None
}

/// Whether either of kubelet's cgroup drivers gives this name to the pod's cgroup.
fn is_pod(cgroup: &str, uid: &str) -> bool {
    cgroup.strip_prefix("pod") == Some(uid)
        || cgroup.ends_with(&format!("-pod{}.slice", uid.replace('-', "_")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pod_is_known_by_the_name_that_either_driver_gives_its_cgroup() {
        for (cgroup, is_its) in [
            ("pod12-ab", true),
            ("kubepods-pod12_ab.slice", true),
            ("kubepods-burstable-pod12_ab.slice", true),
            ("pod12-abc", false),
            ("kubepods-pod012_ab.slice", false),
        ] {
            assert_eq!(is_pod(cgroup, "12-ab"), is_its, "{cgroup}");
        }
    }
}
