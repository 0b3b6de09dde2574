//! What containers get and can open, from their start to their end.

use anyhow::{Context, Result, ensure};
use hostler_core::Isolation;

use super::application::Application;
use super::cluster::{Cluster, NODE_MANAGER};
use super::eventually;
use super::site::{ACME, CONTAINER_LOGS, GPU, HOME, LICENCE, SOCKET};
use crate::checks::{Checks, same};

pub fn isolation(cluster: &Cluster, checks: &mut Checks) -> Result<()> {
    let gpus = cluster.gpus()?;
    // With this setting, every bash tries to open a GPU of the local users before it reads its
    // script.
    let early = format!("{HOME}/early.sh");
    cluster.guest.write(&early, &format!("head -c0 {} 2>>/tmp/early || true\n", gpus[7].1))?;
    let flags = [&format!("-shell_env=BASH_ENV={early}"), "-shell_env=CUDA_VISIBLE_DEVICES=7"];
    let spread = [&flags[..], &["-shell_env=NVIDIA_TOPO_POLICY=SPREAD"]].concat();
    let spread = Application::submit(cluster, "spread", &format!("{GPU}=2"), &spread)?;
    let [apart] = spread.containers()?;
    let retry = ["-container_retry_policy=1", "-container_max_retries=1", "-num_containers=2"];
    let resources = format!("{GPU}=2,{LICENCE}=1");
    let pairs = Application::submit(cluster, "pairs", &resources, &[&flags[..], &retry].concat())?;
    let other = Application::submit(cluster, "other", &format!("{ACME}=1"), &flags)?;
    let ([first, second], [without]) = (pairs.containers()?, other.containers()?);

    checks.check("each of three containers opens its own two GPUs and no other", || {
        [&apart, &first, &second].iter().try_for_each(|it| it.opens_only_its_own(&gpus, 2))?;
        let mut all = [apart.gpus(cluster)?, first.gpus(cluster)?, second.gpus(cluster)?].concat();
        all.sort_unstable();
        same("their GPUs", all, [0, 1, 2, 3, 4, 5])
    });
    checks.check("one that asked for no GPU opens none (YARN-9060)", || {
        without.opens_only_its_own(&gpus, 0)
    });
    checks.check("nor does an application's master have any", || {
        let (_, master) = pairs.leases()?.remove(0);
        same("its lease", (master.devices.len(), master.isolation), (0, Isolation::Confined))
    });
    checks.check("a user's BASH_ENV runs only once the container is confined", || {
        let tries = cluster.guest.run(&["cat", "/tmp/early"])?;
        ensure!(tries.lines().count() >= 4, "it hardly ran: {tries}");
        ensure!(tries.lines().all(|line| line.ends_with("Operation not permitted")), "{tries}");
        Ok(())
    });
    checks.check("the vendor's variables replace the user's", || {
        same("CUDA_VISIBLE_DEVICES", first.variable(cluster, "CUDA_VISIBLE_DEVICES")?, "0,1")
    });
    checks.check("another plugin's device is had by its resource's name", || {
        same("devices", without.variable(cluster, "HOSTLER_DEVICES")?, "example.com-acme-acme0")
    });
    checks.check("NVIDIA_TOPO_POLICY=SPREAD gives a GPU on each socket", || {
        same("sockets", Vec::from_iter(apart.gpus(cluster)?.iter().map(|at| at / 4)), [0, 1])
    });
    checks.check("without it, the pair is the fastest that is free", || {
        let granted_first = if first.lease.id < second.lease.id { &first } else { &second };
        let reason = &granted_first.lease.reason;
        ensure!(reason.contains("NVLink") && reason.contains("fastest"), "{reason}");
        Ok(())
    });
    checks.check(
        "the lease is the application's user's, and its process is the container's",
        || {
            same("user", first.lease.user.as_str(), "alice")?;
            same("pid", first.lease.pid, Some(first.probe.pid.cast_signed()))?;
            same("CONTAINER_ID", first.variable(cluster, "CONTAINER_ID")?, first.id.as_str())?;
            let owner =
                cluster.guest.run(&["stat", "-c%U", &format!("/proc/{}", first.probe.pid)])?;
            same("account", owner, cluster.containers_account())
        },
    );
    checks.check("status, the metrics and usage name the container and its application", || {
        let (name, status) = (format!("{}/{}", pairs.id, first.id), cluster.hostler(&["status"])?);
        ensure!(status.contains(&first.id), "{status}");
        let usage = cluster.hostler(&["usage", "--by", "workload", "--csv"])?;
        ensure!(usage.contains(&name), "{usage}");
        let curl = ["curl", "-sS", "--unix-socket", SOCKET, "http://hostler/metrics"];
        let metrics = cluster.guest.run(&curl)?;
        let labels =
            [format!("application=\"{}\"", pairs.id), format!("container=\"{}\"", first.id)];
        let held = metrics.lines().filter(|line| line.starts_with("hostler_lease_held_ratio{"));
        same("series", held.filter(|line| labels.iter().all(|it| line.contains(it))).count(), 2)
    });
    checks.check("the container's prelaunch.out says why it got its devices", || {
        let log = format!("{CONTAINER_LOGS}/{}/{}/prelaunch.out", pairs.id, first.id);
        let log = cluster.guest.run(&["cat", &log])?;
        ensure!(log.contains(&format!("is granted: {}", first.lease.reason)), "{log}");
        Ok(())
    });
    checks.check("its cgroup is below the one that YARN started it in", || {
        let table = cluster.guest.run(&["cat", &format!("/proc/{}/cgroup", first.probe.pid)])?;
        ensure!(table.contains(&format!("0::/{NODE_MANAGER}/hostler-")), "{table}");
        Ok(())
    });
    checks.check("a container that is relaunched is confined by a new lease", || {
        cluster.signal(&first.probe.pid.to_string(), "USR1")?;
        let again = eventually(|| {
            let same_id = pairs.leases()?.into_iter().find(|(id, _)| *id == first.id);
            ensure!(same_id.is_some_and(|(_, it)| it.id != first.lease.id), "it has no new lease");
            let again = pairs.containers::<2>()?.into_iter().find(|it| it.id == first.id);
            again.context("it is not running")
        })?;
        again.opens_only_its_own(&gpus, 2)
    });
    checks.check("an application that is killed gives all back", || {
        pairs.kill()?;
        eventually(|| same("leases", pairs.leases()?.len(), 0))
    });
    checks.check("a container that ends gives its devices back, and what it left is ended", || {
        apart.probe.spawn(&["setsid", "sleep", "3599"])?;
        cluster.signal(&apart.probe.pid.to_string(), "USR1")?;
        eventually(|| same("leases", spread.leases()?.len(), 0))?;
        let left = r"cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\0' ' ' | grep -c 'sleep 359[9]'";
        same("left", cluster.guest.sh(&format!("{left} || true"))?, "0")
    });
    Ok(())
}
