//! Keeps all of a cluster manager's jobs from the devices that the manager does not know.

use std::collections::BTreeSet;

use hostler_core::DeviceNumber;

use crate::cgroup::{Cgroup, Hierarchy, Version};
use crate::error::Result;

/// Makes these the nodes that are denied in and below a cgroup, whose `name` is a path below the
/// root of cgroup v2. False if there is no such cgroup. It blocks.
pub fn deny_below(name: &str, nodes: &BTreeSet<DeviceNumber>) -> Result<bool> {
    let path = Hierarchy::find(Version::V2)?.mount.join(name.trim_start_matches('/'));
    let Some(cgroup) = Cgroup::open(&path)? else { return Ok(false) };
    crate::bpf::deny_beside(&cgroup, nodes)?;
    Ok(true)
}
