//! Restarts of the daemon, the NodeManager and the ResourceManager.

use anyhow::{Result, ensure};

use super::application::Application;
use super::cluster::{Cluster, DAEMON, NODE_MANAGER, RESOURCE_MANAGER};
use super::eventually;
use super::site::{self, FORGETFUL, GPU, RECOVERING, SOCKET};
use crate::checks::{Checks, same};
use crate::probe::{Access, Probe};

pub fn restarts(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let gpus = cluster.gpus()?;
    let two = ["-num_containers=2"];
    let application = Application::submit(cluster, "survivor", &format!("{GPU}=2"), &two)?;
    let [first, second] = application.containers()?;
    let undisturbed = || {
        let leases = application.containers::<2>()?.map(|it| it.lease.id);
        same("leases", leases, [first.lease.id, second.lease.id])?;
        first.opens_only_its_own(&gpus, 2).and(second.opens_only_its_own(&gpus, 2))
    };
    cluster.stop(DAEMON, "KILL")?;
    checks.check("while the daemon stays dead, the NodeManager is up and offers no GPU", || {
        cluster.capacity_becomes(GPU, 0)?;
        same("nodes", cluster.figure("activeNodes")?, 1)
    });
    checks.check("its containers stay confined", || first.opens_only_its_own(&gpus, 2));
    cluster.start_daemon()?;
    checks.check("when the daemon is back, so are the GPUs and the leases", || {
        cluster.capacity_becomes(GPU, 6)?;
        undisturbed()
    });
    checks.check("with recovery, a NodeManager that restarts keeps its containers' leases", || {
        cluster.stop(NODE_MANAGER, "TERM")?;
        cluster.start_node_manager(RECOVERING)?;
        cluster.await_round()?;
        undisturbed()
    });
    checks.check("it registers with the daemon's count", || {
        let log = cluster.log(NODE_MANAGER)?;
        let line = log.lines().rfind(|line| line.contains("Registered with ResourceManager"));
        ensure!(line.is_some_and(|line| line.contains(&format!("{GPU}: 6"))), "{line:?}");
        Ok(())
    });
    checks.check("a recovered container that ends gives its devices back", || {
        cluster.signal(&second.probe.pid.to_string(), "USR1")?;
        eventually(|| same("leases", application.leases()?.len(), 2))
    });
    checks.check("without recovery, what a killed NodeManager left is ended by the next", || {
        cluster.stop(NODE_MANAGER, "KILL")?;
        same("the container outlives it", first.probe.is_alive(), true)?;
        cluster.start_node_manager(FORGETFUL)?;
        eventually(|| same("leases", application.leases()?.len(), 0))?;
        same("alive", first.probe.is_alive(), false)
    });
    checks.check("a ResourceManager that restarts is told what changed while it was away", || {
        cluster.stop(RESOURCE_MANAGER, "KILL")?;
        cluster.hostler(&["drain", "5"])?;
        cluster.start_resource_manager()?;
        let lowered = cluster.capacity_becomes(GPU, 5);
        cluster.hostler(&["undrain", "5"])?;
        lowered.and(cluster.capacity_becomes(GPU, 6))
    });
    Ok(())
}

pub fn daemon_down(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let gpus = cluster.gpus()?;
    cluster.stop(DAEMON, "KILL")?;
    checks.check("without a fence, even a container without devices is refused, with why", || {
        let application = Application::submit(cluster, "unfenced", "", &[])?;
        eventually(|| same("state", application.report()?["state"].take(), "FAILED"))?;
        let diagnostics = application.report()?["diagnostics"].to_string();
        ensure!(diagnostics.contains("does not answer, and no fence would stop"), "{diagnostics}");
        Ok(())
    });

    site::configure_daemon(&cluster.guest, "enforce")?;
    cluster.start_daemon()?;
    // This ensures that the NodeManager has heard from this daemon.
    cluster.hostler(&["drain", "5"])?;
    cluster.capacity_becomes(GPU, 5)?;
    cluster.stop(DAEMON, "KILL")?;
    let wanting = Application::submit(cluster, "wanting", &format!("{GPU}=1"), &[])?;
    let modest = Application::submit(cluster, "modest", "", &[])?;
    checks.check("a container that wants a GPU fails, and its application is told why", || {
        wanting.is_told(&format!("the daemon at {SOCKET} does not answer"))
    });
    checks.check("behind the fence one that wants none runs, and opens none", || {
        let probe = Probe::find(&cluster.guest, &modest.container_id(2))?;
        gpus.iter().try_for_each(|(_, node)| probe.expect(node, Access::Denied))
    });
    checks.check("the NodeManager stays up, and keeps its GPUs until withdraw-after", || {
        same(GPU, cluster.capacity(GPU)?, 5)?;
        same("nodes", cluster.figure("activeNodes")?, 1)
    });
    cluster.start_daemon()
}
