//! A real kubelet and control plane, with the daemon installed from the Helm chart.

pub mod any_pod;
mod changes;
mod cluster;
mod daemon;
mod installing;
mod local_users;
mod partitions;
pub mod pod;
pub mod programs;
pub mod release;
mod restarts;
mod scheduling;

use anyhow::Result;

use super::checks::{Checks, same};
use super::debian;
use cluster::Cluster;
use pod::GPU;
use release::Build;

const NEEDS: [(&str, &str); 5] = [
    ("/usr/bin/cc", "gcc"),
    ("/usr/bin/curl", "curl"),
    ("/usr/bin/openssl", "openssl"),
    ("/usr/sbin/ip", "iproute2"),
    ("/usr/sbin/useradd", "passwd"),
];

type Group = fn(&Cluster, &mut Checks) -> Result<()>;

/// Each group starts with no pod. The first five use the chart's configuration, and the rest need
/// the driver that the sixth installs.
const GROUPS: [(&str, Group); 12] = [
    ("a pod's life", scheduling::lifecycle),
    ("devices that change hands", scheduling::turnover),
    ("a first start among running pods", restarts::adoption),
    // This must come after the first start, because a new store would treat the kernel's old lines
    // as new.
    ("a GPU fails", changes::fault),
    ("restarts", restarts::restarts),
    ("a driver in a container", changes::driver),
    ("ways to pass a device", changes::passing),
    ("a container restarts", changes::container_restarts),
    ("replicas", changes::replicas),
    ("people on the node", local_users::sharing_the_node),
    ("a new vendor", changes::new_vendor),
    ("MIG, through the driver's own NVML", partitions::partitions),
];

pub fn run() -> Result<()> {
    super::require(&[debian::NEEDS, release::NEEDS, &NEEDS].concat())?;
    let build = Build::of(crate::hostler()?)?;
    let mut checks = Checks::default();
    checks.group("a cluster of one node", |checks| {
        let cluster = Cluster::start(&build)?;
        local_users::add_alice(&cluster)?;
        let installing = |checks: &mut Checks| installing::installing(&cluster, checks);
        checks.logged_group("installing and upgrading", || cluster.logs(), installing);
        cluster.deploy().inspect_err(|_| eprintln!("{}", cluster.logs()))?;
        cluster.remove_pods()?;
        deployed(&cluster, checks);
        for (title, group) in GROUPS {
            checks.logged_group(title, || cluster.logs(), |checks| group(&cluster, checks));
            checks.check("no lease outlasts the pods", || cluster.remove_pods());
        }
        checks.group("what is left", |checks| leftovers(&cluster, checks));
        Ok(())
    });
    checks.finish()
}

fn deployed(cluster: &Cluster, checks: &mut Checks) {
    checks.check("the node offers its eight GPUs", || cluster.until_allocatable(8, GPU));
    checks.check("doctor finds no error in the daemon's pod", || {
        cluster.hostler_in_pod(&["doctor"]).map(drop)
    });
    checks.check("Node Feature Discovery finds their labels", || {
        let file = "/etc/kubernetes/node-feature-discovery/features.d/hostler";
        let product = cluster.sh(&format!("grep ^{GPU}.product= {file}"))?;
        same("label", product, format!("{GPU}.product=Tesla-V100-SXM2-32GB"))
    });
}

fn leftovers(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    cluster.undeploy()?;
    checks.check("without the DaemonSet, the node offers nothing", || {
        cluster.until_allocatable(0, GPU)
    });
    checks.check("its pod has left no file in the node's /dev", || {
        same("files", cluster.sh("find /dev -xdev -type f")?, "")
    });
    Ok(())
}
