//! The devices of cluster managers, and the pods and containers that have leases.

use hostler_api::{Device, FrontEnd, Lease, Publication, Status};
use hostler_core::and_list;

use crate::output::truncated;

const WORKLOADS_SHOWN: usize = 20;
const DEVICES_NAMED: usize = 8;

pub fn owners(status: &Status) -> impl Iterator<Item = String> {
    FrontEnd::MANAGERS.into_iter().filter_map(|manager| {
        let own = Vec::from_iter(status.devices.iter().filter(|it| it.owner == Some(manager)));
        let devices = match own.len() {
            0 => return None,
            count if count == status.devices.len() => "every device".into(),
            count if count > DEVICES_NAMED => format!("{count} devices"),
            _ => and_list(own.into_iter().map(|Device { label, .. }| label)),
        };
        Some(format!("kept for {}: {devices}", manager.title()))
    })
}

pub fn publication(status: &Status) -> Option<String> {
    let Publication { node, in_sync, slices, available, unavailable, taints, .. } =
        status.dra.as_ref()?;
    if !in_sync {
        return Some(format!("the ResourceSlices of node {node} are not up to date"));
    }
    let how = if *taints { "tainted" } else { "omitted" };
    let out = if *unavailable > 0 { format!(", {unavailable} {how}") } else { String::new() };
    let slices =
        if *slices == 1 { "1 ResourceSlice".into() } else { format!("{slices} ResourceSlices") };
    Some(format!("{available} on offer{out}, in {slices} of node {node}"))
}

/// Lists the workloads by their full names, for which the table has no room.
pub fn workloads(status: &Status) -> Vec<String> {
    let line = |Lease { id, user, workload, .. }: &Lease| {
        let workload = workload.as_ref()?;
        Some(match workload.front_end {
            FrontEnd::Kubernetes if workload.pod.is_none() => {
                format!("lease {id} is for a container that kubelet has not named")
            }
            FrontEnd::Kubernetes => format!("lease {id} is for pod {workload}"),
            FrontEnd::Yarn => format!("lease {id} ({user}) is for {workload}"),
            FrontEnd::Slurm => format!("lease {id} ({user}) is for Slurm's job {workload}"),
            FrontEnd::Containers => format!("lease {id} ({user}) is for container {workload}"),
        })
    };
    let holders = status.leases.iter().filter(|lease| !lease.devices.is_empty());
    let summary =
        |more| format!("{more} more leases are for containers; `hostler leases` lists them");
    truncated(holders.filter_map(line), WORKLOADS_SHOWN, summary)
}
