//! Finds InfiniBand and RoCE NICs, so that a job can be given the ones near its GPUs.

mod counters;
mod firmware;
mod health;
mod kernel_log;
mod nics;
mod switches;

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs, Variable};
use hostler_sdk::{Result, settings};

hostler_sdk::manifest!(
    r#"
name = "rdma"
version = "0.1.0"
description = "Finds and judges RDMA NICs"
options = []
hardware = ["/sys/class/infiniband"]

[capabilities]
nodes = [
    "/dev/infiniband/uverbs*",
    "/dev/infiniband/umad*",
    "/dev/infiniband/issm*",
    "/dev/infiniband/rdma_cm",
]
vpd = ["SMDL=SW_MNG"]
variables = ["NCCL_IB_HCA", "UCX_NET_DEVICES"]
"#
);
hostler_sdk::export_discovery!(Rdma);
hostler_sdk::export_health!(Rdma);

const EXCLUSIVE: &str = "exclusive";
const NCCL: &str = "NCCL_IB_HCA";
const UCX: &str = "UCX_NET_DEVICES";

pub struct Rdma;

impl Discovery for Rdma {
    fn discover() -> Result<Findings> {
        let notes = settings::unknown(&[EXCLUSIVE]);
        Ok(Findings { notes, ..Findings::new(nics::list(is_exclusive()?)?, Vec::new()) })
    }

    fn environment(job: &Job) -> Result<Needs> {
        if job.devices.is_empty() {
            // While every NIC is open to it, a job keeps its site's choice among them.
            let cleared = if is_exclusive()? { &[NCCL, UCX][..] } else { &[] };
            return Ok(Needs::variables(cleared.iter().copied().map(Variable::remove)));
        }
        let ports = job.devices.iter().flat_map(nics::ports_of).collect::<Vec<_>>().join(",");
        // Without `=`, NCCL takes `mlx5_1` to mean `mlx5_10` as well.
        Ok(Needs::variables([Variable::set(NCCL, format!("={ports}")), Variable::set(UCX, ports)]))
    }
}

/// Off by default, because a job that asks only for GPUs still expects to reach other nodes.
fn is_exclusive() -> Result<bool> {
    Ok(settings::flag(EXCLUSIVE)?.unwrap_or(false))
}
